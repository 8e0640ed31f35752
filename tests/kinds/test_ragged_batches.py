"""Packed sequences and jagged tensors."""

import pytest
import torch
import torch.nn.functional as F
from harness import agree, agree_over_time, assert_one_graph, compiled_answers, repairs_of
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import torchweld

needs_jagged = pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot make a jagged tensor here")
needs_symbols = pytest.mark.skipif(torch.__version__ < "2.10", reason="this release asks the longest length's value")


class Reader(nn.Module):
    def __init__(self, cell, is_sorted=False, between=lambda packed: packed, **unpacking):
        super().__init__()
        self.cell, self.is_sorted, self.between, self.unpacking = cell, is_sorted, between, unpacking
        self.first = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))

    def forward(self, x, lengths, *start):
        packed = pack_padded_sequence(self.first(x), lengths, batch_first=True, enforce_sorted=self.is_sorted)
        packed, end = self.cell(self.between(packed), *start)
        padded, lengths = pad_packed_sequence(packed, **{"batch_first": True, **self.unpacking})
        return padded, end, lengths


def batches(*lengths, steps=3):
    return [(torch.randn(len(each), steps, 2), torch.tensor(each)) for each in lengths]


UNSORTED = ((1, 3, 2), (3, 3, 1), (2, 1, 2), (1, 1, 1), (2, 3, 3))
CELLS = {
    "GRU": lambda: nn.GRU(2, 3),
    "LSTM both ways": lambda: nn.LSTM(2, 3, num_layers=2, bidirectional=True),
    "LSTM with a projection": lambda: nn.LSTM(2, 3, proj_size=2, bias=False),
    "RNN": lambda: nn.RNN(2, 3, nonlinearity="relu"),
}


@needs_symbols
@pytest.mark.parametrize("name", CELLS)
def test_packed_recurrence_is_one_graph(name):
    assert_one_graph(agree(lambda: Reader(CELLS[name]()), batches(*UNSORTED), train=True))


@needs_symbols
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("unpacking", [{}, {"batch_first": False}, {"total_length": 5, "padding_value": -1.0}])
def test_start_state_padding_and_strides(is_sorted, unpacking):
    model = Reader(nn.GRU(2, 3), is_sorted, **unpacking)
    compiled = torchweld.compile(model, backend="eager", verify=False)
    for x, lengths in batches((3, 2, 2), (2, 2, 1), (3, 3, 1)):
        x[-1, -1] = torch.nan
        start = torch.randn(1, 3, 3)
        torch.testing.assert_close(compiled(x, lengths, start), model(x, lengths, start), check_stride=True)
    assert_one_graph(compiled)


@needs_symbols
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("lengths", [(2, 1, 0), (1, 2, 3)])
def test_bad_lengths_raise_eagers_error(lengths, backend):
    compiled = torchweld.compile(Reader(nn.GRU(2, 3), is_sorted=True), backend=backend)
    for call in batches(*[(3, 2, 1)] * 4):
        compiled(*call)
    assert compiled_answers(compiled)
    with pytest.raises(RuntimeError, match=r"greater than 0|decreasing order"):
        compiled(*batches(lengths)[0])


FENCED = {
    "dropout": lambda: Reader(nn.GRU(2, 3, num_layers=2, dropout=0.5)),
    "its data": lambda: Reader(nn.GRU(2, 3), between=lambda packed: packed._replace(data=packed.data * 2)),
    "taken apart": lambda: Reader(nn.GRU(2, 3), between=lambda packed: PackedSequence(*packed)),
}


@pytest.mark.parametrize("name", FENCED)
def test_other_use_of_a_packed_sequence_is_fenced(name):
    assert "fence" in repairs_of(agree(FENCED[name], batches(*UNSORTED), train=True))


def test_many_lengths_are_fenced():
    calls = [batches((n, 1), steps=n)[0] for n in (2, 3, 4, 5, 6, 7, 8, 9, 10)]
    assert "fence" in repairs_of(agree(lambda: Reader(nn.RNN(2, 3)), calls))


def test_hook_on_the_layer_after_warm_up():
    def make(compile):
        model, seen = Reader(nn.GRU(2, 3)), []
        compiled = compile(model)

        def step(number, is_late):
            if number == 5:
                model.cell.register_forward_hook(lambda _, given, __: seen.append(type(given[0]).__name__))
            with torch.no_grad():
                return compiled(*batches((1, 3, 2))[0]), seen

        return step

    agree_over_time(make, calls=9, late=5, backend="eager")


def ragged(*groups):
    return [(torch.randn(sum(g), 4, requires_grad=True), torch.tensor([0, *g]).cumsum(0)) for g in groups]


def normalized(x, offsets):
    return F.layer_norm(torch.nested.nested_tensor_from_jagged(x.sin(), offsets), (4,)).values().cos()


def attended(x, offsets, **options):
    def heads(rows):
        return torch.nested.nested_tensor_from_jagged(rows, offsets).unflatten(-1, (2, 2)).transpose(1, 2)

    result = F.scaled_dot_product_attention(heads(x.sin()), heads(x.cos()), heads(x * 2), **options)
    return result.transpose(1, 2).values().tanh().exp() * 2


GROUPS = ((2, 3), (2, 3), (4, 1), (1, 5, 2), (3, 3, 3), (2, 2, 6, 1))


@needs_jagged
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("program", [normalized, attended, lambda x, offsets: attended(x, offsets, scale=0.3)])
def test_jagged_tensor_made_in_the_call(program):
    assert_one_graph(agree(lambda: program, ragged(*GROUPS), train=True, backend="aot_eager"))


@needs_jagged
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_attention_keeps_a_nan_within_its_sequence_and_leaves_an_empty_one_to_eager():
    calls = ragged(*[(2, 3, 1)] * 5, (3, 0, 3), (2, 3, 1))
    calls[4][0].data[0] = torch.nan
    agree(lambda: attended, calls)
