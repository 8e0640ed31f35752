"""A case builds something to compile, and a function that calls it once and returns all that the call changed."""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.common_optimizers import optim_db
from torch.utils._pytree import tree_leaves, tree_map_only


class Case(NamedTuple):
    name: str
    build: Callable


def _spread(samples, count):
    """Numbered samples from the first to the last, since the later ones have the unusual options."""
    numbers = {round(turn * (len(samples) - 1) / max(count - 1, 1)) for turn in range(count)}
    return [(number, samples[number]) for number in sorted(numbers)]


def module_cases(samples_each):
    for info in module_db:
        for training in (True, False):
            torch.manual_seed(0)
            samples = info.module_inputs_func(
                info, device="cpu", dtype=torch.float32, requires_grad=True, training=training
            )
            samples = [sample for sample in samples if sample.forward_input is not None]
            for turn, (number, sample) in enumerate(_spread(samples, samples_each)):
                # Some modules take a path of their own when evaluated without autograd.
                with_autograd = training or turn % 2 == 1
                name = f"{info.name}, sample {number}, {'training' if training else 'evaluation'}"
                yield Case(name, partial(_build_module, info.module_cls, sample, training, with_autograd))


def _build_module(module_class, sample, training, with_autograd):
    args, kwargs = copy.deepcopy((sample.constructor_input.args, sample.constructor_input.kwargs))
    module = module_class(*args, **kwargs).to(torch.float32).train(training)

    def call(entry, number):
        given = sample.forward_input.args, sample.forward_input.kwargs
        args, kwargs = inputs = tree_map_only(torch.Tensor, partial(_varied, number), given)
        module.zero_grad()
        with torch.set_grad_enabled(with_autograd):
            # Copies, which a module that works in place may write to.
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, inputs)
            outputs = entry(*args, **kwargs)
        if attached := [output for output in _tensors(outputs) if output.requires_grad]:
            # Uneven weights, since the plain sum of a softmax or a norm has no gradient.
            torch.autograd.backward(attached, [torch.randn(output.shape) for output in attached])
        return {
            "outputs": outputs,
            "which outputs require gradients": [output.requires_grad for output in _tensors(outputs)],
            "arguments": _tensors((args, kwargs)),
            "input gradients": [tensor.grad for tensor in _tensors(inputs)],
            "gradients": {name: parameter.grad for name, parameter in module.named_parameters()},
            "parameters and buffers": dict([*module.named_parameters(), *module.named_buffers()]),
        }

    return module, call


def _varied(number, tensor):
    """Other values on each call. Labels stay as they are, and shrinking keeps a probability one."""
    return (tensor.detach() * (1 - number / 50)).requires_grad_() if tensor.requires_grad else tensor.clone()


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def optimizer_cases(samples_each):
    for info in optim_db:
        for number, sample in _spread(info.optim_inputs_func(device="cpu", dtype=torch.float32), samples_each):
            for part, is_whole in (("alone", False), ("in a whole step", True)):
                name = f"optim.{info.name}, sample {number}, {part}"
                yield Case(name, partial(_build_optimizer, info, sample.kwargs, is_whole))


def _build_optimizer(info, options, is_whole):
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in ((4, 3), (3, 2))]
    optimizer = info.optim_cls(parameters, **copy.deepcopy(options))
    inputs = torch.randn(8, 4)

    def closure():
        optimizer.zero_grad()
        loss = (inputs @ parameters[0] @ parameters[1] - 1).square().mean()
        loss.backward()
        if info.only_supports_sparse_grads:
            for parameter in parameters:
                parameter.grad = parameter.grad.to_sparse()
        return loss

    def step():
        if is_whole and not info.step_requires_closure:
            closure()
        return optimizer.step(closure) if info.step_requires_closure else optimizer.step()

    def call(entry, number):
        if not (is_whole or info.step_requires_closure):
            closure()
        return {
            "result": entry(),
            "parameters": parameters,
            "gradients": [parameter.grad for parameter in parameters],
            "state": optimizer.state_dict(),
        }

    return step, call
