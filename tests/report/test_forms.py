import io
import json
import os
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console

from torchweld.causes import Cause, Finding
from torchweld.report.document import Report
from torchweld.report.summary import ModuleSummary, RegionSummary, Summary, VariantSummary
from torchweld.report.tree import OWN_CODE, module_tree

TRICKY = "<script>x()</script> [bold]a[/bold] ![i](//x/y) ``` \x1b[2J\u202e\udc80\r\n# **b** {{ 7 * 7 }} @someone #12"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def rendered(markdown):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))


def quoting(text):
    """A report with ``text`` in every field that comes from the user's program."""
    finding = Finding(Cause.HOOK, text, 1, text, 2, text, text, text, text, (text,), (text,), advice=text)
    summary = Summary(text, text, calls=1, findings=[finding], checked=[text], unchecked=[text], notes=[text])
    summary = replace(summary, next_step=text, modules=[ModuleSummary([text + "."], 1, 1)])
    variants = [VariantSummary(text, 1, text)] * 2
    return Report(
        [replace(summary, regions=[RegionSummary("f", text, 1, "eager", 0, 0)] * 2, variant_history=variants)]
    )


@pytest.mark.parametrize(
    "read",
    [str, lambda report: rendered(report.to_markdown()).text, lambda report: Page(report.to_html()).text],
    ids=["terminal", "markdown", "html"],
)
def test_every_form_tells_all_that_is_known(summary, read):
    text = " ".join(read(Report([summary])).split())
    for fact in (
        "speech.Recognizer",
        "1.50 times as fast as eager",
        "compiled code answered 37 of 40 (92%)",
        "21.4 s compiling with inductor (7 traces), repaid after 1,200 calls",
        "cache=DIR",
        "torch.compile would meet a graph break at 1 line",
        "is 9, not 8",
        "35 calls",
        "at most 3e-07",
        "2 graphs a call",
        "94% of operators compiled",
        "3 variants",
        "1 repaired, 1 left to Python, 1 not repaired",
        "speech/model.py:212 in Recognizer.forward",
        "if labels.max() >= self.vocabulary:",
        "assume: compiled the path that was seen",
        "equal eager's on the second call",
        "the other side of the branch",
        "random draws of the fused generator",
        "one plan entry was stale",
        "torchweld doctor",
    ):
        assert fact in text
    assert "site-packages" not in text


def test_the_dictionary_is_json_with_the_worst_figures_on_top(summary):
    clean = Summary("clean", "inductor", calls=5, graphs_per_call=1, compiled_share=1.0, variants=1)
    data = Report([clean, summary, Summary("idle", "inductor")]).to_dict()
    assert json.loads(json.dumps(data)) == data
    assert (data["graphs_per_call"], data["compiled_share"], data["variants"]) == (2, 0.948, 4)
    assert (data["speedup"], data["break_even_calls"], data["programs"][0]["speedup"]) == (1.5, 1200, None)
    assert (data["checked"], data["unchecked"]) == (summary.checked, summary.unchecked)
    assert data["findings"] == [{**finding.to_dict(), "program": summary.name} for finding in summary.findings]
    assert [program["name"] for program in data["programs"]] == ["clean", summary.name, "idle"]
    assert data["programs"][1]["regions"][1]["operators"] == 180


@pytest.mark.parametrize(
    ("summaries", "told"),
    [
        ([], "nothing was compiled"),
        ([Summary("f", "b")], "not called yet"),
        ([Summary("f", "b", calls=1, eager_calls=1)], "no call has run"),
        ([Summary("f", "b", calls=3, eager_calls=2)], "speed not measured"),
    ],
)
def test_a_report_with_little_to_say_says_so(summaries, told):
    report = Report(summaries)
    assert all(told in form.lower() for form in (str(report), report.to_markdown(), report.to_html()))
    assert report.to_dict()["findings"] == [] and report.to_dict()["graphs_per_call"] is None


def test_quoted_text_cannot_drive_a_terminal():
    stream = io.StringIO()
    Console(file=stream, width=400).print(quoting(TRICKY))
    for text in (str(quoting(TRICKY)), stream.getvalue()):
        assert text.replace("\n", "").isprintable()
        assert r"\x1b[2J\u202e" in text and "[bold]a[/bold]" in text


def test_quoted_text_stays_text_in_html():
    page = Page(quoting(TRICKY).to_html())
    assert page.tags == Page(quoting("plain").to_html()).tags
    assert "<script>x()</script>" in page.text and "{{ 7 * 7 }}" in page.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_builds_the_page_that_was_written(tmp_path, summary):
    report = Report([summary, *quoting(TRICKY).summaries])
    report.write(tmp_path / "report.html")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = ["chromium", *flags, (tmp_path / "report.html").as_uri()]
    built = Page(subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout)
    assert built.tags == Page(report.to_html()).tags and built.tags.count("article") == 4
    assert "<script>x()</script>" in built.text


def test_the_page_needs_no_other_file(summary):
    html = Report([summary]).to_html()
    assert not Page(html).attributes & {"src", "href"} and "script" not in Page(html).tags
    assert "url(" not in html and "@import" not in html


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*"`\\*_ \n[]()!|~&#a", "```", "<b>", "@x", "://", TRICKY]), max_size=10).map("".join))
def test_quoted_text_stays_text_in_markdown(text):
    def structure(text):
        return [tag for tag in rendered(quoting(f"a{text}a").to_markdown()).tags if tag != "code"]

    assert structure(text) == structure("")


def test_markdown_mentions_nobody():
    assert "- **Note:** ask `@someone` about `#12`" in quoting("ask @someone about #12").to_markdown()


def test_a_notebook_gets_a_fragment_whose_styles_stay_inside(summary):
    html = Report([summary])._repr_html_()
    assert not {"html", "body", "head"} & set(Page(html).tags)
    assert all(line.startswith(".torchweld") for line in html.splitlines() if line.endswith("}"))


def test_each_branch_of_the_tree_is_the_sum_of_its_children(summary):
    root = module_tree("Recognizer", summary.modules)
    counts = {name: (branch.compiled, branch.operators) for name, branch in root.children.items()}
    assert (root.compiled, root.operators) == (200, 211)
    assert counts == {OWN_CODE: (20, 31), "Encoder": (170, 170), "Head": (10, 10)}


@pytest.mark.parametrize(("name", "start"), [("r.json", "{"), ("r.md", "# torchweld"), ("R.HTML", "<!doctype")])
def test_the_suffix_picks_the_form(tmp_path, name, start):
    quoting(TRICKY).write(tmp_path / "new" / name)
    assert (tmp_path / "new" / name).read_text("utf-8").startswith(start)
    assert os.listdir(tmp_path / "new") == [name]


def test_another_suffix_is_refused_and_its_file_kept(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("precious")
    with pytest.raises(ValueError, match=r"\.json, \.md or \.html"):
        Report([]).write(script)
    assert script.read_text() == "precious"
