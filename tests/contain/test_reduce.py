import subprocess
import sys

import pytest
import torch
from contain.planted import Contained, calls, captured, planted
from torch import nn
from torch.utils.checkpoint import checkpoint

from torchweld.contain import listening
from torchweld.contain.graph_source import GraphSource, NotStandalone
from torchweld.contain.reproducer import write_reproducer

PROGRAM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.secret_layer = nn.Linear(4, 4)

    def forward(self, secret_input):
        return torch.relu(self.secret_layer(secret_input).sin()).cos()

torch.compile(Model(), backend={backend!r})(torch.full((3, 4), 0.7654321))
"""


def reduce(folder, backend):
    (folder / "train.py").write_text(PROGRAM.format(backend=backend))
    command = [sys.executable, "-m", "torchweld", "reduce", "--output", "faults", "train.py"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def faults_of(function, backend, *args):
    faults = []
    with listening(faults.append):
        Contained(function, backend)(*args)
    return faults


def test_the_command_writes_a_script_that_holds_nothing_of_the_users(tmp_path):
    run = reduce(tmp_path, "relu_accuracy_error_TESTING_ONLY")
    assert run.returncode == 0, run.stderr
    assert run.stdout.endswith("fault_1.py shows the fault with 1 operator\n")
    (script,) = (tmp_path / "faults").iterdir()
    text = script.read_text()
    assert "torch.relu(x0)" in text
    assert not [word for word in ("torchweld", "secret", "7654", str(tmp_path)) if word in text]


def test_a_program_without_faults_writes_nothing(tmp_path):
    run = reduce(tmp_path, "eager")
    assert (run.returncode, (tmp_path / "faults").exists()) == (4, False)


def test_data_is_saved_only_when_asked_for(tmp_path):
    x = torch.randn(5)
    (fault,) = faults_of(lambda x: torch.relu(x * 2).sin(), "relu_compile_error_TESTING_ONLY", x)
    reproducer = write_reproducer(fault, tmp_path / "fault.py", with_data=True)
    assert reproducer.shows_fault
    torch.testing.assert_close(torch.load(reproducer.data, weights_only=True), [x * 2])


def varied(x):
    y = torch.full((4, 4), float("-inf"), dtype=torch.float32, device=x.device)
    y[1:, ::2] = (-2) ** x[..., None, 0:1].round().T[0, :, 1:3].expand(3, 2)
    values, order = nn.functional.gelu(x, approximate="tanh").sort(dim=-1, descending=True)
    return y.softmax(0) + checkpoint(torch.sin, values, use_reentrant=False) / (order + 1)


def test_generated_source_computes_what_the_graph_does():
    x = torch.randn(4, 4)
    namespace, source = {}, GraphSource(captured(varied, x)[0], "f")
    exec("\n".join([*(f"import {name}" for name in source.imports), *source.definitions]), namespace)
    torch.testing.assert_close(namespace["f"](x)[0], varied(x), equal_nan=True)


@torch.library.custom_op("reduce_tests::foreign", mutates_args=())
def foreign(x: torch.Tensor) -> torch.Tensor:
    return x + 1


foreign.register_fake(torch.empty_like)


def test_a_foreign_operator_cannot_stand_alone(tmp_path):
    backend = planted(calls("foreign.default"), "crash")
    (fault,) = faults_of(lambda x: foreign(x.sin()), backend, torch.randn(3))
    with pytest.raises(NotStandalone, match=r"reduce_tests\.foreign"):
        write_reproducer(fault, tmp_path / "fault.py")
