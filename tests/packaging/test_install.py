"""Installed outside the checkout, in an environment that borrows its dependencies from this one."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from torchweld.cli import COMMANDS

ROOT = Path(__file__).parents[2]
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
PROGRAM = """
import torch

@torch.compile(backend="eager")
def program(x):
    return x.sin() if x.sum() > 0 else x.cos()

print([round(program(torch.ones(1)).item(), 3) for _ in range(3)])
"""


def run(*command, cwd):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(what, folder):
    """Returns the new environment's folder of commands."""
    venv.create(folder / "venv")
    commands = folder / "venv" / "bin"
    (packages,) = (folder / "venv").glob("lib/python*/site-packages")
    # Folders that are added in this way have their own .pth files ignored, and with them an editable torchweld.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(commands / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", what, cwd=folder)
    found = run(commands / "python", "-c", "import torchweld; print(torchweld.__file__)", cwd=folder)
    assert Path(found.strip()).is_relative_to(packages)
    return commands


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, ROOT, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_package_and_the_licence(wheel):
    held = zipfile.ZipFile(wheel).namelist()
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    package = {name for name in held if ".dist-info/" not in name}
    assert package == {path.relative_to(ROOT / "src").as_posix() for path in files}
    assert {"torchweld/py.typed", "torchweld/report/templates/report.html"} <= package
    assert any(name.endswith("/LICENSE") for name in held)


def test_from_the_wheel_it_repairs_a_program_and_writes_its_page(wheel, tmp_path):
    torchweld = install(wheel, tmp_path) / "torchweld"
    (tmp_path / "program.py").write_text(PROGRAM)
    assert run(torchweld, "run", "--report", "report.html", "program.py", cwd=tmp_path) == "[0.841, 0.841, 0.841]\n"
    assert "data-dependent-branch" in (tmp_path / "report.html").read_text()


@pytest.mark.stacks
def test_from_a_git_url_it_runs_an_example_and_each_command_helps(tmp_path):
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        run("git", *arguments, cwd=repository)
    torchweld = install(f"git+{repository.as_uri()}", tmp_path) / "torchweld"

    example = shutil.copy(ROOT / "examples" / "diffusion_sampler.py", tmp_path)
    printed = run(torchweld, "run", "--report", "report.json", example, "--backend", "eager", cwd=tmp_path)
    assert printed.startswith("image with mean")
    assert json.loads((tmp_path / "report.json").read_text())["graphs_per_call"] == 1
    for command in COMMANDS:
        assert f"torchweld {command}" in run(torchweld, command, "--help", cwd=tmp_path).partition("Example")[2]
