"""What a steady call reads from the device and copies."""

import math

import pytest
import torch
from harness import agree, agree_over_time, assert_one_graph, assert_same, compiled_answers
from torch import nn
from torch.profiler import ProfilerActivity, profile

import torchweld
from torchweld.host.eager import launches
from torchweld.observe.journal import WriteJournal


def traffic(call):
    """How many reads, and how many values in the largest copy."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as recording:
        call()
    events = recording.events()
    together = [part for event in events if event.name == "aten::_foreach_copy_" for part in event.cpu_children]
    clones = [event for event in events if event.name == "aten::clone"]
    copies = [math.prod(event.input_shapes[0]) for event in clones + together]
    return sum(event.name == "aten::_local_scalar_dense" for event in events), max(copies, default=0)


def normalizing():
    return nn.Sequential(*(part for _ in range(3) for part in (nn.Linear(4, 4), nn.BatchNorm1d(4))))


def test_running_statistics_are_not_copied():
    compiled = agree(normalizing, [(torch.randn(5, 4),) for _ in range(5)], train=True)
    assert traffic(lambda: compiled(torch.randn(5, 4))) == (0, 0)


def test_a_replay_needs_no_copy_of_running_statistics():
    def make(wrap):
        model = normalizing()
        program = wrap(model)

        def step(number, is_late):
            x = torch.randn(5, 4, requires_grad=True)
            first, second = program(x).sin().sum(), program(x * 2).sin().sum()
            (slope,) = torch.autograd.grad(first + second, x, create_graph=is_late)
            if is_late:
                slope.square().sum().backward()
            return slope.detach(), x.grad, list(model.buffers())

        return step

    agree_over_time(make)


def test_an_input_of_zeros_is_not_read_for_ever():
    compiled = torchweld.compile(lambda x: (x + 1).sin() * x, backend="eager")
    for _ in range(30):
        compiled(torch.zeros(4))
    assert compiled_answers(compiled) and traffic(lambda: compiled(torch.zeros(4))) == (0, 0)


def by_index_copy(cache, at, row):
    cache.index_copy_(1, at, row)


def by_key(cache, at, row):
    cache[:, at] = row


def by_computed_key(cache, at, row):
    cache[..., at + torch.arange(1), :] += row


def by_two_keys(cache, at, row):
    cache[torch.arange(2), at - 1] = row[:, 0]


def by_slice(cache, at, row):
    cache[:, 3:4].add_(row)


def by_moving_position(cache, at, row):
    cache.index_copy_(1, at + torch.arange(1), row)
    at.add_(1)


def after_moving_the_position(cache, at, row):
    cache.index_copy_(1, at.add_(1), row)


def through_a_changed_index(cache, at, row):
    index = at.clone()
    index[0] += 2
    cache[:, index] = row


def twice(cache, at, row):
    cache[:, at] = row
    cache.mul_(0.5)


IN_ROWS = [by_index_copy, by_key, by_computed_key, by_two_keys, by_slice, by_moving_position]


@pytest.mark.parametrize("tests_first", [False, True])
@pytest.mark.parametrize("write", [*IN_ROWS, after_moving_the_position, through_a_changed_index, twice])
def test_a_miss_takes_back_the_rows_that_were_written(write, tests_first):
    def step(cache, at, row):
        if tests_first and row.min() < -50:
            return row.sum()
        write(cache, at, row)
        return cache.sum() if tests_first or row.min() >= -50 else cache.sum() * 2

    compiled = torchweld.compile(step, backend="eager")
    got, want = torch.ones(2, 64, 64), torch.ones(2, 64, 64)
    for call in range(9):
        if call == 5:
            reads, copied = traffic(lambda: compiled(got.new_ones(got.shape), torch.tensor([7]), torch.ones(2, 1, 64)))
            assert reads == 1 and (copied <= 128) == (write in IN_ROWS)
        row = torch.randn(2, 1, 64) - 100 * (call == 6)
        assert_same(compiled(got, torch.tensor([call + 1]), row), step(want, torch.tensor([call + 1]), row))
        assert_same(got, want)
    assert_one_graph(compiled)


def test_a_row_out_of_bounds_raises_as_in_eager():
    compiled = torchweld.compile(lambda *given: by_index_copy(*given) or given[0].sum(), backend="aot_eager")
    cache = torch.zeros(2, 64, 64)
    for at in range(4):
        compiled(cache, torch.tensor([at]), torch.ones(2, 1, 64))
    with pytest.raises(IndexError):
        compiled(cache, torch.tensor([64]), torch.ones(2, 1, 64))
    assert compiled_answers(compiled) and cache.sum() == 4 * 128


def test_a_launch_saves_only_what_its_kernel_writes(monkeypatch):
    class Launch:
        def name(self):
            return "triton_kernel_wrapper_mutation"

        def __call__(self, kernel_idx, kwargs):
            kwargs["out"].copy_(kwargs["x"])

    monkeypatch.setattr(launches.triton_kernel_wrap, "get_mutated_tensors", lambda kernel_idx: ["out"], raising=False)
    x, out = torch.ones(3), torch.zeros(3)
    journal = WriteJournal([x, out])
    journal.rewrite_higher_order(Launch(), (), {"kernel_idx": 0, "kwargs": {"x": x, "out": out}})
    assert journal.wrote_to(out) and not journal.wrote_to(x)


def overflows(count, x, number):
    count.add_(1)
    return x.half().masked_fill(x > 0.5, number).float().sin()


def falls_back(count, x, number):
    count.add_(1)
    try:
        return x.sin().expand(x.numel() ** 7, -1).clone()[0].cos()
    except RuntimeError:
        return x


@pytest.mark.parametrize("program", [overflows, falls_back])
def test_writes_are_saved_where_a_number_may_be_bad_or_the_call_has_a_handler(program):
    def make(wrap):
        compiled, count = wrap(program), torch.zeros(2)

        def step(number, is_late):
            x = torch.ones(200 if is_late else 2 + number % 2)
            try:
                return compiled(count, x, 0 if program is falls_back else 10**6 if is_late else number), count
            except RuntimeError as error:
                return str(error), count

        return step

    agree_over_time(make, calls=12)
