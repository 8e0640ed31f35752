"""A custom backward sees Python state as it is when the backward runs."""

import types

import pytest
import torch
from harness import assert_one_graph, compiled_answers

import torchweld

SCALE = 1.0


def body(x):
    return (x.sin() * 2 + 1).cos()


def scaled_by(read):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kept):
            ctx.kept = kept
            return x * 1

        @staticmethod
        def backward(ctx, gradient):
            return gradient * read(ctx), None

    return Scale


def from_global(ctx):
    return SCALE


def gradients(program, change, wrap):
    program, seen = wrap(program), []
    for call in range(9):
        change(1.0)
        y = program(x := torch.ones(2, requires_grad=True))
        change(1.0 if call < 6 else 5.0)
        y.sum().backward()
        seen.append(x.grad)
    return program, seen


def compare(program, change):
    compiled, got = gradients(program, change, lambda f: torchweld.compile(f, backend="aot_eager"))
    torch.testing.assert_close(got, gradients(program, change, lambda f: f)[1])
    assert compiled_answers(compiled)
    return compiled


WAYS = ["global", "global in a lambda", "closure", "attribute", "getattr", "item", "tensor", "class"]


@pytest.mark.parametrize("way", [*WAYS, "object on ctx", "dict on ctx", "tensor on ctx"])
def test_value_changed_between_forward_and_backward(way):
    number, config, table, tensor = 1.0, types.SimpleNamespace(), {}, torch.ones(())

    class Settings:
        scale = 1.0

    def change(value):
        global SCALE
        nonlocal number
        SCALE = number = config.scale = table["scale"] = Settings.scale = value
        tensor.data.fill_(value)

    read, kept = {
        "global": (from_global, None),
        "global in a lambda": (lambda ctx: SCALE, None),
        "closure": (lambda ctx: number, None),
        "attribute": (lambda ctx: config.scale, None),
        "getattr": (lambda ctx: getattr(ctx.kept, "scale", 1), config),
        "item": (lambda ctx: table["scale"], None),
        "tensor": (lambda ctx: tensor + 0, None),
        "class": (lambda ctx: Settings.scale, None),
        "object on ctx": (lambda ctx: ctx.kept.scale, config),
        "dict on ctx": (lambda ctx: ctx.kept["scale"], table),
        "tensor on ctx": (lambda ctx: ctx.kept + 0, tensor),
    }[way]
    function = scaled_by(read)

    def program(x):
        x = body(x)
        x = function.apply(x, kept)
        return body(x)

    compare(program, change)


def test_list_that_the_call_changes_after_the_forward():
    function = scaled_by(lambda ctx: ctx.kept[0])

    def program(x):
        scales = [1.0]
        x = function.apply(body(x), scales)
        scales[0] = 3.0
        return body(x)

    compare(program, lambda value: None)


def test_what_the_forward_chose_stays_in_the_graph():
    function = scaled_by(lambda ctx: ctx.kept[0] * ctx.kept[1][0] * torch.pi * torch.ones((), dtype=torch.float32))
    assert_one_graph(compare(lambda x: body(function.apply(body(x), (SCALE, [2.0]))), lambda value: None))
