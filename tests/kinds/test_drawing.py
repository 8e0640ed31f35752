"""Shuffles, rejection samplers, distributions, and layers that a draw drops."""

import random

import pytest
import torch
from harness import Counting, agree, agree_over_time, assert_one_graph, needs_flows, repairs_of, tensors
from torch import distributions, nn

from torchweld.api import summarize

needs_distributions = pytest.mark.skipif(torch.__version__ < "2.10", reason="Dynamo traces less of distributions here")


def shuffled(x):
    order = list(range(6))
    same = order
    random.shuffle(order)
    return x[:, same].cumsum(1) + x[random.choices(range(3), k=3)] * x[:, random.sample(range(-3, 3), 1)]


def test_one_variant_serves_every_order():
    compiled = agree(lambda: shuffled, tensors((3, 6), rounds=12, requires_grad=True), train=True, backend="aot_eager")
    assert_one_graph(compiled)
    assert summarize(compiled).variants == 1


def test_own_generator_is_reseeded_and_the_items_change():
    def make(compile):
        dice, items = random.Random(1), [0, 1, 2, 3]

        def program(x):
            order = items.copy()
            dice.shuffle(order)
            return x[order].cumsum(0), order

        compiled = compile(program)

        def step(number, is_late):
            if is_late:
                dice.seed(number % 2)
                items.append(number % 4)
            return compiled(torch.randn(4)), dice.random()

        return step

    agree_over_time(make, calls=14, late=6)


def test_shuffle_of_a_list_from_outside_is_fenced():
    def make():
        order = [0, 1, 2]

        def program(x):
            y = x.sin().cos().exp()
            random.shuffle(order)
            return y[order]

        return program

    assert "fence" in repairs_of(agree(make, tensors((3,), rounds=6)))


def test_chosen_list_is_the_programs_own():
    def make():
        lists = [[0, 1]]
        return lambda x: (x.sin().cos(), random.choice(lists) is lists[0])

    agree(make, tensors((3,), rounds=4), verify=False)


def until_all_are_accepted(x):
    result, done = torch.zeros_like(x), torch.zeros_like(x, dtype=torch.bool)
    while not done.all():
        proposal = torch.randn_like(x)
        accepted = ~done & (proposal.abs() < 0.5)
        if accepted.any():
            result = torch.where(accepted, proposal + x, result)
            done = done | accepted
    return result


def until_one_is_returned(x):
    while True:
        proposal = torch.randn_like(x)
        if proposal.norm() < 1.2:
            return x + proposal


def angles(x):
    return distributions.VonMises(x, x.exp()).sample()


@needs_flows
@pytest.mark.parametrize("program", [until_all_are_accepted, until_one_is_returned, angles])
def test_rejection_sampler_is_one_graph(program):
    assert_one_graph(agree(lambda: program, tensors((3,), rounds=10), backend="aot_eager"))


def test_draw_on_one_path_inside_a_loop_is_not_restructured():
    def program(x):
        y = x.sin().cos().exp() * 20
        while y.max() > 1:
            if y.sum() > 9:
                y = y - torch.rand_like(y)
            y = y / 2
        return y.sin().cos().exp()

    compiled = agree(lambda: program, tensors((3,), rounds=10))
    assert not any("while_loop" in finding.action for finding in summarize(compiled).findings)


SAMPLERS = {
    "Beta": lambda x: distributions.Beta(x.exp(), 2.0).rsample(),
    "Gamma": lambda x: distributions.Gamma(x.exp(), 1.0).rsample(),
    "Binomial": lambda x: distributions.Binomial(5, logits=x).sample() * x,
}


@needs_distributions
@pytest.mark.parametrize("name", SAMPLERS)
def test_sampler_without_a_fake_kernel(name):
    calls = tensors((3,), rounds=4, requires_grad=True)
    assert_one_graph(agree(lambda: SAMPLERS[name], calls, train=True, backend="aot_eager", verify=False))


def test_two_draws_from_one_beta_stay_two():
    def program(x):
        beta = distributions.Beta(x.sin().cos().exp(), 2.0)
        first = beta.rsample()
        second = beta.rsample()
        return (first - second).sin().exp()

    agree(lambda: program, tensors((3,), rounds=5, requires_grad=True), train=True, backend="aot_eager", verify=False)


def stages():
    return nn.ModuleList([nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)) for _ in range(10)])


class DroppedLayers(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.layers, self.draw = stages(), draw

    def forward(self, x):
        for layer in self.layers[:-1]:
            if self.draw() < 0.3:
                continue
            x = x + layer(x)
        return self.layers[-1](x)


class DroppedStages(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = stages()

    def forward(self, x):
        last = random.Random(torch.randint(1000, ()).item()).randrange(2, 10)
        for number, layer in enumerate(self.layers):
            if number > last:
                continue
            x = x - layer(x)
        return x


BY_PYTHON = pytest.param(
    lambda: DroppedLayers(random.random),
    marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="a drawn float is a constant on this release"),
)


@pytest.mark.parametrize("make", [BY_PYTHON, lambda: DroppedLayers(lambda: torch.rand([])), DroppedStages])
def test_dropped_layers_settle_in_few_variants(make):
    backend = Counting()
    agree(make, tensors((2, 3), rounds=24), train=True, backend=backend)
    assert backend.compiled <= 4
    assert backend.runs > 24 * 3
