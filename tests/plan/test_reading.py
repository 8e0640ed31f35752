import codecs
import os
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchweld.errors import PlanError
from torchweld.plan import Entry, Site
from torchweld.plan.file import SIZE_LIMIT, PlanFile
from torchweld.plan.reader import read_programs

FIXTURE = Path(__file__).with_name("format1.toml")
TEXT = FIXTURE.read_text()
SITE = Site("models.kernels", "Cap.forward", "3f9a1c07", 4)
ENTRIES = [
    Entry.of("configure", "scalar-extraction", flag="capture_scalar_outputs"),
    Entry.of("seal", "foreign-function", SITE, backward=True, mutates=(1, "out"), outputs=2),
]


def plan_of(folder, content):
    path = folder / "plan.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return PlanFile(path)


def test_format_1_loads():
    assert PlanFile(FIXTURE).entries("models.Decoder") == ENTRIES


def test_a_program_without_repairs_differs_from_an_absent_one(tmp_path):
    assert PlanFile(FIXTURE).entries("models.clean") == []
    assert PlanFile(FIXTURE).entries("models.Other") is None
    assert PlanFile(tmp_path / "missing" / "plan.toml").entries("models.clean") is None
    assert plan_of(tmp_path, "# nothing yet\n").entries("models.clean") is None


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(TEXT.replace("\n", "\r\n"), id="CRLF"),
        pytest.param(TEXT.replace("\n", "\r"), id="CR"),
        pytest.param(codecs.BOM_UTF8 + TEXT.encode(), id="BOM"),
        pytest.param(TEXT.encode("utf-16"), id="UTF-16"),
        pytest.param(codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"), id="UTF-16 big-endian"),
        pytest.param(TEXT.replace("\n", "  # é\n").replace('"', "'").rstrip(), id="comments and other quotes"),
    ],
)
def test_files_as_editors_save_them_load_the_same(tmp_path, content):
    assert plan_of(tmp_path, content).entries("models.Decoder") == ENTRIES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.replace("format = 1", "format = 2\nnovelty = 1"), "format 2 .* upgrade torchweld"),
        (TEXT.replace("format = 1", "format = 0"), "no format 0"),
        (TEXT.replace("format = 1", "format = true"), "'format' .* whole number"),
        ('[project]\nname = "x"\n', "has no 'format'"),
        (TEXT[: TEXT.index("3f9a")], "not valid TOML"),
        (TEXT + "<<<<<<< HEAD\n", "line 21 .* merge conflict"),
        (TEXT.replace("parameters = {f", "paramters = {f"), "entry 1 of program 'models.Decoder' .* 'paramters'"),
        (TEXT.replace('repair = "seal"\n', ""), "entry 2 .* has no 'repair'"),
        (TEXT.replace('"seal"', '"Seal."'), "'repair' in entry 2 .* lower-case"),
        (TEXT.replace("line = 4", 'line = "4"'), "'line' in the site of entry 2"),
        (TEXT.replace("outputs = 2", "outputs = 2.5"), "parameter 'outputs'"),
        (TEXT.replace("models.clean", "models.Decoder"), "appears twice"),
        ("format = 1\nprogram = [1]", "list of tables"),
        ("format = " + "[" * 5000, "nested|not valid TOML"),
        (b"format = 1\n# caf\xe9\n", "line 2 is not UTF-8"),
        (TEXT + "#" * SIZE_LIMIT, "limit of 1 MiB"),
    ],
    ids=lambda value: value if len(value) < 70 and isinstance(value, str) else "",
)
def test_a_bad_plan_names_its_file_and_cause_and_is_never_overwritten(tmp_path, content, cause):
    plan = plan_of(tmp_path, content)
    before = plan.path.read_bytes()
    with pytest.raises(PlanError, match=f"plan.toml: .*({cause})"):
        plan.entries("models.Decoder")
    with pytest.warns(RuntimeWarning, match=cause):
        plan.save("models.Decoder", ENTRIES[:1])
    assert plan.path.read_bytes() == before
    assert os.listdir(tmp_path) == ["plan.toml"]


def test_a_folder_is_not_a_plan(tmp_path):
    with pytest.raises(PlanError, match="not a regular file"):
        PlanFile(tmp_path).entries("any")


def test_loading_imports_nothing_that_the_plan_names(tmp_path, monkeypatch):
    (tmp_path / "named_by_plan.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    entries = plan_of(tmp_path, TEXT.replace("models.kernels", "named_by_plan")).entries("models.Decoder")
    assert entries[1].site.module == "named_by_plan"
    assert "named_by_plan" not in sys.modules


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, len(TEXT)), st.integers(0, 30), st.text("[]{}=.,'\"\\#\n\x00 1aeprogm", max_size=8))
def test_damage_gives_entries_or_a_plan_error(start, length, insertion):
    try:
        programs = read_programs(TEXT[:start] + insertion + TEXT[start + length :])
    except PlanError as error:
        assert str(error).isprintable()
    else:
        assert all(isinstance(entry, Entry) for entries in programs.values() for entry in entries)


@pytest.mark.parametrize("part", ["a.k{} = 1\n", "[a.k{}]\n", "k{}.", "k{} = [\n"])
def test_a_large_bad_plan_is_refused(part):
    with pytest.raises(PlanError):
        read_programs("format = 1\n" + "".join(map(part.format, range(50_000))))


def test_an_inline_table_may_span_lines():
    entry = '[[program.entry]]\nrepair = "seal"\ncause = "unknown"\nparameters = {\n  form = "call", # why\n}\n'
    assert read_programs(f'format = 1\n[[program]]\nname = "f"\n{entry}')["f"][0].get("form") == "call"
