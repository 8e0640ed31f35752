"""NVIDIA ModelOpt: a sparsified or quantized Flux on two ranks. Its masks are changed two steps before the end."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from systems.contest import TORCH
from systems.ranks import launch

pytestmark = pytest.mark.skipif(not find_spec("modelopt"), reason="needs nvidia-modelopt; `make systems` installs it")
JOB = Path(__file__).with_name("modelopt_job.py")
IS_OLD = TORCH < (2, 6)
SHARDED = ["fsdp1", "fsdp1-original-parameters", "accelerate", *["fsdp2"] * (not IS_OLD)]


@pytest.fixture(scope="module")
def welded(tmp_path_factory):
    names = ["sparse", *SHARDED, "quantized"]
    return launch(JOB, names, tmp_path_factory.mktemp("welded"), torchweld=[], seconds=3600)[0]


def test_what_torch_compile_does(tmp_path):
    names = ["sparse", "fsdp1", "fsdp1-original-parameters"]
    outcomes = launch(JOB, names, tmp_path, torchweld=None, backend="aot_eager", seconds=900)[0]
    sparse, flat, original = (outcomes[name][0] for name in names)
    if IS_OLD:
        assert "InternalTorchDynamoError" in sparse.error
        assert "RecursionError" in original.error
    else:
        assert flat.graphs_in_last_step > 4 and original.graphs_in_last_step > 4


def test_a_sparse_model_is_one_graph(welded):
    for outcome in welded["sparse"]:
        outcome.assert_equals_eager()
        assert (outcome.graphs, outcome.graphs_in_last_step) == (1, 1)


@pytest.mark.parametrize("name", SHARDED)
def test_one_graph_for_each_unit(welded, name):
    for outcome in welded[name]:
        outcome.assert_equals_eager()
        # One for each block. The root unit has one before the blocks and one after, since they communicate.
        assert (outcome.graphs, outcome.graphs_in_last_step) == (4, 4)


def test_fake_quantization_equals_eager(welded):
    for outcome in welded["quantized"]:
        outcome.assert_equals_eager()
        assert outcome.graphs_in_last_step > 0


@pytest.mark.xfail(IS_OLD, strict=True, reason="torch 2.5 cannot trace the generator that each layer enters")
def test_fake_quantization_is_one_graph(welded):
    assert [outcome.graphs_in_last_step for outcome in welded["quantized"]] == [1, 1]
