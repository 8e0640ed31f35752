"""torchtitan's own Llama with flex attention over packed documents, compiled block by block."""

from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from systems.contest import contest, in_eager, train_step
from systems.lazy_mask_llama import CHECKPOINTING
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torchweld

pytestmark = [
    pytest.mark.skipif(not find_spec("torchtitan"), reason="needs torchtitan; `make systems` installs it"),
    pytest.mark.usefixtures("flex_backward_on_cpu"),
]
SIZES = {"dim": 32, "n_layers": 2, "n_heads": 2, "vocab_size": 6, "multiple_of": 16, "max_seq_len": 16}
# One for the process: after a reset, torch 2.7's cache holds a bare pointer to the backend, which must not be freed.
ATTEND = torch.compile(flex_attention, backend="aot_eager")


@pytest.fixture
def build(monkeypatch):
    """Makes a Llama and a function that runs it. torchtitan compiles attention with Inductor, which needs a GPU."""
    from torchtitan.models import attention
    from torchtitan.models.llama3 import Transformer, TransformerModelArgs

    attend, on_cpu = ATTEND, partial(create_block_mask, device="cpu")
    if is_old := version("torchtitan") == "0.1.0":
        monkeypatch.setattr(attention.FlexAttention, "flex_attn", attend)
        monkeypatch.setattr(attention.FlexAttention, "compiled_create_block_mask", on_cpu)
    else:
        monkeypatch.setattr(attention.FlexAttentionWrapper, "_compiled_flex_attn", attend)
        monkeypatch.setattr(attention, "_compiled_create_block_mask", on_cpu)

    def build():
        flex = {"use_flex_attn": True} if is_old else {"attn_type": "flex"}
        model = Transformer(TransformerModelArgs(**SIZES, **flex, attn_mask_type="block_causal"))
        if is_old:
            return model, model
        return model, lambda tokens: model(tokens, model.get_attention_masks(tokens, SimpleNamespace(eos_id=0)))

    return build


def training(build, checkpointing):
    def program(compile):
        model, run = build()
        for name, block in list(model.layers.items()):
            model.layers[name] = compile(CHECKPOINTING[checkpointing](block), fullgraph=True)
        for _ in range(4):
            tokens = torch.randint(SIZES["vocab_size"], (2, 8))
            yield train_step(model, torch.nn.functional.cross_entropy(run(tokens).transpose(1, 2), tokens))

    return program


def test_torch_compile_works_now_that_the_mask_is_built_outside(build):
    program = training(build, "full")
    contest(torch.compile, program, in_eager(program), backend="aot_eager").assert_equals_eager()


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
def test_one_graph_a_block(build, checkpointing):
    program = training(build, checkpointing)
    outcome = contest(torchweld.compile, program, in_eager(program), backend="aot_eager")
    outcome.assert_equals_eager()
    assert outcome.graphs_in_last_step == SIZES["n_layers"]
    assert [report["variants"] for report in outcome.reports] == [1] * SIZES["n_layers"]
