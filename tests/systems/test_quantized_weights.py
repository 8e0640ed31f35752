"""Other libraries that keep packed weights in tensor subclasses."""

from importlib.util import find_spec

import pytest
import torch
from systems.contest import contest, in_eager

import torchweld

pytestmark = pytest.mark.skipif(
    not (find_spec("torchao") and find_spec("bitsandbytes")),
    reason="needs torchao and bitsandbytes; `make systems` installs them",
)


def with_bitsandbytes(kind):
    from bitsandbytes import nn

    def layer():
        made = (
            nn.Linear4bit(64, 64, quant_type="nf4")
            if kind == "nf4"
            else nn.Linear8bitLt(64, 64, has_fp16_weights=False)
        )
        return made.to("cpu")

    return torch.nn.Sequential(layer(), torch.nn.GELU(), layer())


def with_torchao(kind):
    from torchao import quantization

    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64))
    quantization.quantize_(model, getattr(quantization, kind)())
    return model


@pytest.mark.parametrize(
    ("build", "kind"),
    [(with_bitsandbytes, "nf4"), (with_bitsandbytes, "int8"), (with_torchao, "Int8WeightOnlyConfig")],
)
def test_one_graph_equals_eager(build, kind):
    def program(compile):
        model = compile(build(kind), fullgraph=True)
        for _ in range(4):
            with torch.no_grad():
                result = model(torch.randn(3, 64))
            yield result, [(type(weight).__name__, weight.dtype) for weight in model.parameters()]

    outcome = contest(torchweld.compile, program, in_eager(program))
    outcome.assert_equals_eager()
    assert outcome.graphs_in_last_step == 1
