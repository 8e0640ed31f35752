"""xDiT: Flux under PipeFusion on two ranks, with flash-attn's own Python layer over a stand-in extension."""

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from systems.ranks import launch

pytestmark = pytest.mark.skipif(
    not (find_spec("xfuser") and find_spec("flash_attn")),
    reason="needs xfuser and flash-attn; `make systems` installs them",
)
HERE = Path(__file__).parent
CALLS_AN_IMAGE = 1 + 2 * 8
"""One step on the whole image, then two on each of eight patches."""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    built = tmp_path_factory.mktemp("extension")
    includes = subprocess.check_output([sys.executable, "-m", "pybind11", "--includes"], text=True).split()
    flags = ["-std=c++17", "-shared", "-fPIC", f"-DRETURNS_INPUTS={int(version('flash-attn').startswith('2.6'))}"]
    files = [HERE / "flash_attn_cpu.cpp", "-o", built / "flash_attn_2_cuda.so"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *includes, *files], check=True, timeout=300)

    def run(torchweld, **options):
        folder = tmp_path_factory.mktemp("job")
        job = HERE / "xdit_job.py"
        return launch(job, ["pipefusion"], folder, torchweld=torchweld, seconds=1200, paths=[built], **options)[0][
            "pipefusion"
        ]

    return run


def test_torch_compile_fails_or_recompiles_for_each_patch(run):
    # A crash on one rank leaves the other without an outcome.
    finished = [outcome for outcome in run(None, backend="aot_eager") if "the job ended" not in (outcome.error or "")]
    assert finished and all(outcome.error or outcome.difference or outcome.graphs >= 8 for outcome in finished)


def test_few_variants_of_one_graph_equal_eager(run):
    for outcome in run([]):
        outcome.assert_equals_eager()
        assert outcome.graphs_in_last_step == CALLS_AN_IMAGE
        assert "fence" not in outcome.repairs
        assert outcome.reports[0]["variants"] <= 4
