import errno
import os
import subprocess
import sys

import pytest
import torch
from contain.planted import Contained, as_it_is
from torch._inductor import config

import torchweld
from torchweld.host.backends import Backend


def function(x):
    return x.sin() * 2


def failing_with(error, until=lambda: False, file="codecache.py"):
    """Raises from a file named as the one in which Inductor would."""

    def backend(graph, inputs):
        backend.compiles += 1
        if not until():
            exec(compile("raise error", file, "exec"), {"error": error})
        return as_it_is(graph, inputs)

    backend.compiles = 0
    return backend


def outcome(backend):
    compiled, x = Contained(function, backend), torch.randn(4)
    torch.testing.assert_close(compiled(x), function(x))
    return compiled.last


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("fatal error: Python.h: No such file or directory", "-dev"),
        ("Cannot find a working triton installation", "Triton is not installed"),
        ("cannot import name 'triton_key' from 'triton.compiler.compiler'", "does not match this torch"),
        ("Failed to find C compiler", "set CC"),
    ],
)
def test_a_broken_toolchain_gives_one_line_and_no_search(text, remedy):
    backend = failing_with(RuntimeError(text))
    result = outcome(backend)
    (finding,) = result.findings
    assert (finding.cause, finding.action) == ("toolchain", "runs the whole graph plainly")
    assert remedy in finding.message
    assert (backend.compiles, result.graphs, result.entries) == (1, 0, [])


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), "is full"),
        (OSError(errno.EROFS, "Read-only file system"), "cannot be written to"),
        (ImportError("kernel.so: file too short"), "cannot be loaded"),
    ],
)
def test_a_bad_cache_is_left_alone_and_another_is_used(error, words, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "theirs").write_text("kept")
    result = outcome(failing_with(error, until=lambda: os.environ["TORCHINDUCTOR_CACHE_DIR"] != str(tmp_path)))
    (finding,) = result.findings
    assert (finding.cause, result.graphs, result.plain_nodes) == ("compile-cache", 1, 0)
    assert f"{tmp_path} " in finding.message
    assert words in finding.message
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path)
    assert (tmp_path / "theirs").read_text() == "kept"


def test_a_disk_that_is_full_everywhere_gives_the_plain_graph():
    result = outcome(failing_with(OSError(errno.ENOSPC, "No space left on device")))
    assert [(finding.cause, finding.action) for finding in result.findings] == [
        ("compile-cache", "runs the whole graph plainly")
    ]


def test_an_error_outside_the_caches_code_is_the_compilers():
    result = outcome(failing_with(EOFError("planted"), file="passes.py"))
    assert result.findings[0].cause == "backend-crash"


WITHOUT_A_COMPILER = """
import torch
from contain.planted import Contained
compiled = Contained(lambda x: x.sin() * 3, "inductor")
assert torch.equal(compiled(torch.ones(4)), torch.ones(4).sin() * 3)
print(*((finding.cause.value, finding.message) for finding in compiled.last.findings))
"""


def test_inductor_without_a_compiler_still_answers(tmp_path):
    environment = {
        **os.environ,
        "PATH": str(tmp_path),
        "CXX": str(tmp_path / "missing"),
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    run = subprocess.run([sys.executable, "-c", WITHOUT_A_COMPILER], env=environment, capture_output=True, text=True)
    assert run.stdout.startswith("('toolchain', 'Inductor finds no working C++ compiler: install g++"), run.stderr


@pytest.mark.parametrize(
    "arguments",
    [{"backend": "no such"}, {"mode": "no such"}, {"options": {"no_such": 1}}, {"mode": "default", "options": {}}],
)
def test_bad_arguments_raise_what_torch_compile_raises(arguments):
    with pytest.raises(Exception) as theirs:
        torch.compile(function, **arguments)
    with pytest.raises(theirs.type) as ours:
        Backend(**arguments)
    assert str(ours.value)[:30] == str(theirs.value)[:30]


@pytest.mark.parametrize(("options", "eager_random"), [(None, True), ({"fallback_random": False}, False)])
def test_eagers_random_stream_is_asked_for_during_the_compile_only(options, eager_random):
    seen = []

    def wrapper(graph, inputs):
        seen.append(config.fallback_random)
        return graph.forward

    backend = Backend(wrapper, options=options)
    outcome(backend)
    assert (backend.name, backend.eager_random, seen) == ("wrapper", eager_random, [eager_random])
    assert not config.fallback_random


@pytest.mark.parametrize(("by_data", "threshold"), [(True, 2), (False, config.realize_reads_threshold)])
def test_what_a_scatter_by_data_gathers_is_stored(by_data, threshold):
    def scattering(x, index):
        index = index[index > 0] if by_data else index
        return torch.zeros_like(x).index_add(0, index, x[index])

    def backend(graph, inputs):
        seen.append(config.realize_reads_threshold)
        return graph

    seen = []
    torchweld.compile(scattering, backend=backend)(torch.randn(4, 2), torch.tensor([0, 1, 1, 3]))
    assert seen == [threshold]
