import pytest

from torchweld.cli import COMMANDS, main


def output_of(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_listed_and_has_an_example(capsys, command):
    assert f"\n  {command} " in output_of(capsys, "--help")
    assert f"torchweld {command}" in output_of(capsys, command, "--help").partition("Example")[2]


def test_the_version_is_printed(capsys):
    assert output_of(capsys, "--version").startswith("torchweld 0.")


@pytest.mark.parametrize("arguments", [["explain", "hook"], ["--help"]], ids=" ".join)
def test_explaining_and_helping_import_no_torch(shell, arguments):
    result = shell.python("-X", "importtime", "-m", "torchweld", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "typer" in imported and "torch" not in imported
