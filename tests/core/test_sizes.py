"""How many variants varying sizes need."""

import pytest
import torch
from harness import agree, assert_same, compiled_answers, notes_of, repairs_of, tensors
from torch import nn

import torchweld
from torchweld.api import summarize

widens = pytest.mark.skipif(torch.__version__ < "2.13", reason="a batch of one has its own variant on this release")
BATCHES = tensors((3, 5, 4), (6, 5, 4), (7, 5, 4), (1, 5, 4), (2, 5, 4), rounds=3)


@widens
@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(("dynamic", "variants"), [(None, 2), (True, 1)])
def test_one_symbolic_variant_serves_a_batch_of_one(train, dynamic, variants):
    def make():
        return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Flatten(), nn.Linear(40, 3), nn.Softmax(-1))

    compiled = agree(make, BATCHES, train=train, backend="aot_eager", dynamic=dynamic)
    assert summarize(compiled).traces == variants


@widens
@pytest.mark.parametrize("train", [False, True])
def test_a_product_with_a_slice_serves_a_batch_of_one(train):
    class Head(nn.Linear):
        def forward(self, x):
            return super().forward(x.sin()[:, -1:])

    compiled = agree(lambda: Head(4, 3, bias=False), BATCHES, train=train, backend="aot_eager", dynamic=True)
    assert summarize(compiled).traces == 1


def test_an_argument_that_comes_late_may_be_a_view_or_not():
    def program(x, mask=None):
        return x.sin() if mask is None else x.sin() * mask

    def call(rows, is_a_view):
        return torch.randn(rows, 4), torch.randn(rows, 2, 2).flatten(1) if is_a_view else torch.randn(rows, 4)

    calls = [*tensors((3, 4), (5, 4), rounds=1), call(6, True), *(call(rows, False) for rows in (7, 8, 9, 10))]
    compiled = torchweld.compile(program, backend="aot_eager")
    for args in calls:
        assert_same(compiled(*args), program(*args))
    assert compiled_answers(compiled) and summarize(compiled).traces == 3


def write_through_a_copy(x):
    y = x.sin()
    y.transpose(0, 1).reshape(-1, 4).zero_()
    return y


def returns_a_copy(x):
    y = x.sin()
    return y, y.transpose(0, 1).flatten()


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.sum(1).squeeze().size(0) + x,
        lambda x: x.squeeze(0).sum(0),
        lambda x: x * 2 if x.transpose(0, 1).is_contiguous() else x * 3,
        lambda x: x * 2 if len(x) == 1 else x * 3,
        lambda x: torch.cat([x[1:], x[:2]]).sum(0) + x[:-1].sum(),
        lambda x: x + x[:, 0].unsqueeze(1),
        lambda x: x.transpose(0, 1)[:2] @ x[0].t(),
        lambda x: x[0] @ x[:, -1:].mT,
        lambda x: x.unsqueeze(1) @ x.mT,
        write_through_a_copy,
    ],
)
def test_what_differs_at_one_is_guarded(program, monkeypatch):
    """Without the check of the first batch of one, so that only the guards tell."""
    monkeypatch.setattr("torchweld.runtime.novelty.batch_sizes", lambda graph: [])
    agree(lambda: program, BATCHES, backend="aot_eager", verify=False)


def test_two_sizes_that_are_one_together_are_checked():
    def spread(x, y):
        return (x[:, None] - y[None]).var(dim=(0, 1)) * 2

    sizes = [(3, 2), (5, 8), (6, 4), (1, 4), (4, 1), *[(1, 1)] * 5]
    calls = [tuple(torch.randn(rows, 4, requires_grad=True) for rows in pair) for pair in sizes]
    agree(lambda: spread, calls, train=True, backend="aot_eager")


def test_results_share_memory_at_one_as_in_eager(monkeypatch):
    monkeypatch.setattr("torchweld.runtime.novelty.batch_sizes", lambda graph: [])
    compiled = torchweld.compile(returns_a_copy, backend="aot_eager", verify=False)
    for (x,) in BATCHES:
        whole, flat = compiled(x)
        assert (whole.data_ptr() == flat.data_ptr()) == (len(x) == 1)
    assert compiled_answers(compiled)


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    "program", [lambda x: x[1] * 2, lambda x: nn.functional.batch_norm(x[:, 0], None, None, training=True)]
)
def test_what_raises_at_one_still_does(program, verify):
    compiled = torchweld.compile(program, backend="aot_eager", verify=verify)
    for (x,) in BATCHES:
        if len(x) == 1:
            with pytest.raises((IndexError, ValueError)):
                compiled(x)
        else:
            assert_same(compiled(x), program(x))
    assert compiled_answers(compiled)


def masked(x, mask=None):
    return (x.sin() * 2).cos() if mask is None else (x.sin() * mask).cos()


def test_a_plan_starts_symbolic(tmp_path):
    traces = [summarize(agree(lambda: masked, BATCHES[:3] * 2, plan=tmp_path / "plan.toml")).traces for _ in range(2)]
    assert traces == [2, 1]


def test_an_argument_that_comes_late_starts_symbolic():
    with_masks = [(x, torch.ones_like(x)) for (x,) in BATCHES[:3]]
    assert summarize(agree(lambda: masked, BATCHES[:3] + with_masks * 2)).traces == 3


def by_rows(x, is_filled):
    y = x.sin() if is_filled else x.cos()
    return sum(row * 2 for row in y).exp()


CALLS = [(torch.randn(rows, 4), is_filled) for rows in (2, 3, 4, 5) for is_filled in (False, True) for _ in range(3)]


def test_at_the_limit_sizes_are_named_and_nothing_is_split(tmp_path):
    for _ in range(2):
        compiled = agree(lambda: by_rows, CALLS, recompile_limit=4, plan=tmp_path / "plan.toml")
        (finding,) = summarize(compiled).findings
        assert finding.cause == "recompile-shape" and "`x.shape[0]`" in finding.message and finding.repair is None
        assert summarize(compiled).variants == 4
    assert "fence" not in (tmp_path / "plan.toml").read_text()


def untraceable(x):
    y = (x.sin() * 2).cos()
    torch._dynamo.graph_break()
    return (y.sin() * 2).cos()


def test_an_old_plans_split_over_sizes_is_named_and_dropped(tmp_path):
    plan = tmp_path / "plan.toml"
    (finding,) = summarize(agree(lambda: untraceable, BATCHES[:1] * 3, plan=plan)).findings
    plan.write_text(plan.read_text().replace(finding.cause, "recompile-shape"))
    compiled = agree(lambda: untraceable, BATCHES[:1] * 3, plan=plan)
    assert "splits over sizes" in notes_of(compiled) and repairs_of(compiled) == {"fence"}
    assert "recompile-shape" not in plan.read_text()
