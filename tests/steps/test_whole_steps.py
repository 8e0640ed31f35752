"""Training steps in their usual forms are one graph, and leave all as eager does."""

import copy

import pytest
import torch
from harness import Cube
from steps.training import assert_whole, batch, mlp, needs_steps, train
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler

from torchweld.api import summarize

pytestmark = needs_steps


def _with_adam(body, net=mlp, **options):
    def make():
        model = net()
        optimizer = torch.optim.Adam(model.parameters(), 0.05, **options)
        return (lambda x, y: body(model, optimizer, x, y)), model, optimizer

    return make


def usual(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = cross_entropy(model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()
    return loss


def zeroing_last(model, optimizer, x, y):
    logits = model(x)
    loss = cross_entropy(logits, y)
    loss.backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.05)
    optimizer.step()
    model.zero_grad()
    return loss.item(), logits, (logits.argmax(1) == y).sum()


def zeroing_in_place(model, optimizer, x, y):
    optimizer.zero_grad(set_to_none=False)
    torch.autograd.backward([cross_entropy(model(x), y), model(x)], [None, torch.ones(5, 3)])
    optimizer.step()


def only_gradients(model, optimizer, x, y):
    loss = cross_entropy(model(x), y)
    (loss / 4).backward()
    return loss


def two_backwards(model, optimizer, x, y):
    optimizer.zero_grad()
    logits = model(x)
    logits.square().mean().backward(retain_graph=True)
    cross_entropy(logits, y).backward(inputs=list(model[0].parameters()))
    optimizer.step()


def with_a_closure(model, optimizer, x, y):
    def closure():
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        return loss

    return optimizer.step(closure)


def printing(model, optimizer, x, y):
    loss = usual(model, optimizer, x, y)
    print(f"loss {loss.item():.2f}")


def custom_function(model, optimizer, x, y):
    optimizer.zero_grad()
    cross_entropy(Cube.apply(model(x)), y).backward()
    optimizer.step()


def by_hand(model, optimizer, x, y):
    loss = cross_entropy(model(x), y)
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad
            weight.grad = None
    return loss


def by_hand_without_backward(model, optimizer, x, y):
    loss = cross_entropy(model(x), y)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    with torch.no_grad():
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight -= 0.1 * gradient
    return loss


def with_a_penalty(model, optimizer, x, y):
    optimizer.zero_grad()
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    loss = cross_entropy(model(x), y) + slope.square().mean()
    loss.backward()
    optimizer.step()
    return loss, x.grad


def with_drawn_points(model, optimizer, x, y):
    optimizer.zero_grad()
    points = torch.rand(6, 4, requires_grad=True)
    (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    loss = (slope - points).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def with_a_jacobian(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = torch.func.vmap(torch.func.jacrev(model))(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def under_autocast(model, optimizer, x, y):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16):
        loss = cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize(
    "body",
    [
        usual,
        zeroing_last,
        zeroing_in_place,
        only_gradients,
        two_backwards,
        with_a_closure,
        printing,
        custom_function,
        by_hand,
        by_hand_without_backward,
        with_a_penalty,
        with_drawn_points,
        with_a_jacobian,
        under_autocast,
    ],
)
def test_a_step_is_one_graph(body):
    assert_whole(train(_with_adam(body)))


def test_under_inductor():
    assert_whole(train(_with_adam(usual), backend="inductor"))


def test_under_fullgraph():
    assert_whole(train(_with_adam(usual), fullgraph=True))


def test_a_varying_batch_takes_two_variants():
    step = train(_with_adam(with_a_penalty), arguments=lambda number: batch(3 + number))
    assert_whole(step)
    assert summarize(step).variants == 2


class Awkward(nn.Module):
    """A weight that is unused, one that is frozen, one that is tied, a scalar, and one with unusual strides."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(2, 2)
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.norm = nn.BatchNorm1d(4, affine=False)
        self.gain, self.head = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.randn(3, 4).T)
        self.left, self.right = nn.Parameter(torch.zeros(5, 3)), nn.Parameter(torch.zeros(5, 3))

    def forward(self, x):
        x = nn.functional.dropout(self.second(self.norm(self.first(x))), 0.2)
        return x @ self.head * self.gain + self.left + self.right


def test_awkward_weights():
    assert_whole(train(_with_adam(usual, Awkward)))


def test_an_average_of_the_weights():
    def make():
        model = mlp()
        average = copy.deepcopy(model)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)

        def step(x, y):
            loss = usual(model, optimizer, x, y)
            for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
                kept.data.mul_(0.9).add_(weight.data, alpha=0.1)
            return loss

        return step, model, average, optimizer

    assert_whole(train(make))


def test_accumulation_over_several_calls():
    def make():
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x, y, is_last):
            loss = cross_entropy(model(x), y)
            loss.backward()
            if is_last:
                optimizer.step()
                optimizer.zero_grad()
            return loss

        return step, model, optimizer

    assert_whole(train(make, calls=15, arguments=lambda number: (*batch(), number % 3 == 2)))


def test_two_optimizers():
    def make():
        maker, critic = mlp(4, 8, 4), mlp(4, 8, 1)
        first, second = torch.optim.Adam(maker.parameters(), 0.02), torch.optim.RMSprop(critic.parameters())

        def step(x, y):
            fake = maker(torch.randn_like(x))
            second.zero_grad()
            (critic(fake.detach()).tanh().mean() - critic(x).tanh().mean()).backward()
            second.step()
            first.zero_grad()
            (loss := -critic(fake).mean()).backward()
            first.step()
            return loss, fake

        return step, maker, critic, first, second

    assert_whole(train(make))


def _one_cycle(optimizer):
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=30)


@pytest.mark.parametrize(
    ("kind", "options", "schedule"),
    [
        (torch.optim.AdamW, {}, _one_cycle),
        (torch.optim.AdamW, {"foreach": True}, _one_cycle),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}, _one_cycle),
        (torch.optim.SGD, {"foreach": True}, lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 30)),
    ],
)
@pytest.mark.parametrize("is_inside", [True, False])
def test_a_schedule_needs_no_variant_for_each_rate(kind, options, schedule, is_inside):
    def make():
        model = mlp()
        optimizer = kind(model.parameters(), 0.1, **options)
        rates = schedule(optimizer)

        def step(x, y):
            loss = usual(model, optimizer, x, y)
            if is_inside:
                rates.step()
            return loss

        outside.append(rates)
        return step, model, optimizer

    def arguments(number):
        if number and not is_inside:
            outside[-1].step()
        return batch()

    outside = []
    step = train(make, arguments=arguments)
    assert_whole(step, but_for=["rates.step"])
    assert summarize(step).variants == 1


def skipping(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = cross_entropy(model(x), y)
    if not torch.isfinite(loss):
        return None
    loss.backward()
    optimizer.step()
    return loss


def skipping_after_the_backward(model, optimizer, x, y):
    optimizer.zero_grad()
    cross_entropy(model(x), y).backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        optimizer.step()


def _sometimes_not_finite(number):
    x, y = batch()
    return x * torch.nan if number in (9, 11) else x, y


@pytest.mark.parametrize("body", [skipping, skipping_after_the_backward])
def test_a_step_that_is_skipped(body):
    assert_whole(train(_with_adam(body), calls=16, arguments=_sometimes_not_finite))


def test_a_gradient_scaler():
    def make():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)

        def step(x, y):
            optimizer.zero_grad()
            loss = cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
            return loss

        return step, model, optimizer, scaler

    assert_whole(train(make, calls=16, arguments=_sometimes_not_finite))
