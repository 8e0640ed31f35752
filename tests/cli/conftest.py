import os
import subprocess
import sys
import textwrap

import pytest


class Shell:
    """A user's working directory."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def python(self, *arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if name not in ("GITHUB_ACTIONS", "RANK")}
        environment = {**inherited, "GITHUB_WORKSPACE": str(self.folder), **variables}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=600)

    def torchweld(self, *arguments, **variables):
        return self.python("-m", "torchweld", *arguments, **variables)


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)
