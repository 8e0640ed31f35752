import pytest
import torch
from torch import nn

import torchweld
from torchweld.api import summarize
from torchweld.host.backends import Backend
from torchweld.host.requirements import can
from torchweld.lifecycle.choices import entry_for
from torchweld.plan.file import PlanFile

pytestmark = pytest.mark.skipif(not can("multiplying with oneDNN"), reason="this torch cannot")


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(256, 256)
        self.weight = nn.Parameter(torch.randn(256, 256) / 16)
        self.bias = nn.Parameter(torch.randn(512))
        self.small = nn.Linear(256, 2)

    def forward(self, x):
        return self.small(torch.addmm(self.bias[::2], self.linear(x), self.weight))


def tuned(model, folder, *choices, **options):
    PlanFile(folder / "plan.toml").save("Products", [*map(entry_for, choices)])
    return torchweld.compile(model, plan=folder / "plan.toml", race=False, **options)


def products_in(run):
    with torch.profiler.profile() as profile:
        result = run()
    return result, [event.name for event in profile.events()].count("mkldnn::_linear_pointwise")


def test_large_products_and_their_gradients_go_to_onednn_at_any_size(tmp_path):
    model = Products()
    compiled = tuned(model, tmp_path, "onednn", dynamic=True)

    def step(module, x):
        result = module(x)
        return result, torch.autograd.grad(result.square().mean(), [*model.parameters()])

    for rows in (32, 32, 64, 64, 33, 2, 40):
        x = torch.randn(rows, 256)
        got, count = products_in(lambda x=x: step(compiled, x))
        torch.testing.assert_close(got, step(model, x), rtol=1e-4, atol=1e-4)
    assert count == 5 and not summarize(compiled).findings


@torch.no_grad()
def test_frozen_weights_go_there_too(tmp_path):
    model, x = Products().eval(), torch.randn(32, 256)
    compiled = tuned(model, tmp_path, "onednn", "freezing")
    for _ in range(4):
        got, count = products_in(lambda: compiled(x))
        torch.testing.assert_close(got, model(x), rtol=1e-4, atol=1e-4)
    assert count == 2


def test_a_pass_of_the_programs_own_stays():
    backend = Backend(options={"post_grad_custom_post_pass": lambda graph: None})
    assert backend.with_onednn() is backend
    assert Backend().with_onednn() == Backend().with_onednn() != Backend()
