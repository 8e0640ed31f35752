import torch
from harness import agree, assert_one_graph, tensors
from torch import nn

from torchweld.engine.api import summarize


class Masked(nn.Module):
    """Serves its weight and its mask through a ``__getattr__`` that Dynamo cannot trace."""

    def __init__(self):
        super().__init__()
        self.table = {"weight": torch.randn(4, 4), "mask": torch.ones(4, 4)}

    def __getattr__(self, name):
        if name in ("weight", "mask"):
            dir(type(self)).index("forward")
            return vars(self)["table"][name] if object.__sizeof__(self) else None
        return super().__getattr__(name)

    def forward(self, x):
        return (x @ (self.weight * self.mask)).sin()


def test_dynamic_attribute_is_looked_up_on_every_call():
    compiled = agree(Masked, tensors((3, 4), rounds=4))
    assert_one_graph(compiled)
    assert [(f.cause, f.repair) for f in summarize(compiled).findings] == [("dynamic-attribute", "unwrap")]
    compiled.table["mask"] = torch.zeros(4, 4)
    with torch.no_grad():
        assert not compiled(torch.ones(3, 4)).any()
    assert summarize(compiled).variants == 1
