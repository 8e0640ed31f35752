import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


class Checkout:
    """A maintainer's folder, with copies of the code to be patched."""

    def __init__(self, folder):
        self.folder = folder

    def copy(self, *names):
        for name in names:
            shutil.copy(Path(__file__).with_name(name), self.folder)

    def run(self, *command, given=None):
        inherited = {name: value for name, value in os.environ.items() if name != "RANK"}
        # Inside a repository, git would take the diff's paths from that repository's root.
        environment = {**inherited, "GIT_CEILING_DIRECTORIES": str(self.folder.parent)}
        return subprocess.run(command, cwd=self.folder, env=environment, input=given, capture_output=True, timeout=600)

    def outcomes(self, *arguments):
        result = self.run(sys.executable, *arguments)
        assert result.returncode == 0, result.stderr.decode()
        return json.loads(result.stdout.splitlines()[-1])

    def patch(self, *arguments):
        return self.run(sys.executable, "-m", "torchweld", "patch", *arguments)

    def apply(self, diff):
        result = self.run("git", "-c", "core.autocrlf=false", "apply", given=diff)
        assert result.returncode == 0, result.stderr.decode()


@pytest.fixture(scope="module")
def shared_checkout(tmp_path_factory):
    return Checkout(tmp_path_factory.mktemp("checkout"))


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)
