"""Whether Inductor can keep its code in a folder."""

import getpass
import os
import re
import shutil
import tempfile
from pathlib import Path

from torchweld.doctor.checks import Check, Status

_ENOUGH_SPACE = 1 << 30
# Windows allows 260 characters, and the paths below the folder hold two or three long hashes.
_LONGEST_WINDOWS_FOLDER = 80


def cache_folder() -> Path:
    if chosen := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
        return Path(chosen).absolute()
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = "unknown"
    return Path(tempfile.gettempdir()) / ("torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user))


def check_cache(folder: Path, platform: str) -> Check:
    setting = (
        r"set TORCHINDUCTOR_CACHE_DIR=C:\ti"
        if platform == "win32"
        else "export TORCHINDUCTOR_CACHE_DIR=~/.cache/inductor"
    )
    remedy = f"Choose another folder, for example with `{setting}`."
    existing = next((path for path in (folder, *folder.parents) if os.path.exists(path)), folder)
    try:
        with tempfile.TemporaryFile(dir=existing) as file:
            file.write(b"torchweld")
    except OSError as error:
        return Check("Cache", Status.FAILED, f"{folder} cannot be written to: {error.strerror}", remedy)
    if hasattr(os, "ST_NOEXEC") and os.statvfs(existing).f_flag & os.ST_NOEXEC:
        return Check("Cache", Status.FAILED, f"{folder} is mounted noexec, so compiled code cannot be loaded", remedy)
    free = shutil.disk_usage(existing).free
    if free < _ENOUGH_SPACE:
        return Check("Cache", Status.WARNING, f"{folder} has only {free >> 20} MiB free", remedy)
    if platform == "win32" and len(str(folder)) > _LONGEST_WINDOWS_FOLDER:
        return Check("Cache", Status.WARNING, f"{folder} is so long that its files may pass the limit on paths", remedy)
    return Check("Cache", Status.OK, f"{folder}, {free >> 30} GiB free")
