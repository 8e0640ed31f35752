"""Each form: plain torch fails before it, eager is unchanged by it, and what differs under compile is loud or said."""

import ast
from dataclasses import dataclass

import pytest

ASSUMING = ["validates", "assumes", "reads_a_truth", "compares_a_number", "loops_over_a_count", "compares"]
WHOLE = [
    *("talks", "locks", "probes", "Recurrent", "selects", "lists", "looks_up"),
    *("flips", "dampens", "chooses", "halves"),
    *("calls_scipy", "matches", "enlarges", "calls_c", "calls_c_in_steps"),
]
WITHOUT_A_FORM = {
    "writes": "would lose data",
    "draws": "other random numbers",
    "goes_both_ways": "went both ways",
    "flips_in_place": "went both ways",
}
PATCHED = ASSUMING + WHOLE


@dataclass
class Run:
    before: dict
    after: dict
    exit_code: int
    said: str
    original: str
    patched: str

    def remarks_on(self, name, section):
        """What a section of the command's listing says of the lines of one program."""
        node = next(node for node in ast.parse(self.original).body if getattr(node, "name", "") == name)
        places = tuple(f"  small_programs.py:{line}:" for line in range(node.lineno, node.end_lineno + 1))
        listing = self.said.partition("In the patch")[2].split("Not in the patch:")[section]
        return [line for line in listing.splitlines() if line.startswith(places)]


@pytest.fixture(scope="module")
def run(shared_checkout):
    pytest.importorskip("scipy")
    checkout, file = shared_checkout, shared_checkout.folder / "small_programs.py"
    checkout.copy("small_programs.py", "small_driver.py")
    original = file.read_text(encoding="utf-8")
    before = checkout.outcomes("small_driver.py", "before", *PATCHED)
    result = checkout.patch("small_driver.py", "weld", *PATCHED, *WITHOUT_A_FORM)
    assert file.read_text(encoding="utf-8") == original
    checkout.apply(result.stdout)
    after = checkout.outcomes("small_driver.py", "after", *PATCHED)
    return Run(before, after, result.returncode, result.stderr.decode(), original, file.read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", PATCHED)
def test_plain_torch_needs_the_patch_and_then_equals_eager(run, name):
    assert "error" in run.before[name]["compiled"]
    calls = list(zip(run.before[name]["eager"], run.after[name]["compiled"], strict=True))
    for eager, compiled in calls[:-1] if name in ASSUMING else calls:
        assert compiled.get("values", compiled) == pytest.approx(eager["values"], abs=1e-4)


@pytest.mark.parametrize("name", PATCHED)
def test_eager_gives_says_and_raises_what_it_did(run, name):
    assert run.after[name]["eager"] == run.before[name]["eager"]


@pytest.mark.parametrize("name", ASSUMING)
def test_a_broken_assumption_raises_and_the_command_says_so(run, name):
    assert run.after[name]["compiled"][-1].get("error") == "RuntimeError"
    assert any("raises RuntimeError" in remark for remark in run.remarks_on(name, 0))


def test_validation_keeps_its_exception_in_eager_and_its_words_in_the_graph(run):
    assert run.after["validates"]["eager"][-1]["error"] == "ValueError"
    assert "are too large" in run.after["validates"]["compiled"][-1]["message"]
    assert run.remarks_on("validates", 0)[0].endswith("not ValueError")


def test_output_that_a_graph_drops_is_listed(run):
    assert run.after["talks"]["eager"][0]["said"] == "half way torch.Size([3, 4])\nrows: 3\nold"
    assert run.after["talks"]["compiled"][1]["said"] == ""
    dropped = [remark.split(": ")[-1] for remark in run.remarks_on("talks", 0)]
    assert dropped == [f"{call} is not called" for call in ("print", "log.warning", "warnings.warn")]


@pytest.mark.parametrize("name", WITHOUT_A_FORM)
def test_a_repair_without_a_form_is_listed_with_its_line(run, name):
    assert run.exit_code == 1
    assert [WITHOUT_A_FORM[name] in remark for remark in run.remarks_on(name, 1)] == [True]
    assert not run.remarks_on(name, 0)


def test_the_patched_code_needs_no_torchweld_and_keeps_every_comment(run):
    comments = [line[line.index("# ") :] for line in run.original.splitlines() if "# " in line]
    assert len(comments) > 4 and all(run.patched.count(comment) >= comments.count(comment) for comment in comments)
    assert not run.after["imports torchweld"] and "torchweld" not in run.patched
