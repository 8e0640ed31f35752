"""A restart goes on from the checks that an entry has passed, and still compares a call with eager."""

import pytest
import torch
from harness import agree, assert_same, compiled_answers, needs_saved_code, notes_of, tensors

import torchweld
from torchweld.api import summarize
from torchweld.host.inductor.light_imports import lightened
from torchweld.lifecycle import checking

pytestmark = needs_saved_code
SOURCE = """
import abc, os
class Marked(abc.ABC): pass

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gate = nn.Linear(4, 4), nn.Parameter(torch.ones(4))

    def forward(self, x):
        return x + self.layer(x).sin() * self.gate * (3 if isinstance(1, Marked) else 2)

def backend(graph, examples):
    forward = graph.forward
    def run(*given):
        if os.environ.get("FAULT") == "raises":
            raise RuntimeError("broken")
        return [result + float(os.environ.get("FAULT", 0)) for result in forward(*given)]
    return run
"""
FIXED = tensors((3, 4), rounds=4)
VARYING = tensors((3, 4), (5, 4), (1, 4), rounds=3)


@pytest.fixture
def graph_checks(monkeypatch):
    """The rows of the first argument, in each graph check that a call has brought."""
    rows, check = [], checking.check_graph

    def counted(graph, compiled, inputs, **options):
        rows.append(next(len(value) for value in inputs if type(value) is torch.Tensor))
        return check(graph, compiled, inputs, **options)

    monkeypatch.setattr(checking, "check_graph", counted)
    return rows


@pytest.fixture
def run(start, tmp_path, graph_checks):
    def once(calls, **options):
        graph_checks.clear()
        job = start(SOURCE)
        return agree(job.Net, calls, **{"backend": "aot_eager", "cache": tmp_path / "cache", **options})

    return once


@pytest.mark.parametrize("train", [False, True])
def test_checks_that_have_passed_are_not_repeated(run, graph_checks, train):
    run(VARYING, dynamic=True, train=train)
    again = run(VARYING, dynamic=True, train=train)
    summary = summarize(again)
    assert summary.traces == 0 and not graph_checks and compiled_answers(again) == len(VARYING) - 2
    assert checking.CHECKED in summary.checked and ("gradients" in summary.checked) == train


def test_checks_that_were_still_to_come_are_made_and_kept(run, graph_checks):
    run(FIXED, dynamic=True)
    assert summarize(run(FIXED + VARYING, dynamic=True)).traces == 0 and graph_checks == [5, 1]
    assert compiled_answers(run(VARYING, dynamic=True)) and not graph_checks


def test_code_that_was_saved_unchecked_gets_the_full_checks(run, graph_checks):
    run(FIXED, verify=False)
    again = run(FIXED)
    assert summarize(again).traces == 0 and graph_checks == [3] and compiled_answers(again)


def test_a_later_check_is_a_full_one(run, graph_checks):
    run(FIXED)
    assert compiled_answers(run(FIXED * 30)) and graph_checks == [3]


@pytest.mark.parametrize("fault", ["0.01", "raises"])
def test_loaded_code_that_has_gone_wrong_never_answers(start, tmp_path, monkeypatch, fault):
    job = start(SOURCE)
    agree(job.Net, FIXED, backend=job.backend, cache=tmp_path / "cache")
    monkeypatch.setenv("FAULT", fault)
    again = agree(job.Net, FIXED[:3], backend=job.backend, cache=tmp_path / "cache", runs_compiled=False)
    assert "loaded from the cache" in notes_of(again) and "is stale, as it fails its check" in notes_of(again)


def test_zeros_that_hide_a_difference_bring_another_check(run, start, tmp_path):
    run(FIXED)
    job = start(SOURCE)
    job.Marked.register(int)
    compiled = torchweld.compile(model := job.Net(), backend="aot_eager", cache=tmp_path / "cache")
    with torch.no_grad():
        for gate, traces in ((0, 0), (1, 1)):
            model.gate.fill_(gate)
            answers = compiled_answers(compiled)
            for (x,) in FIXED:
                assert_same(compiled(x), model(x))
            assert summarize(compiled).traces == traces and compiled_answers(compiled) > answers


SCRIPT = """
import sys, torch, torchweld
model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 1), torch.nn.GELU(), torch.nn.Linear(4, 4))
compiled = torchweld.compile(model, cache="cache")
for _ in range(4):
    x = torch.randn(5, 2, 4)
    got, want = compiled(x), model(x)
    torch.testing.assert_close(got, want)
    gradients = [torch.autograd.grad(y.sum(), model[0].weight) for y in (got, want)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
(program,) = torchweld.report(compiled).to_dict()["programs"]
print(program["traces"], program["eager_calls"], "torch._inductor.lowering" in sys.modules)
torch.testing.assert_close(torch.compile(model)(x), want)
"""


def test_a_restart_does_not_import_the_compiler_which_still_works_afterwards(python):
    outputs = python("-c", SCRIPT).communicate(timeout=600)
    assert outputs[0].split() == ["1", "2", "True"], outputs[1]
    outputs = (restart := python("-c", SCRIPT)).communicate(timeout=600)
    assert outputs[0].split() == ["0", "2", "False"] and restart.returncode == 0, outputs[1]


HEAD = """from torch._inductor.codegen.memory_planning import _align as align
from torch._inductor.select_algorithm import extern_kernels
aten = torch.ops.aten
inductor_ops = torch.ops.inductor
"""


@pytest.mark.parametrize(
    ("line", "is_light"),
    [
        ("extern_kernels.mm(a, torch.ops.aten.sort.default(b))", True),
        ("aten.sort.default(b)", True),
        ("extern_kernels.bias_addmm(a, b)", False),
        ("getattr(extern_kernels, name)", False),
        ("inductor_ops.resize_storage_bytes_(a, 0)", False),
        ("torch.ops.prims.inductor_seeds.default(1)", False),
        ("align(size)", False),
        ("torch._inductor.ir.anything", False),
        ("async_compile.triton(name, source)", False),
    ],
)
def test_code_that_needs_the_compilers_imports_keeps_them(line, is_light):
    light = lightened(HEAD + line, {"mm"})
    assert ("select_algorithm" not in light) == is_light and light.count("\n") == HEAD.count("\n")
