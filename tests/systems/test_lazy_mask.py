"""torchtitan's reported failure: a block mask that is built and stored inside a checkpointed block."""

import pytest
import torch
from systems.contest import TORCH, contest, in_eager, train_step
from systems.lazy_mask_llama import CHECKPOINTING, VOCABULARY, Attention, llama

import torchweld

pytestmark = [
    pytest.mark.skipif(TORCH < (2, 6), reason="flex attention runs on a CPU from torch 2.6 on"),
    pytest.mark.usefixtures("flex_backward_on_cpu"),
]
BLOCKS = 2


def training(checkpointing, lengths, blocks=BLOCKS):
    def program(compile):
        model = llama(blocks, lambda block: compile(CHECKPOINTING[checkpointing](block), fullgraph=True))
        layers = [module for module in model.modules() if isinstance(module, Attention)]
        for length in lengths:
            tokens = torch.randint(VOCABULARY, (2, length))
            loss = torch.nn.functional.cross_entropy(model(tokens).transpose(1, 2), tokens)
            yield train_step(model, loss), [(layer.masks_built, layer.mask.shape) for layer in layers]

    return program


def test_torch_compile_fails():
    program = training("full", [8])
    outcome = contest(torch.compile, program, in_eager(program), backend="aot_eager")
    assert ("call_id with args" if TORCH <= (2, 7) else "Unsafe side effect") in outcome.error


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_one_graph_a_block(checkpointing):
    program = training(checkpointing, [8] * 4)
    outcome = contest(torchweld.compile, program, in_eager(program), backend="aot_eager")
    outcome.assert_equals_eager()
    assert outcome.graphs_in_last_step == BLOCKS
    assert [report["variants"] for report in outcome.reports] == [1] * BLOCKS


def test_a_new_length_gets_a_new_mask():
    program = training("full", [8] * 2 + [12] * 3 + [6] * 4, blocks=1)
    outcome = contest(torchweld.compile, program, in_eager(program), backend="aot_eager")
    outcome.assert_equals_eager()
    assert outcome.graphs_in_last_step == 1
