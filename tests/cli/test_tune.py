import json

import pytest
import torch
from torch import nn

import torchweld
from torchweld.api import summarize
from torchweld.lifecycle.choices import entry_for
from torchweld.plan.file import PlanFile
from torchweld.tune.tuner import Tuner
from torchweld.wrappers import program_of

SERVING = """
    import torch

    def block():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Sigmoid())

    torch.manual_seed(0)
    model = torch.compile(torch.nn.Sequential(block(), block()), backend=BACKEND)
    with torch.no_grad():
        for rows in (2, 3, 2, 3):
            print(f"{model(torch.ones(rows, 4)).sum():.4f}")
"""


def test_tune_shows_its_table_and_writes_a_plan_that_replays(shell):
    shell.write("main.py", SERVING.replace("BACKEND", "'aot_eager'"))
    tuned = shell.torchweld("tune", "--rounds", "3", "main.py")
    assert tuned.returncode == 0, tuned.stderr
    rows = [line.split() for line in tuned.stdout.splitlines() if line.startswith("  ")]
    assert [row[row.index("ms") - 2] for row in rows] == ["eager", "untuned", "static-sizes", "regional"]
    in_use = float(rows[1][1])
    for row in rows[2:]:
        time, speed = float(row[row.index("ms") - 1]), float(row[row.index("ms") + 1].removesuffix("x"))
        low, high = map(float, row[row.index("ms") + 2].strip("()").split("-"))
        assert low <= speed <= high and time == pytest.approx(in_use / speed, rel=0.05, abs=0.002)
        in_use = time if row[-1] == "kept" else in_use
    kept = [row[row.index("ms") - 2] for row in rows[2:] if row[-1] == "kept"]
    entries = PlanFile(shell.folder / "torchweld.toml").entries("Sequential")
    assert [entry.get("choice") for entry in entries if entry.repair == "tune"] == kept
    replayed = shell.torchweld("run", "--plan", "torchweld.toml", "--report", "r.json", "main.py")
    assert tuned.stdout.startswith(replayed.stdout) and len(replayed.stdout.split()) == 4
    assert ("tuned:" in json.dumps(json.loads((shell.folder / "r.json").read_text()))) == bool(kept)


def test_bad_input_is_refused_before_anything_runs(shell):
    shell.write("main.py", "print('ran')")
    for arguments, words in [
        (("tune", "--skip", "luck"), "no choice named"),
        (("run", "--load-artifacts", "x"), "no file"),
    ]:
        result = shell.torchweld(*arguments, "main.py")
        assert (result.returncode, result.stdout) == (2, "") and words in result.stderr
    assert shell.torchweld("tune", "main.py").returncode == 4


def test_frozen_weights_that_change_are_noticed(tmp_path):
    PlanFile(tmp_path / "plan.toml").save("Linear", [entry_for("freezing"), entry_for("no such choice")])
    model, x = nn.Linear(4, 4).eval(), torch.randn(2, 4)
    compiled = torchweld.compile(model, plan=tmp_path / "plan.toml")
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(compiled(x), model(x))
        assert "tuned: freezing" in summarize(compiled).notes
        model.weight.mul_(2)
        for _ in range(3):
            torch.testing.assert_close(compiled(x), model(x))
    assert "tuned: freezing" not in summarize(compiled).notes and summarize(compiled).graphs_per_call == 1


def test_artifacts_fill_the_caches_of_a_fresh_machine(shell):
    shell.write(
        "main.py",
        """
        import torch
        multiply = torch.compile(lambda x: x @ x)
        print([multiply(torch.eye(2)).sum().item() for _ in range(3)])
        print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
        """,
    )

    def run(cache, *options):
        return shell.torchweld("run", "-q", *options, "main.py", TORCHINDUCTOR_CACHE_DIR=str(shell.folder / cache))

    assert run("one", "--save-artifacts", "code.bin").stdout == "[2.0, 2.0, 2.0]\n0\n"
    assert run("two", "--load-artifacts", "code.bin").stdout == "[2.0, 2.0, 2.0]\n1\n"


@pytest.mark.parametrize("gains_alone", [True, False])
def test_freezing_and_autotuning_are_tried_together_unless_freezing_is_kept(gains_alone, monkeypatch):
    """The programs are real, and their times are made up."""
    tried = []

    def warmed_up(tuner, choices, real=Tuner._warmed_up):
        tried.append(choices)
        return real(tuner, ())

    def side_by_side(tuner, one, other, rounds):
        gains = {"freezing", "autotuning"} <= set(tried[-1]) or (gains_alone and tried[-1] == ("freezing",))
        return [[1.0] * rounds, [0.5 if gains else 1.0] * rounds]

    monkeypatch.setattr(Tuner, "_warmed_up", warmed_up)
    monkeypatch.setattr(Tuner, "_side_by_side", side_by_side)
    compiled = torchweld.compile(nn.Linear(4, 4), backend="eager")
    tuner = Tuner(program_of(compiled))
    with torch.no_grad():
        compiled(torch.ones(2, 4))
    rows = list(tuner.tune(["freezing", "autotuning"], rounds=3))
    assert (rows[-1].choices, rows[-1].verdict) == (("freezing", "autotuning"), "kept")
    assert len(rows) == (4 if gains_alone else 5)
