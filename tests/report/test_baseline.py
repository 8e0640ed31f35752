from dataclasses import replace

import pytest

from torchweld.causes import Cause, Finding
from torchweld.report.annotations import github_annotation
from torchweld.report.baseline import (
    BaselineError,
    Limits,
    Regression,
    limits_of,
    read_baseline,
    regressions,
    write_baseline,
)

NEW = Finding(Cause.SIDE_EFFECT, "model.py", 7, "Prints.", source="print(x)", repair="defer")


@pytest.fixture
def worse(summary, tmp_path):
    """What is wrong with ``summary`` after some changes, against a baseline that has been through a file."""
    write_baseline(tmp_path / "baseline.json", limits_of([summary]))
    limits = read_baseline(tmp_path / "baseline.json")[summary.name]

    def messages(allow_repaired=False, **changes):
        return [one.message for one in regressions(replace(summary, **changes), limits, allow_repaired=allow_repaired)]

    return messages


def test_moved_code_and_improvements_pass(summary, worse):
    moved = [replace(finding, file="/elsewhere.py", line=1, repair="seal") for finding in summary.findings]
    assert worse() == worse(findings=moved) == worse(findings=[], graphs_per_call=1, variants=1) == []
    assert worse(compiled_share=0.94) == []


def test_each_figure_that_gets_worse_is_named(worse):
    assert worse(graphs_per_call=3, compiled_share=0.5, variants=4) == [
        "3 graphs a call, above 2",
        "50% of operators compiled, below 93%",
        "4 variants, above 3",
    ]
    assert "no call ran compiled" in worse(graphs_per_call=None)[0]


def test_a_new_finding_fails_unless_repaired_ones_are_allowed(summary, worse):
    assert worse(findings=[*summary.findings, NEW]) == ["side-effect, repaired: Prints."]
    assert worse(findings=[*summary.findings, NEW], allow_repaired=True) == []
    assert len(worse(findings=[replace(NEW, repair="fence")], allow_repaired=True)) == 1


def test_a_second_copy_and_a_lost_repair_are_new(summary, worse):
    assert len(worse(findings=[summary.findings[0]] * 2)) == 1
    assert "left to Python" in worse(findings=[replace(summary.findings[0], repair="fence")])[0]


def test_any_run_passes_its_own_baseline(summary):
    alike = [summary, replace(summary, findings=[NEW], variants=9), replace(summary, graphs_per_call=None)]
    for run in (alike, alike[2:], [replace(summary, graphs_per_call=0, compiled_share=0.0)]):
        limits = limits_of(run)[summary.name]
        assert not [found for one in run for found in regressions(one, limits, allow_repaired=False)]


def test_the_default_limits_describe_a_whole_program(summary):
    whole = replace(summary, graphs_per_call=1, findings=[])
    assert not list(regressions(whole, Limits(), allow_repaired=False))
    assert len(list(regressions(summary, Limits(), allow_repaired=False))) == 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "Expecting value"),
        ("[]", "'format' is missing"),
        ('{"format": 2}', "format 2"),
        ('{"format": 1, "programs": {"f": {"graphs_per_call": "1"}}}', "'graphs_per_call' must be"),
        *[
            (f'{{"format": 1, "programs": {{"f": {{"graphs_per_call": 1, "compiled_share": {share}}}}}}}', "finite")
            for share in ("NaN", "Infinity", "-Infinity", "1e999")
        ],
    ],
)
def test_a_bad_baseline_names_its_file_and_cause(tmp_path, content, cause):
    (tmp_path / "baseline.json").write_text(content)
    with pytest.raises(BaselineError, match=f"baseline.json: .*{cause}"):
        read_baseline(tmp_path / "baseline.json")


def test_annotations_point_into_the_repository_and_stay_on_one_line(tmp_path):
    inside = Regression("f", "100%\n::stop", replace(NEW, file=str(tmp_path / "a,b.py")))
    annotation = github_annotation(inside, tmp_path)
    assert annotation.startswith("::error title=torchweld%3A side-effect,file=a%2Cb.py,line=7::f: ")
    assert annotation.endswith("100%25 ::stop")
    assert "file=" not in github_annotation(inside, tmp_path / "other")
