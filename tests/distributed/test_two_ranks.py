"""One unchanged job on two gloo ranks, through `torchrun -m torchweld run`.

Each program is held to eager in its losses, its gradients and the number of collectives in each step.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomlkit
import torch.distributed as dist
from systems.contest import TORCH
from systems.ranks import launch

pytestmark = pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")

GRAPHS_A_STEP = {
    "ddp": 1,
    "ddp-outside": 1,
    "ddp-buckets": 2,
    "ddp-buckets-number-from-data": 1,
    "ddp-buckets-unwanted": 1,
    "ddp-buckets-unused-parameters": 1,
    "fsdp1": 3,
    "fsdp1-original-parameters": 3,
    "fsdp2": 3,
    "tensor-parallel": 1,
    "pipeline": 1,
    "uneven-collective": 2,
    "uneven-ddp": 1,
    "uneven-ddp-buckets": 2,
    "uneven-fsdp1": 3,
    "uneven-fsdp2": 3,
}
# torch 2.5 cannot run FSDP2 on a CPU.
NAMES = [name for name in GRAPHS_A_STEP if TORCH >= (2, 6) or "fsdp2" not in name]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    options = ["--plan", "plan.toml", "--report", "report.json"]
    outcomes, printed = launch(Path(__file__).with_name("job.py"), NAMES, folder, torchweld=options, seconds=900)
    return SimpleNamespace(folder=folder, outcomes=outcomes, printed=printed)


@pytest.mark.parametrize("name", NAMES)
def test_each_rank_equals_eager(job, name):
    for outcome in job.outcomes[name]:
        outcome.assert_equals_eager()
        assert outcome.graphs_in_last_step == GRAPHS_A_STEP[name]


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("uneven")])
def test_one_rank_misses_and_recompiles_alone(job, name):
    steady, surprised = (outcome.reports[0] for outcome in job.outcomes[name])
    assert steady["misses"] == 0 < surprised["misses"]
    assert steady["variants"] < surprised["variants"]


def test_tensor_parallelism_is_reported_as_unchecked(job):
    for outcome in job.outcomes["tensor-parallel"]:
        assert any("communicate" in text for text in outcome.reports[0]["unchecked"])


def test_each_rank_writes_its_own_report(job):
    reports = [json.loads((job.folder / name).read_text()) for name in ("report.json", "report.rank1.json")]
    assert [len(report["programs"]) for report in reports] == [len(NAMES)] * 2
    assert [any(program["misses"] for program in report["programs"]) for report in reports] == [False, True]


def test_the_terminal_shows_one_report(job):
    assert job.printed.count("torchweld report\n") == 1


def test_the_plan_keeps_what_each_rank_alone_found(job):
    lines = [
        {finding["line"] for finding in outcome.reports[0]["findings"] if finding["repair"] == "fence"}
        for outcome in job.outcomes["pipeline"]
    ]
    assert lines[0].isdisjoint(lines[1]), "one rank sends and the other receives"
    plan = tomlkit.parse((job.folder / "plan.toml").read_text()).unwrap()
    (stage,) = (program for program in plan["program"] if program["name"] == "Stage")
    assert len({entry["site"]["line"] for entry in stage["entry"] if entry["cause"] == "distributed"}) == 2
