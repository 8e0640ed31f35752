"""What a training job changes between steps, after its step has been compiled."""

import copy

import pytest
import torch
from steps.test_whole_steps import usual
from steps.training import assert_whole, batch, mlp, needs_steps, train
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

import torchweld
from torchweld.api import summarize

pytestmark = needs_steps


def _job(body=usual):
    def make():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        return (lambda x, y: body(model, optimizer, x, y)), model, optimizer, []

    return make


def hook_on_a_weight(model, optimizer, kept):
    model[0].weight.register_hook(lambda gradient: gradient * -1)


def hook_after_accumulation(model, optimizer, kept):
    model[0].weight.register_post_accumulate_grad_hook(lambda weight: kept.append(weight.grad.sum().item()))


def hook_on_the_accumulator(model, optimizer, kept):
    model.accumulator = torch.autograd.graph.get_gradient_edge(model[0].bias).node
    model.accumulator.register_hook(lambda *gradients: kept.append(len(kept)))


def hook_on_a_module(model, optimizer, kept):
    model[2].register_full_backward_hook(lambda module, given, taken: (given[0] * 0,))


def hook_on_the_optimizer(model, optimizer, kept):
    optimizer.register_step_post_hook(lambda *given: kept.append(len(kept)))


def frozen_weight(model, optimizer, kept):
    model[0].weight.requires_grad_(False)


def replaced_layer(model, optimizer, kept):
    model[2] = nn.Linear(8, 3)


def added_group(model, optimizer, kept):
    replaced_layer(model, optimizer, kept)
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.2})


def new_rate(model, optimizer, kept):
    optimizer.param_groups[0].update(lr=0.3, weight_decay=0.1)


def loaded_state(model, optimizer, kept):
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][1]["exp_avg"] += 1
    optimizer.load_state_dict(saved)


def cleared_state(model, optimizer, kept):
    optimizer.state.clear()


def reordered_state(model, optimizer, kept):
    optimizer.state[model[0].weight] = optimizer.state.pop(model[0].weight)


def replaced_zero_grad(model, optimizer, kept):
    optimizer.zero_grad = lambda: kept.append(len(kept))


def stale_gradient(model, optimizer, kept):
    model[0].bias.grad = None
    kept.append(model[0].weight.grad)


@pytest.mark.parametrize(
    "change",
    [
        hook_on_a_weight,
        hook_after_accumulation,
        hook_on_the_accumulator,
        hook_on_a_module,
        hook_on_the_optimizer,
        frozen_weight,
        replaced_layer,
        added_group,
        new_rate,
        loaded_state,
        cleared_state,
        reordered_state,
        replaced_zero_grad,
        stale_gradient,
    ],
)
def test_a_change_between_steps(change):
    train(_job(), calls=13, late=lambda number, *held: number == 8 and change(*held))


def test_an_input_that_gains_a_history():
    encoders = []

    def make():
        step, model, optimizer, _ = _job()()
        encoders.append(nn.Linear(4, 4))
        return step, model, optimizer, encoders[-1]

    def arguments(number):
        x, y = batch()
        return x.requires_grad_() if number < 8 else encoders[-1](x), y

    train(make, arguments=arguments)


def test_a_bad_label_raises_and_changes_no_weight():
    def arguments(number):
        x, y = batch()
        return x, y + 3 * (number == 9)

    assert_whole(train(_job(), arguments=arguments, backend="inductor"))


def test_a_returned_loss_cannot_be_differentiated_again():
    step = torchweld.compile(_job()()[0], backend="aot_eager")
    for _ in range(4):
        loss = step(*batch())
    assert summarize(step).eager_calls < 4
    loss /= 2
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_result_that_can_still_be_differentiated_keeps_its_history():
    def body(model, optimizer, x, y):
        usual(model, optimizer, x, y)
        return cross_entropy(model(x), y)

    gradients = []
    for wrap in (lambda step: step, lambda step: torchweld.compile(step, backend="aot_eager")):
        torch.manual_seed(0)
        step, model, *_ = _job(body)()
        step = wrap(step)
        for _ in range(6):
            step(*batch()).backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert summarize(step).eager_calls < 6


def retaining(model, optimizer, x, y):
    optimizer.zero_grad()
    logits = model(x)
    logits.retain_grad()
    cross_entropy(logits, y).backward()
    optimizer.step()
    return logits.grad


def hooking(model, optimizer, x, y):
    optimizer.zero_grad()
    logits = model(x)
    logits.register_hook(lambda gradient: gradient.flip(0))
    cross_entropy(logits, y).backward()
    optimizer.step()


def checkpointing(model, optimizer, x, y):
    optimizer.zero_grad()
    cross_entropy(checkpoint(model, x, use_reentrant=False), y).backward()
    optimizer.step()


@pytest.mark.parametrize("body", [retaining, hooking, checkpointing])
def test_a_backward_that_needs_autograd_is_left_to_it(body):
    step = train(_job(body))
    assert "backprop" not in {finding.repair for finding in summarize(step).findings}


def test_a_wrapper_on_backward_is_called(monkeypatch):
    real = torch.autograd.backward

    def late(number, model, optimizer, kept):
        def counting(*args, **kwargs):
            kept.append(number)
            return real(*args, **kwargs)

        monkeypatch.setattr(torch.autograd, "backward", counting if number < 11 else real)

    train(_job(), late=late)


def keeping_the_old_values(model, optimizer, x, y):
    model.zero_grad()
    cross_entropy(model(x), y).backward()
    earlier = vars(model).setdefault("earlier", {})
    for weight in model.parameters():
        before, earlier[weight] = earlier.get(weight, weight.data), weight.data
        weight.data = weight.data - 0.1 * weight.grad + 0.9 * (weight.data - before)


def masking_for_a_while(model, optimizer, x, y):
    dense = model[0].weight.data
    model[0].weight.data = dense * (x.max() < 50)
    optimizer.zero_grad()
    cross_entropy(model(x), y).backward()
    model[0].weight.data = dense
    optimizer.step()


def deleting_gradients(model, optimizer, x, y):
    cross_entropy(model(x), y).backward()
    optimizer.step()
    for weight in model.parameters():
        del weight.grad


def _large_at_the_end(number):
    x, y = batch()
    return x * 100 if number > 8 else x, y


@pytest.mark.parametrize("body", [keeping_the_old_values, masking_for_a_while])
def test_a_weight_that_is_given_other_memory(body):
    train(_job(body), arguments=_large_at_the_end)


def test_gradients_that_are_deleted():
    assert_whole(train(_job(deleting_gradients)))


def test_old_memory_is_updated_before_a_tensor_leaves_it():
    def make():
        model, kept = mlp(), []

        def step(x, y):
            with torch.no_grad():
                result = model(x)
                model[0].weight.add_(0.1)
            model[0].weight.data = model[0].weight.data.clamp(-0.3, 0.3)
            return result

        return step, model, kept

    train(make, late=lambda number, model, kept: kept.append(model[0].weight.detach()))


def test_a_printed_step_number_needs_no_variant_for_each_value():
    def make():
        step, model, optimizer, _ = _job()()

        def printing(x, y, number):
            loss = step(x, y)
            print(f"step {number:4} loss {loss.item():.2f}")

        return printing, model, optimizer

    step = train(make, arguments=lambda number: (*batch(), number))
    assert_whole(step)
    assert summarize(step).variants <= 2


def test_another_attribute_that_is_deleted_from_a_tensor():
    def make():
        model = mlp()

        def step(x, y):
            result = model(x).detach()
            del x.label
            return result, hasattr(x, "label")

        return step, model

    def arguments(number):
        x, y = batch()
        x.label = "fresh"
        return x, y

    train(make, arguments=arguments)


def test_two_updates_in_one_autocast_block_run_eager():
    def body(model, optimizer, x, y):
        with torch.autocast("cpu"):
            usual(model, optimizer, x, y)
            usual(model, optimizer, x, y)

    weights = []
    for wrap in (lambda step: step, lambda step: torchweld.compile(step, backend="aot_eager")):
        torch.manual_seed(0)
        step, model, *_ = _job(body)()
        step = wrap(step)
        for _ in range(5):
            step(*batch())
        weights.append(list(model.parameters()))
    torch.testing.assert_close(*weights)
    assert "its old cast" in summarize(step).notes[0]
