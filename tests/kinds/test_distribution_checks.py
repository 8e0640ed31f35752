"""torch's distributions go on checking their arguments, which torch.compile switches off for the whole process."""

import subprocess
import sys

import pytest
import torch
from harness import agree_over_time, assert_one_graph
from torch import distributions

import torchweld

KINDS = {
    "normal": lambda x: distributions.Normal(0.0, x),
    "categorical": lambda x: distributions.Categorical(probs=x),
    "gamma": lambda x: distributions.Gamma(x, 1.0),
    "independent": lambda x: distributions.Independent(distributions.Laplace(x, x), 1),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_bad_argument_raises_as_in_eager(kind, monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)

    def program(x):
        distribution = kind(x * 2)
        return distribution.log_prob(distribution.sample()).cos()

    def make(compile):
        compiled = compile(program)

        def step(number, is_late):
            result = compiled(torch.tensor([1.0, 2.0, -1.0 if number == 12 else 3.0]))
            assert number != 12
            return result

        return step

    assert_one_graph(compiled := agree_over_time(make))
    report = str(torchweld.report(compiled))
    assert "a distribution checks its arguments" in report and "graph break" not in report


def test_only_torch_compile_switches_the_checks_off():
    script = """
import torch, torchweld
for compiler in (torchweld.compile, torch.compile):
    compiled = compiler(lambda x: x.sin(), backend="eager")
    for _ in range(3):
        compiled(torch.ones(2))
    print(torch.distributions.Distribution._validate_args)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True\nFalse\n"
