"""Compiling leaves the process as it was, and follows torch's marks and stances."""

import gc
import io
import logging
import sys
import threading
import warnings

import pytest
import torch
from harness import Counting, agree, assert_one_graph, assert_same, compiled_answers, native_copy, tensors
from torch.func import jacfwd, jvp, vmap

import torchweld
from torchweld.api import summarize
from torchweld.host.eager.warnings_scope import quiet
from torchweld.lifecycle import race
from torchweld.policy import Policy

X = torch.randn(3, 4)
needs_stances = pytest.mark.skipif(torch.__version__ < "2.8", reason="this release lacks some stances")


def program(x):
    return x.sin().cos() + 1


def warning_backend(graph, inputs):
    warnings.warn("this graph will be slow", stacklevel=1)
    logging.getLogger("torch._inductor.example").warning("skipping cudagraphs")
    return graph.forward


@pytest.mark.parametrize(("action", "times"), [("always", 2), ("default", 1), ("ignore", 0), ("error", 2)])
def test_the_backends_warnings_pass_the_users_filters_and_never_raise(action, times):
    with warnings.catch_warnings(record=True) as seen:
        warnings.filterwarnings(action, module=__name__)
        compiled = agree(lambda: program, tensors((3, 4), (5,)), backend=warning_backend)
    # Dynamo itself makes Python forget what it has shown.
    assert sum("will be slow" in str(warning.message) for warning in seen) in {times, 2 if times else 0}
    assert not summarize(compiled).findings


def test_the_backends_log_reaches_its_handler(monkeypatch):
    records, handler = [], logging.Handler()
    handler.emit = records.append
    monkeypatch.setattr(logging.getLogger("torch._inductor.example"), "handlers", [handler])
    with pytest.warns(UserWarning):
        agree(lambda: program, tensors((3, 4), rounds=3), backend=warning_backend)
    assert [record.getMessage() for record in records] == ["skipping cudagraphs"]


def test_a_job_whose_warnings_are_errors_is_compiled():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compiled = agree(lambda: lambda x: native_copy(x) * 2, tensors((3, 4), (5, 4)), backend="aot_eager")
    assert_one_graph(compiled)


def test_quiet_spares_other_threads_and_what_is_shown_once():
    def warn(text):
        warnings.warn(text, stacklevel=1)

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        filters = list(warnings.filters)
        warn("before")
        with quiet():
            warn("hidden at first")
            for name in ("the user's", "torchweld-values_0"):
                thread = threading.Thread(target=warn, args=(name,), name=name)
                thread.start()
                thread.join()
        warn("before")
        warn("hidden at first")
        assert warnings.filters == filters
    assert [str(warning.message) for warning in seen] == ["before", "the user's", "hidden at first"]


def test_autograd_works_after_a_failed_trace_under_a_transform():
    layer = torch.nn.Linear(4, 4)

    def rate(t, x):
        slope = vmap(jacfwd(lambda when, state: layer(state * (1 - when) + 0.5 * when).tanh()))(t, x)
        return slope.square().sin().mean()

    compiled = torchweld.compile(rate, backend="eager")
    for size in (3, 5, 3, 3):
        inputs = torch.rand(size), torch.randn(size, 4)
        assert_same(compiled(*inputs), rate(*inputs))
        gc.collect()
        assert (torch.ones(2, requires_grad=True) * 2).requires_grad
        assert_same(jvp(torch.sin, (X,), (torch.ones_like(X),))[1], X.cos())
    assert compiled_answers(compiled)


@pytest.mark.parametrize("is_collecting", [False, True])
def test_tracing_leaves_the_profiler_and_the_collector(is_collecting):
    def profiler(frame, event, argument):
        pass

    (gc.enable if is_collecting else gc.disable)()
    sys.setprofile(profiler)
    try:
        agree(lambda: program, tensors((3, 4), rounds=3))
        assert sys.getprofile() is profiler and gc.isenabled() == is_collecting
    finally:
        sys.setprofile(None)
        gc.enable()


@pytest.mark.parametrize("branches", [False, True])
@pytest.mark.parametrize("mark", ["mark_unbacked", "mark_dynamic", "maybe_mark_dynamic", "mark_static"])
def test_marked_sizes_compile(mark, branches):
    def summed(x):
        y = x.sin().cos().sum(0) * x.shape[0]
        return -y if branches and y.sum() < 0 else y

    compiled = torchweld.compile(summed, backend="aot_eager")
    for size in (4, 5, 6, 7, 7):
        x = torch.randn(size, 3)
        getattr(torch._dynamo.decorators, mark)(x, 0)
        assert_same(compiled(x), summed(x))
    assert_one_graph(compiled)
    assert summarize(compiled).variants == (4 if mark == "mark_static" else 1)


@needs_stances
@pytest.mark.parametrize(
    ("stance", "options"),
    [
        ("eager_then_compile", {}),
        ("aot_eager_then_compile", {}),
        ("default", {"skip_guard_eval_unsafe": True}),
        ("fail_on_recompile", {}),
        ("eager_on_recompile", {}),
        ("force_eager", {}),
    ],
)
def test_no_stance_leaves_a_program_eager(stance, options):
    compiled = torchweld.compile(program, backend="eager")
    with torch.compiler.set_stance(stance, **options):
        for _ in range(4):
            assert_same(compiled(X), program(X))
    assert bool(compiled_answers(compiled)) == (stance not in ("force_eager", "eager_on_recompile"))
    for _ in range(3):
        assert_same(compiled(X), program(X))
    assert_one_graph(compiled)


@needs_stances
def test_a_forced_backend_serves_while_it_is_forced():
    own, forced = Counting(), Counting()
    compiled = torchweld.compile(program, backend=own)
    for _ in range(2):
        for backend, other in ((forced, own), (own, forced)):
            runs = backend.runs, other.runs
            with torch.compiler.set_stance("default", force_backend=forced if backend is forced else None):
                for _ in range(3):
                    assert_same(compiled(X), program(X))
            assert backend.runs > runs[0] and other.runs == runs[1]
    assert own.compiled == forced.compiled == 1


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_takes_no_part_in_a_race(layout, monkeypatch):
    monkeypatch.setattr("torchweld.lifecycle.referee.POLICY", Policy(steady_calls_before_race=2))
    nested = torch.nested.nested_tensor([torch.ones(2, 3), -torch.ones(3, 3)], layout=layout)
    compiled = torchweld.compile(lambda x: x.relu() * 2, backend="eager")
    torchweld.wrappers.program_of(compiled).context.backend.is_worth_timing = True
    for _ in range(3):
        compiled(X)
    torchweld.freeze(compiled)
    for _ in range(4):
        assert_same(compiled(nested).unbind(), (nested.relu() * 2).unbind())
    assert race.kind_of((nested,), {}) is None and compiled_answers(compiled)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_guard_that_raises_leaves_subclasses_their_behaviour():
    class Marked(torch.Tensor):
        pass

    compiled = agree(lambda: lambda x: x.relu() * 2, tensors((3, 4), rounds=3))
    compiled(torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(3, 3)]))
    assert type(X.as_subclass(Marked) * 2) is Marked


def test_a_closed_error_stream_fails_no_call(monkeypatch):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stderr", closed)
    compiled = torchweld.compile(lambda x: x.sin() if x.sum() > 0 else x, backend="eager")
    for _ in range(4):
        assert torch.equal(compiled(torch.ones(2)), torch.ones(2).sin())
    (program,) = torchweld.report(compiled).to_dict()["programs"]
    assert program["eager_calls"] < program["calls"]
