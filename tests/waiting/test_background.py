"""background=True: eager answers while another process compiles."""

import dataclasses
import errno
import gc
import inspect
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from harness import (
    Counting,
    assert_same,
    compiled_answers,
    native_copy,
    needs_saved_code,
    notes_of,
    observe,
    repairs_of,
    seed,
    tensors,
)
from torch import nn

import torchweld
from torchweld.api import summarize
from torchweld.background import spool, worker
from torchweld.policy import POLICY

X = torch.randn(3, 4)
BACKENDS = """
import os, pathlib, time

def gated(graph, examples):
    gate = pathlib.Path(os.environ["GATE"])
    gate.with_suffix(".pid").write_text(str(os.getpid()))
    while not gate.exists():
        time.sleep(0.01)
    return graph.forward

def without_erf(graph, examples):
    if any(node.target == "erf" for node in graph.graph.nodes):
        raise NotImplementedError("no erf")
    return graph.forward

def wrong_at_erf(graph, examples):
    for node in graph.graph.nodes:
        node.target = "erfc" if node.target == "erf" else node.target
    graph.recompile()
    return graph.forward

def for_even_rows(graph, examples):
    (rows,) = [size for size in examples if isinstance(size, torch.SymInt)] or [None]
    is_even = rows is None or bool(rows % 2 == 0)
    return lambda *given: graph.forward(*given) if rows is None or is_even == (given[0] % 2 == 0) else (None,)

def packs_its_results(graph, examples):
    is_mended = any(node.target == "copy_" for node in graph.graph.nodes)
    forward = graph.forward
    return forward if is_mended else lambda *given: [result.contiguous() for result in forward(*given)]

def fatal(graph, examples):
    os.abort()
"""


def simple(x):
    return (x.sin() * 2).cos()


def with_erf(x):
    return (x.sin() * 2).erf().cos().exp()


def with_a_seal(x):
    return (native_copy(x.detach().sin()) * 2 + x).erf().cos()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3))

    def forward(self, x):
        y = self.layers(x) + native_copy(x)
        return y / 100 if y.max() > 1e3 else y


def settle(compiled, reference, calls=((X,),), rounds=5):
    for _ in range(rounds):
        for args in calls:
            assert_same(compiled(*args), reference(*args))
        assert torchweld.wait(compiled, 300)


@pytest.fixture
def gate(start, tmp_path, monkeypatch):
    """A program whose backend ends only once this file exists."""
    monkeypatch.setenv("GATE", str(file := tmp_path / "gate"))
    yield torchweld.compile(simple, backend=start(BACKENDS).gated, background=True), file
    file.touch()


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def backend_process(gate):
    until(lambda: gate.with_suffix(".pid").exists() and gate.with_suffix(".pid").read_text())
    number = int(gate.with_suffix(".pid").read_text())
    gate.with_suffix(".pid").unlink()
    return number


@needs_saved_code
def test_eager_answers_until_another_process_has_compiled(gate):
    compiled, file = gate
    for _ in range(20):
        assert_same(compiled(X), simple(X))
    assert backend_process(file) != os.getpid()
    assert not torchweld.wait(compiled, 0.1) and not compiled_answers(compiled)
    assert "still compiling in the background" in notes_of(compiled)
    file.touch()
    settle(compiled, simple, rounds=3)
    assert compiled_answers(compiled) and summarize(compiled).traces == 1 and not notes_of(compiled)


@needs_saved_code
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_training_with_a_seal_an_assumption_and_varying_sizes(backend):
    seed(0)
    reference = Net()
    seed(0)
    compiled = torchweld.compile(model := Net(), backend=backend, background=True)
    for number, args in enumerate(tensors((3, 4), (5, 4), (6, 4), rounds=4)):
        assert_same(observe(compiled, model, args, number, True), observe(reference, reference, args, number, True))
        assert number < 2 or torchweld.wait(compiled, 300)
    assert compiled_answers(compiled) >= 6 and repairs_of(compiled) == {"seal", "assume"}
    assert summarize(compiled).variants == 1 and not notes_of(compiled)


@needs_saved_code
def test_the_worker_compiles_under_the_callers_autocast():
    layer = nn.Linear(4, 4)
    compiled = torchweld.compile(layer, backend="aot_eager", background=True)
    for _ in range(4):
        with torch.autocast("cpu", torch.bfloat16):
            assert_same(compiled(X), layer(X))
        assert torchweld.wait(compiled, 300)
    assert compiled_answers(compiled) and not repairs_of(compiled)


@needs_saved_code
def test_a_changing_float():
    def program(x, rate):
        return (x * rate).sin() + torch.nn.functional.leaky_relu(x, rate // 1)

    compiled = torchweld.compile(program, backend="aot_eager", background=True)
    settle(compiled, program, [(X, rate) for rate in (0.1, 0.2, 1.5)], rounds=6)
    assert compiled_answers(compiled)


@needs_saved_code
def test_a_shape_that_is_seen_once_is_not_compiled():
    compiled = torchweld.compile(simple, backend="eager", background=True, dynamic=False)
    settle(compiled, simple)
    settle(compiled, simple, [(torch.randn(7),)], rounds=1)
    assert summarize(compiled).variants == 1
    assert summarize(compiled).variant_history[-1].state == "seen once"
    settle(compiled, simple, [(torch.randn(7),)], rounds=2)
    assert summarize(compiled).variants == 2


@needs_saved_code
def test_one_call_is_a_warm_up_for_whoever_waits():
    compiled = torchweld.compile(simple, backend="eager", background=True)
    settle(compiled, simple, rounds=3)
    assert compiled_answers(compiled) == 1


@needs_saved_code
def test_no_weights_are_sent(monkeypatch):
    sent = []
    monkeypatch.setattr(worker.Ticket, "send", lambda ticket: sent.append(ticket.job))
    compiled = torchweld.compile(nn.Linear(1000, 1000), backend="aot_eager", background=True)
    for _ in range(2):
        compiled(torch.randn(1000))
    assert sent[0].inputs is None and len(sent[0].content) < 100_000


@needs_saved_code
@pytest.mark.parametrize("backend", ["without_erf", "wrong_at_erf"])
@pytest.mark.parametrize("program", [with_erf, with_a_seal])
def test_a_compilers_fault_is_contained(backend, program, start):
    module = start(BACKENDS + "from harness import native_copy\n" + inspect.getsource(program))
    compiled = torchweld.compile(getattr(module, program.__name__), backend=getattr(module, backend), background=True)
    settle(compiled, program, rounds=7)
    assert "contain" in repairs_of(compiled) and compiled_answers(compiled) and not notes_of(compiled)


@needs_saved_code
def test_other_strides_are_mended_with_no_second_trace_and_no_tensors(start, monkeypatch, tmp_path):
    sent, send = [], worker.Ticket.send
    monkeypatch.setattr(worker.Ticket, "send", lambda ticket: sent.append(ticket.job) or send(ticket))
    worker._worker.stop()
    job = start(BACKENDS + "def program(x):\n    return x.t().sin() * 2\n")
    for traces in (1, 0):
        compiled = torchweld.compile(job.program, backend=job.packs_its_results, background=True, cache=tmp_path / "c")
        settle(compiled, job.program, rounds=6)
        assert compiled(X).stride() == job.program(X).stride() == (1, 4)
        assert compiled_answers(compiled) and summarize(compiled).traces == traces
    assert sent[-1].restride and all(job.inputs is None for job in sent)


@needs_saved_code
def test_a_variant_with_mended_strides_goes_when_a_guarded_object_dies(start):
    worker._worker.stop()
    job = start(BACKENDS + "act = lambda x: x.sin()\ndef program(x):\n    return act(x.t()) * 2\n")
    job.Local = type("Local", (), {"gain": 2})
    holder = [job.Local()]
    del job.Local
    compiled = torchweld.compile(
        lambda x: job.program(x) * holder[0].gain, backend=job.packs_its_results, background=True
    )
    settle(compiled, lambda x: job.program(x) * 2, rounds=6)
    assert compiled_answers(compiled) and summarize(compiled).traces == 1
    (variant,) = torchweld.api._program(compiled).variants()
    holder.clear()
    gc.collect()
    assert not variant.state.serves


@needs_saved_code
def test_what_the_backend_assumes_about_sizes_is_guarded(start):
    compiled = torchweld.compile(simple, backend=start(BACKENDS).for_even_rows, background=True, verify=False)
    settle(compiled, simple, tensors((4,), (6,), (8,), rounds=1))
    answers = compiled_answers(compiled)
    settle(compiled, simple, tensors((7,), (9,), (10,), rounds=1))
    assert 0 < answers < compiled_answers(compiled) - 5


def test_a_backend_that_cannot_be_sent_compiles_in_place():
    compiled = torchweld.compile(simple, backend=(backend := Counting()), background=True)
    settle(compiled, simple)
    assert backend.runs and "was not compiled in the background" in notes_of(compiled)


@needs_saved_code
@pytest.mark.parametrize("stage", ["starting", "compiling", "having answered", "idle"])
def test_a_killed_worker_is_started_again(stage, gate):
    compiled, file = gate
    worker._worker.stop()
    compiled(X)
    if stage != "idle":
        compiled(X)
    if stage in ("compiling", "having answered"):
        backend_process(file)
    if stage == "having answered":
        file.touch()
        until(lambda: any(worker._worker._folder.glob(f"*{spool.ANSWERED}")))
    worker._worker._process.kill()
    worker._worker._process.wait()
    file.touch()
    settle(compiled, simple)
    assert compiled_answers(compiled)
    assert ("killed by signal 9" in notes_of(compiled)) == (stage in ("starting", "compiling"))


@needs_saved_code
def test_a_backend_that_ends_its_process_leaves_the_job_to_eager(start):
    compiled = torchweld.compile(simple, backend=start(BACKENDS).fatal, background=True)
    settle(compiled, simple, rounds=8)
    assert f"is not compiled, as the worker was killed by signal {signal.SIGABRT.value}" in notes_of(compiled)
    assert summarize(compiled).traces == 1 and not compiled_answers(compiled)


@needs_saved_code
@pytest.mark.parametrize("limit", ["most_silent_seconds", "most_job_seconds"])
def test_a_worker_that_hangs_is_ended(limit, gate, monkeypatch):
    compiled, file = gate
    compiled(X), compiled(X)
    process = backend_process(file)
    if limit == "most_silent_seconds":
        os.kill(process, signal.SIGSTOP)
    monkeypatch.setattr(worker, "POLICY", dataclasses.replace(POLICY, most_workers_for_a_job=1, **{limit: 0.5}))
    settle(compiled, simple)
    assert "its calls run eager" in notes_of(compiled) and not Path(f"/proc/{process}").exists()


@needs_saved_code
def test_a_full_disk(monkeypatch):
    def refuse(path, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(spool, "put", refuse)
    compiled = torchweld.compile(simple, backend="eager", background=True)
    settle(compiled, simple)
    assert "No space left on device" in notes_of(compiled)


@needs_saved_code
def test_a_forked_child_gets_a_worker_of_its_own():
    compiled = torchweld.compile(simple, backend="eager", background=True)
    compiled(X), compiled(X)
    if not (child := os.fork()):
        try:
            settle(compiled, simple)
            worker._worker.end()
        finally:
            os._exit(0 if compiled_answers(compiled) else 1)
    settle(compiled, simple)
    assert os.waitpid(child, 0)[1] == 0 and compiled_answers(compiled)


@needs_saved_code
def test_the_worker_ends_with_a_parent_that_is_killed(python):
    script = """
import time, torch, torchweld
from torchweld.background import worker
torchweld.compile(lambda x: x.sin(), backend="eager", background=True)(torch.ones(2))
print(worker._worker._process.pid, worker._worker._folder, flush=True)
time.sleep(300)
"""
    with python("-c", script) as parent:
        number, folder = parent.stdout.readline().split()
        parent.kill()
    status = Path(f"/proc/{number}/status")
    until(lambda: not Path(folder).exists() and (not status.exists() or "zombie" in status.read_text()))


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: torchweld.compile(simple, background="yes"), "background must be True or False"),
        (lambda: torchweld.wait(simple), "expected what torchweld.compile returned"),
        (lambda: torchweld.wait(torchweld.compile(simple), -1), "timeout must be"),
    ],
)
def test_a_mistake_is_named(mistake, error):
    with pytest.raises((TypeError, ValueError), match=error):
        mistake()


@needs_saved_code
@pytest.mark.parametrize("factor", [2, 5], ids=["as imported", "set at run time"])
def test_a_custom_backward_goes_to_the_worker_only_if_it_reads_the_same_there(factor, start):
    job = start(f"""
FACTOR = 2
@torch.library.custom_op("job::scaled{factor}", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * 2
scaled.register_fake(lambda x: torch.empty_like(x))
scaled.register_autograd(lambda ctx, gradient: gradient * FACTOR)
def program(x):
    return scaled(x).sin()
""")
    job.FACTOR = factor
    # The running worker may have imported another module of this name.
    worker._worker.stop()
    compiled = torchweld.compile(job.program, backend="aot_eager", background=True, verify=False)
    for number in range(5):
        args = (X.clone().requires_grad_(),)
        assert_same(observe(compiled, None, args, number, True), observe(job.program, None, args, number, True))
        assert torchweld.wait(compiled, 300)
    assert compiled_answers(compiled) and ("the program has changed" in notes_of(compiled)) == (factor == 5)


@needs_saved_code
def test_a_patch_of_torch_is_compiled_in_place(monkeypatch):
    def program(x):
        return nn.functional.layer_norm(x, (4,)).sin()

    original = torch.layer_norm
    monkeypatch.setattr(torch, "layer_norm", lambda *given: original(*given) * 3)
    compiled = torchweld.compile(program, backend="aot_eager", background=True, verify=False)
    settle(compiled, program)
    assert compiled_answers(compiled) and "has replaced torch's layer_norm" in notes_of(compiled)


@needs_saved_code
@pytest.mark.parametrize(("name", "is_reached"), [("erf", False), ("norm", True)])
def test_a_patched_function_holds_a_method_back_only_if_that_calls_it(name, is_reached, monkeypatch):
    def program(x):
        return x.erf().norm().sin()

    original = getattr(torch, name)
    monkeypatch.setattr(torch, name, lambda *given, **options: original(*given, **options) * 3)
    compiled = torchweld.compile(program, backend="aot_eager", background=True, verify=False)
    settle(compiled, program)
    assert compiled_answers(compiled) and ("has replaced torch's" in notes_of(compiled)) == is_reached


@needs_saved_code
def test_transforms_inside_the_graph():
    def program(x):
        return torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(x) * 2

    compiled = torchweld.compile(program, backend="aot_eager", background=True)
    settle(compiled, program)
    assert compiled_answers(compiled) and summarize(compiled).traces == 1
