"""What no CPU can show."""

import pytest
import torch
from systems.contest import contest, in_eager, train_step

import torchweld

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def agree(program):
    outcome = contest(torchweld.compile, program, in_eager(program), backend="inductor", tolerance=1e-3)
    outcome.assert_equals_eager()
    return outcome


class Clipping(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16)

    def forward(self, x):
        x = self.norm(self.layer(x)) + x
        if x.abs().max() > 50:
            x = x / 100
        return x.tanh()


def batches(steps, outlier):
    return [torch.randn(8, 16, device="cuda") * (1000 if step == outlier else 1) for step in range(steps)]


def test_a_triton_launch_stays_traced_and_writes_once():
    pytest.importorskip("triton")
    from systems.row_kernel import add_ramp

    def program(compile):
        function = compile(add_ramp, fullgraph=True)
        for shape in [(2, 3), (2, 3), (4, 6), (4, 6), (5, 6), (5, 6)]:
            x = torch.randn(shape, device="cuda")
            yield function(x), x

    outcome = agree(program)
    assert outcome.graphs_in_last_step == 1
    assert not {"seal", "contain"} & outcome.repairs.keys(), outcome.repairs


def test_a_missed_assumption_is_taken_back():
    def program(compile):
        model = compile(Clipping().cuda(), fullgraph=True)
        for x in batches(8, outlier=4):
            yield train_step(model, model(x).square().mean()), [buffer.clone() for buffer in model.buffers()]

    outcome = agree(program)
    assert "assume" in outcome.repairs
    assert outcome.reports[0]["misses"] > 0


def test_a_wrong_path_does_not_ruin_the_cuda_context():
    def look_up(table, indices):
        if indices.max() >= len(table):
            indices = indices.clamp(max=len(table) - 1)
        return table[indices].sin()

    def program(compile):
        function, table = compile(look_up), torch.randn(10, 4, device="cuda")
        for last in [3, 4, 5, 10_000, 6]:
            yield function(table, torch.tensor([0, last], device="cuda")).cpu()

    assert agree(program).reports[0]["misses"] > 0


@pytest.mark.parametrize("outlier", [None, 6])
def test_reduce_overhead(outlier):
    def program(compile):
        model = compile(Clipping().cuda().eval(), backend="inductor", mode="reduce-overhead")
        for x in batches(10, outlier):
            with torch.no_grad():
                # A CUDA graph's next run overwrites its results.
                result = model(x).clone()
            yield result

    report = agree(program).reports[0]
    assert report["graphs_per_call"] == 1
    assert (report["misses"] > 0) == (outlier is not None)
