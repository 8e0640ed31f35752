"""torchweld run against python itself, on programs that need no torch."""

import json

import pytest

INTROSPECT = """
    import pickle, sys, __main__
    class Point: pass
    print(sys.argv, sys.path, __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
    print(sorted(globals()), vars(__main__) is globals(), type(pickle.loads(pickle.dumps(Point()))))
    print(sys.excepthook is sys.__excepthook__, "torch" in sys.modules)
"""
ARGUMENTS = ["--plan", "p", "-m", "--help", "--", "-q", "a b", ""]


def assert_like_python(shell, *program):
    ours, pythons = shell.torchweld("run", "--quiet", *program), shell.python(*program)
    assert (ours.returncode, ours.stdout, ours.stderr) == (pythons.returncode, pythons.stdout, pythons.stderr)
    return ours


@pytest.mark.parametrize("program", [["app/main.py"], ["-m", "app.main"], ["-m", "app"], ["app"]], ids=" ".join)
def test_the_program_sees_what_python_gives_it(shell, program):
    shell.write("app/__init__.py", "")
    shell.write("app/main.py", INTROSPECT)
    shell.write("app/__main__.py", INTROSPECT)
    assert "'--plan', 'p'" in assert_like_python(shell, *program, *ARGUMENTS).stdout


@pytest.mark.parametrize(
    ("source", "exit_code"),
    [
        ("raise SystemExit(7)", 7),
        ("raise SystemExit('no data')", 1),
        ("raise SystemExit", 0),
        ("def f():\n    raise KeyError('k') from OSError()\nf()", 1),
        ("def f(:", 1),
        ("import sys\nsys.excepthook = lambda *a: print('own hook')\n1 / 0", 1),
        ("import atexit\natexit.register(lambda: print(__name__))", 0),
    ],
)
def test_exit_codes_and_tracebacks_are_pythons(shell, source, exit_code):
    shell.write("main.py", source)
    assert assert_like_python(shell, "main.py").returncode == exit_code


def test_spawned_workers_find_the_scripts_functions(shell):
    source = """
        import multiprocessing
        def double(x): return 2 * x
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(double, [1, 2]))
    """
    shell.write("main.py", source)
    assert assert_like_python(shell, "main.py").stdout == "[2, 4]\n"


def test_an_interrupted_program_still_gets_its_report_where_it_was_asked_for(shell):
    shell.write("main.py", "import os\nos.chdir('/')\nraise KeyboardInterrupt")
    result = shell.torchweld("run", "--report", "out/r.json", "--report", "r.md", "main.py")
    assert result.returncode == 130 and result.stderr.endswith("KeyboardInterrupt\n")
    assert json.loads((shell.folder / "out/r.json").read_text())["findings"] == []
    assert "Nothing was compiled" in (shell.folder / "r.md").read_text()


def test_a_report_that_cannot_be_written_does_not_fail_the_job(shell):
    shell.write("main.py", "open('out', 'w').close()")
    result = shell.torchweld("run", "--report", "out/r.json", "main.py")
    assert result.returncode == 0 and "did not write the report" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["--report", "main.py", "main.py"], 2, "ends in .json, .md or .html"),
        (["--plan", "main.py", "main.py"], 2, "cannot read the plan"),
        (["missing.py"], 2, "can't open file"),
        (["-m", "missing.module"], 1, "no module named missing.module"),
        ([], 2, "Missing argument"),
    ],
)
def test_bad_arguments_are_refused_before_the_program_starts(shell, arguments, exit_code, message):
    script = shell.write("main.py", "print('started')")
    result = shell.torchweld("run", *arguments)
    assert (result.returncode, result.stdout) == (exit_code, "")
    assert message in result.stderr and "Traceback" not in result.stderr
    assert script.read_text() == "print('started')"
