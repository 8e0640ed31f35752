import random
import re

import pytest
from logs.damage import DAMAGES, interleaved

from torchweld.logs import explain

# These logs do not hold the answer. A 2.5 trace gives no line for a break, and
# before 2.13 nothing says that the object whose method failed is a tensor.
UNANSWERABLE = {
    "2.5-item-trace",
    "2.5-prints-trace",
    "2.5-pybind_call-trace",
    "2.5-subclass_with_hidden_work-fullgraph",
    "2.7-subclass_with_hidden_work-fullgraph",
}
STACKED = [
    "rank+newlines_lost",
    "glog+timestamps+newlines_lost",
    "ray+newlines_spelt_out",
    "vllm+compose",
    "rank+docker_json",
    "rank+wrapped",
    "windows_paths+newlines_spelt_out",
    "windows_paths+inside_json",
    "windows_paths+markdown+crlf",
    "markdown+indentation_lost+quoted+prose",
    "notebook+colours",
    "pytest_margin+timestamps",
]


def essence(text):
    return [(f.cause, f.file and re.split(r"[/\\]", f.file)[-1], f.line, f.count) for f in explain(text)]


@pytest.fixture(scope="module")
def pasted(corpus):
    return {name: (log.text, essence(log.text)) for name, log in corpus.items() if not name.endswith("trace")}


def test_cause_and_line_are_right(corpus):
    firsts = {name: explain(log.text)[0] for name, log in corpus.items()}
    wrong = {
        name
        for name, log in corpus.items()
        if firsts[name].cause != log.cause or firsts[name].line not in (log.lines or [None])
    }
    assert len(corpus) > 300
    assert wrong == UNANSWERABLE


@pytest.mark.parametrize("damages", [*DAMAGES, *STACKED])
def test_damage_changes_no_finding(damages, pasted):
    for name, (text, clean) in pasted.items():
        draw = random.Random(name)
        for damage in damages.split("+"):
            text = DAMAGES[damage](text, draw)
        assert essence(text) == clean, name


@pytest.mark.parametrize("seed", range(20))
def test_interleaved_ranks_keep_their_own_findings(seed, pasted):
    draw = random.Random(seed)
    first, second = (
        pasted[f"{draw.choice(['2.5', '2.7', '2.13'])}-{name}"] for name in ("lstm-fullgraph", "prints-breaks")
    )
    findings = explain(interleaved([first[0], second[0], first[0]], draw))
    assert [(finding.cause, finding.line, finding.ranks) for finding in findings] == [
        (first[1][0][0], first[1][0][2], (0, 2)),
        (second[1][0][0], second[1][0][2], (1,)),
    ]


@pytest.mark.parametrize("separator", ["\n", " "])
def test_no_report_is_lost_between_blocks(separator, pasted):
    text, [(cause, file, line, _)] = pasted["2.7-lstm-fullgraph"]
    text = DAMAGES["rank"](text, random.Random(0)).replace("\n", separator)
    copies = 4_000_000 // len(text)
    assert essence(text * copies) == [(cause, file, line, copies)]
