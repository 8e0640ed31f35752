import importlib.util
import linecache
import sys

import pytest
from harness import agree, assert_one_graph, tensors

import torchweld
from torchweld.engine.api import summarize

SOURCE = """\
import scipy.special
import torch
{before}

def program(x):
    y = x.sin() * {factor}
    return torch.from_numpy(scipy.special.erfcx(y.numpy())) + y
"""
CALLS = tensors((3, 4), rounds=4)


def load(folder, before="", factor=2):
    path = folder / "planned.py"
    path.write_text(SOURCE.format(before=before, factor=factor))
    linecache.checkcache(str(path))
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("planned", path))
    exec(compile(path.read_text(), path, "exec"), vars(module))
    return module


@pytest.fixture
def plan(tmp_path, monkeypatch):
    def run(**edits):
        monkeypatch.setitem(sys.modules, "planned", module := load(tmp_path, **edits))
        compiled = agree(lambda: module.program, CALLS, plan=tmp_path / "plan.toml")
        assert_one_graph(compiled)
        return summarize(compiled)

    return run


def test_replays_without_a_search_after_the_function_has_moved(plan):
    assert plan().traces > 1
    assert plan(before="\n\nUNRELATED = 1\n").traces == 1


def test_edited_function_is_named_and_searched_anew(plan, capsys):
    plan()
    summary = plan(factor=3)
    assert summary.traces > 1 and "planned:program is stale" in summary.notes[0] + capsys.readouterr().err
    assert plan(factor=3).traces == 1


def test_corrupt_plan_is_refused_and_kept(tmp_path):
    path = tmp_path / "plan.toml"
    path.write_text("not = [toml")
    with pytest.raises(torchweld.PlanError, match=r"plan\.toml"):
        torchweld.compile(abs, plan=path)
    assert path.read_text() == "not = [toml"
