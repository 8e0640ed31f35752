"""Judgements on facts about a machine. They read nothing themselves, so any platform's can be tested anywhere."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

Release = tuple[int, int]

_OLDEST_TORCH = (2, 5)
_OLDEST_GPU = (7, 0)
_NEWEST_PYTHON = {(2, 4): (3, 12), (2, 5): (3, 12), (2, 6): (3, 13), (2, 7): (3, 13), (2, 8): (3, 13), (2, 9): (3, 13)}
_NEWEST_PYTHON |= {(2, minor): (3, 14) for minor in range(10, 14)}
# Windows and conda builds of torch do not name the Triton that they need.
_TRITON_FOR_TORCH = {(2, minor): (3, minor - 4) for minor in range(4, 11)} | {
    (2, 11): (3, 6),
    (2, 12): (3, 7),
    (2, 14): (3, 8),
}


class Status(str, Enum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    remedy: str | None = None


@dataclass(frozen=True)
class Torch:
    version: str
    cuda: str | None = None
    rocm: str | None = None
    architectures: Sequence[str] = ()
    gpus: Sequence[tuple[str, Sequence[int]]] = ()
    """The name and compute capability of each."""
    unusable: str | None = None
    lost: str | None = None
    """These two are the verdict of ``host.requirements``."""


def release_of(version: str) -> Release:
    major, minor, *_ = (*map(int, re.findall(r"\d+", version)), 0, 0)
    return major, minor


def _dotted(release: Sequence[int]) -> str:
    return ".".join(map(str, release))


def check_python(version: str, torch: Torch | None) -> Check:
    newest = _NEWEST_PYTHON.get(release_of(torch.version)) if torch else None
    if torch and newest and release_of(version) > newest:
        detail = f"{version}, on which torch {torch.version} cannot compile"
        return Check("Python", Status.FAILED, detail, f"Upgrade torch, or use Python {_dotted(newest)}.")
    return Check("Python", Status.OK, version)


def check_torch(torch: Torch) -> Check:
    if release_of(torch.version) < _OLDEST_TORCH:
        detail = f"{torch.version}, but torchweld needs {_dotted(_OLDEST_TORCH)} or newer"
        return Check("torch", Status.FAILED, detail, "Run `pip install --upgrade torch`.")
    return Check("torch", Status.OK, torch.version)


def check_requirements(torch: Torch) -> Check:
    if not (lack := torch.unusable or torch.lost):
        return Check("torch internals", Status.OK, "all present")
    status = Status.FAILED if torch.unusable else Status.WARNING
    return Check("torch internals", status, lack, "Upgrade torchweld, or use a torch that its docs/versions.md lists.")


def check_gpu(torch: Torch, has_nvidia_driver: bool) -> Check:
    build = f"CUDA {torch.cuda}" if torch.cuda else f"ROCm {torch.rocm}" if torch.rocm else None
    if build is None and has_nvidia_driver:
        detail = "an NVIDIA driver is installed, but this torch is built for the CPU only"
        return Check(
            "GPU", Status.WARNING, detail, "To use the GPU, install a CUDA build from pytorch.org/get-started."
        )
    if build is None:
        return Check("GPU", Status.SKIPPED, "this torch is built without CUDA")
    if not torch.gpus:
        remedy = f"If there is a GPU, check CUDA_VISIBLE_DEVICES and that the driver supports {build}."
        return Check("GPU", Status.WARNING, f"torch is built for {build} but sees no GPU", remedy)
    for name, capability in torch.gpus if torch.cuda else ():
        described = f"{name} has compute capability {_dotted(capability)}"
        if tuple(capability) < _OLDEST_GPU:
            detail = f"{described}, and Triton needs {_dotted(_OLDEST_GPU)}"
            return Check("GPU", Status.FAILED, detail, 'Use a newer GPU, or `backend="aot_eager"`.')
        if not _has_kernels_for(capability, torch.architectures):
            detail = f"{described}, and this torch has kernels for {', '.join(torch.architectures)}"
            return Check("GPU", Status.FAILED, detail, "Install a build of torch for a CUDA that supports this GPU.")
    names = dict.fromkeys(name for name, _ in torch.gpus)
    return Check("GPU", Status.OK, f"{len(torch.gpus)} x {', '.join(names)}, {build}")


def _has_kernels_for(capability: Sequence[int], architectures: Sequence[str]) -> bool:
    """Machine code runs on later minor versions of its architecture, and PTX on anything later."""
    built = [
        (match[1], divmod(int(match[2]), 10)) for name in architectures if (match := re.match(r"(\w+)_(\d+)", name))
    ]
    return not built or any(
        target <= tuple(capability) and (kind == "compute" or target[0] == capability[0]) for kind, target in built
    )


def check_triton(installed: str | None, required: str | None, torch: Torch, platform: str) -> Check:
    if not torch.gpus:
        return Check("Triton", Status.SKIPPED, f"{installed or 'not installed'}; only a GPU needs it")
    wanted = release_of(required) if required else _TRITON_FOR_TORCH.get(release_of(torch.version))
    package = "triton-windows" if platform == "win32" else "triton"
    remedy = f'Run `pip install "{package}=={_dotted(wanted)}.*"`.' if wanted else f"Run `pip install {package}`."
    if torch.rocm:
        remedy = "Reinstall torch from its ROCm index, which brings the matching Triton."
    if installed is None:
        return Check("Triton", Status.FAILED, "not installed", remedy)
    if wanted and release_of(installed) != wanted:
        return Check("Triton", Status.FAILED, f"{installed}, but torch {torch.version} needs {_dotted(wanted)}", remedy)
    return Check("Triton", Status.OK, installed)


def check_compiler(command: str, banner: str | None, platform: str) -> Check:
    if banner is not None:
        return Check("C++ compiler", Status.OK, banner or command)
    remedy = {
        "win32": 'Install the Visual Studio Build Tools with "Desktop development with C++", '
        'and start Python from the "x64 Native Tools Command Prompt".',
        "darwin": "Run `xcode-select --install`.",
    }.get(platform, "Run `apt install g++`, `dnf install gcc-c++` or `conda install cxx-compiler`.")
    return Check("C++ compiler", Status.FAILED, f"{command} cannot be run", f"{remedy} CXX names another compiler.")


def check_headers(missing: Sequence[str], folder: str, python: str, platform: str) -> Check:
    if not missing:
        return Check("Python headers", Status.OK, folder)
    release = _dotted(release_of(python))
    remedy = {
        "win32": f"An embedded Python lacks them. "
        f"Copy the include and libs folders of a full Python {release} beside python.exe.",
        "darwin": f"Use a Python that ships its headers: `brew install python@{release}`, or the one from python.org.",
    }.get(platform, f"Run `apt install python{release}-dev` or `dnf install python{release}-devel`.")
    return Check("Python headers", Status.FAILED, f"missing {' and '.join(missing)}", remedy)
