"""A trial is undone by the list of what it writes, is made again as trust decays, and hides no bug of ours."""

import collections
import logging
import threading
import types

import pytest
import torch
from harness import agree_over_time, assert_one_graph, compiled_answers, repairs_of
from torch import nn

import torchweld
from torchweld.api import summarize
from torchweld.observe import copies
from torchweld.repairs.assume.trace import Assume
from torchweld.verify.call_check import CallCheck

X = torch.linspace(-1, 1, 4)


def body(x):
    return (x * 2).sin() + x.cos()


class Slotted:
    __slots__ = ("calls",)


class Counts(dict):
    pass


HOLDERS = {
    "function": lambda: lambda: None,
    "thread-local": threading.local,
    "slots": Slotted,
    "class": lambda: type("Holder", (), {}),
    "module": lambda: types.ModuleType("holder"),
    "dict's attribute": Counts,
    "tensor": lambda: torch.ones(1),
    "ordered dict's attribute": collections.OrderedDict,
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_a_counter_advances_once_a_call(kind):
    def make(wrap):
        holder = HOLDERS[kind]()
        holder.calls = 2

        @wrap
        def program(x):
            x = body(x)
            holder.calls += 1
            return body(x)

        return lambda number, late: (program(torch.ones(number if late else 4)), holder.calls)

    agree_over_time(make, verify=4)


def test_a_hook_is_registered_once_a_call():
    def make(wrap):
        weight = torch.ones(4, requires_grad=True)

        def halve(gradient):
            return gradient / 2

        @wrap
        def program(x):
            weight.register_hook(halve)
            return body(x * weight)

        return lambda number, late: torch.autograd.grad(program(X).sum(), weight)

    agree_over_time(make)


def test_a_gradient_that_the_call_assigns_is_assigned_once():
    def make(wrap):
        weight = torch.ones(4, requires_grad=True)
        weight.grad = torch.ones(4)

        @wrap
        def program(x):
            weight.grad = weight.grad * 0.5 + body(x)

        return lambda number, late: (program(X), weight.grad)

    agree_over_time(make)


def test_a_dataset_is_not_looked_at(monkeypatch):
    class Model(nn.Module):
        def __init__(self, records):
            super().__init__()
            self.state, self.records = {"calls": 2}, [{"id": [n]} for n in range(records)]

        def forward(self, x, records):
            self.state["calls"] += 1
            return body(x)

    def objects_copied(records):
        made, copy = [], copies.Copies.copy
        with monkeypatch.context() as patch:
            patch.setattr(copies.Copies, "copy", lambda *given: made.append(1) or copy(*given))
            compiled = torchweld.compile(model := Model(records), backend="eager")
            for _ in range(6):
                compiled(X, model.records)
        assert model.state == {"calls": 8} and compiled_answers(compiled)
        return len(made)

    assert objects_copied(50_000) <= objects_copied(1)


def test_the_first_call_is_traced_on_its_arguments_as_they_were():
    def program(x, cache):
        cache.past = x if cache.past is None else torch.cat([cache.past, x])
        return body(cache.past)

    compiled = torchweld.compile(program, backend="eager")
    for _ in range(3):
        compiled(X, cache := types.SimpleNamespace(past=None))
        assert cache.past is X
    assert summarize(compiled).traces == 1 and compiled_answers(compiled) == 1


def test_another_threads_write_during_a_trial_is_kept(monkeypatch):
    state, run_graph = types.SimpleNamespace(calls=2, other=0), CallCheck.run_graph

    def interrupted(*given):
        state.other += 1
        written.append(1)
        return run_graph(*given)

    def program(x):
        state.calls = 1
        return body(x)

    written = []
    monkeypatch.setattr(CallCheck, "run_graph", interrupted)
    compiled = torchweld.compile(program, backend="eager")
    for _ in range(4):
        compiled(X)
    assert vars(state) == {"calls": 1, "other": len(written)} and written and compiled_answers(compiled)


@pytest.mark.parametrize("what", ["grad", "requires_grad", "hooks", "strides"])
def test_the_call_check_sees(what):
    """The trace is made to miss something, by code that only eager runs."""
    weight = torch.ones(2, 2, requires_grad=True)

    def program(x):
        y = body(x * weight)
        if torch.compiler.is_compiling():
            return y
        if what == "grad":
            weight.grad = y.detach() if weight.grad is None else weight.grad + 1
        elif what == "requires_grad":
            x.requires_grad = True
        elif what == "hooks":
            weight.register_hook(lambda gradient: None)
        return y.t().contiguous().t() if what == "strides" else y

    compiled = torchweld.compile(program, backend="eager")
    for number in range(1, 9):
        y = compiled(x := torch.ones(2, 2))
        seen = {
            "grad": weight.grad is not None and torch.allclose(weight.grad, y + number - 1),
            "requires_grad": x.requires_grad,
            "hooks": len(weight._backward_hooks or ()) == number,
            "strides": y.stride() == (1, 2),
        }
        assert seen[what]


def test_trust_decays():
    """A backend that goes wrong late is caught on the variant's 100th call."""
    runs = []

    def backend(graph, inputs):
        is_first = not runs

        def run(*given):
            runs.append(1)
            return [output + (is_first and len(runs) > 50) for output in graph(*given)]

        return run

    compiled = torchweld.compile(body, backend=backend, race=False)
    right = [torch.equal(compiled(X), body(X)) for _ in range(130)]
    assert not all(right) and all(right[102:])
    assert_one_graph(compiled)


def test_checks_thin_out():
    compiled, checked = torchweld.compile(body, backend="eager", race=False), []
    for number in range(1200):
        before = summarize(compiled).eager_calls
        compiled(X)
        checked += [number] * (summarize(compiled).eager_calls - before)
    assert checked == [0, 1, 101, 1001]


def test_fullgraph_raises_at_the_recompile_limit():
    compiled = torchweld.compile(
        lambda x, text: body(x) * len(text), backend="eager", fullgraph=True, recompile_limit=1
    )
    for _ in range(3):
        compiled(X, "a")
    with pytest.raises(torchweld.WeldError, match="variants"):
        compiled(X, "ab")


@pytest.mark.parametrize("broken", [(Assume, "truth"), (Assume, "prepare"), (CallCheck, "compare")])
def test_our_own_bug_is_an_internal_error(broken, monkeypatch, tmp_path, caplog):
    calls = []

    def program(x):
        calls.append(1)
        return body(x) if x.max() > 0 else -x

    # A function of torchweld's, given the wrong arguments.
    monkeypatch.setattr(*broken, copies.Copies.changes if broken[1] == "compare" else copies.Copies.has_copied)
    monkeypatch.setenv("TORCHWELD_STRICT", "0")
    compiled = torchweld.compile(program, backend="eager", plan=tmp_path / "plan.toml")
    for number in range(1, 5):
        torch.testing.assert_close(compiled(X), body(X))
        assert len(calls) == number
    report = torchweld.report(compiled)
    (text,) = report.to_dict()["programs"][0]["internal_errors"]
    assert text.startswith("Traceback") and "fence" not in repairs_of(compiled)
    assert all(
        "open an issue" in " ".join(form.split()) for form in (str(report), report.to_markdown(), report.to_html())
    )
    assert "Traceback" in caplog.text

    monkeypatch.setenv("TORCHWELD_STRICT", "1")
    compiled = torchweld.compile(program, backend="eager")
    with pytest.raises(Exception) as raised:
        for _ in range(3):
            compiled(X)
    assert isinstance(raised.value.__cause__ or raised.value, (TypeError, AttributeError))


def test_decisions_are_logged(caplog):
    compiled = torchweld.compile(body, backend="eager")
    with caplog.at_level(logging.DEBUG, "torchweld"):
        for _ in range(3):
            compiled(X)
    assert [record.getMessage().split(":")[1] for record in caplog.records if record.name == "torchweld"] == [
        " compiled a variant",
        " a variant is trusted",
    ]


def test_a_name_reaches_standard_error_as_text(capsys):
    compiled = torchweld.compile(lambda x: print(end="") or body(x), backend="eager", name="a\x1b[2J\nb")
    compiled(X)
    assert capsys.readouterr().err.startswith("torchweld: repaired a\\x1b[2J b ")


@pytest.mark.parametrize("way", ["argument", "attribute"])
def test_a_view_whose_history_cannot_be_read(way):
    def make(wrap):
        weight = torch.nn.Parameter(torch.ones(4))
        with torch.no_grad():
            state = types.SimpleNamespace(head=weight[:2])

        def program(x, head):
            loss = body(body(x * weight)).sum()
            state.last = head
            return loss, state.head if way == "attribute" else head

        compiled = wrap(program)

        def step(number, is_late):
            with torch.no_grad():
                weight.add_(1)
            loss, view = compiled(torch.ones(4), state.head if way == "argument" else None)
            return loss.item(), view is state.head

        return step

    agree_over_time(make, calls=8, late=6)
