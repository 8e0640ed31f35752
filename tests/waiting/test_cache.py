"""cache=DIR: a restart needs no trace, and never runs code that was made for something else."""

import gc
import json
import os
import shutil
import sys
import types

import pytest
import torch
from harness import agree, assert_same, compiled_answers, needs_saved_code, notes_of, repairs_of, tensors
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchweld
from torchweld.api import summarize
from torchweld.cache import folder, origin

pytestmark = needs_saved_code
CALLS = tensors((3, 4), rounds=5)
MODEL = """
import job
GAIN = 2
Pair = collections.namedtuple("Pair", "first second")

class Kind(enum.Enum):
    WIDE = 3

def helper(x, shift=1):
    return x.sin() * GAIN + shift + getattr(job, "BONUS", 0)

def wrapped(function):
    return lambda self, x: function(self, x) * 1.5

class Net(nn.Module):
    floor = 0.5

    def __init__(self):
        super().__init__()
        self.layer, self.act, self.kind, self.name = nn.Linear(4, 4), torch.tanh, Kind.WIDE, "a # b"

    @property
    def scale(self):
        return 5

    @wrapped
    def inner(self, x):
        return x.cos() + self.floor

    def forward(self, x):
        pair = Pair(helper(x), self.inner(x))
        return self.act(self.layer(pair.first - 2 * pair.second)) * self.scale + self.kind.value + len(self.name)
"""
REPAIRED = {
    "assume": "y = y * 2 if y.abs().sum() > 0 else y",
    "hoist": "y = y * random.gauss(1, 0.1) + len(inspect.getdoc(inspect.signature))",
    "defer": "log.info('sum %s', y.sum()); print(y.shape)",
    "seal": "y = y + native_copy(x)",
    "reseed": "torch.manual_seed(3); y = y + torch.rand(4)",
    "generalize": "self.calls += 1; y = y * self.calls",
    "restructure": "while y.abs().max() > 0.1:\n            y = y / 2",
    "fence": "y = untraced(y)\n        y = (y.sin() * 2).cos()\n        y = untraced(y + 1)",
}
WITH_A_LINE = """
from harness import native_copy
untraced, log = torch.compiler.disable(lambda x: x), logging.getLogger("job")

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), 2

    def forward(self, x):
        y = self.layer(x).tanh() * 3
        {}
        return (y.sin() + 1).exp()
"""


@pytest.fixture
def run(start, tmp_path):
    def once(source=MODEL, calls=CALLS, cache=tmp_path / "cache", **options):
        torch.compiler.reset()
        gc.collect()
        compiled = agree(start(source).Net, calls, **{"backend": "aot_eager", "cache": cache, **options})
        return summarize(compiled)

    return once


def entries(tmp_path):
    return sorted((tmp_path / "cache").glob("*-*-*.torchweld"))


@pytest.mark.parametrize("train", [False, True])
def test_a_restart_needs_no_trace(run, train):
    assert run(train=train).traces == 1
    again = run(train=train)
    assert again.traces == 0 and again.checked and again.notes == ["variants loaded from the cache: 1"]


def test_a_loaded_variant_keeps_its_guard_on_attention_kernels(start, tmp_path):
    source = "def attend(x):\n    return nn.functional.scaled_dot_product_attention(x, x.sin(), x) * 2"
    for traces in (1, 0):
        torch.compiler.reset()
        compiled = torchweld.compile(start(source).attend, backend="aot_eager", cache=tmp_path / "cache")
        for call in CALLS:
            compiled(*call)
        assert summarize(compiled).traces == traces and compiled_answers(compiled)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
        compiled(*CALLS[0])


@pytest.mark.parametrize("repair", REPAIRED)
def test_repairs_are_loaded_too(run, repair):
    options = {"source": WITH_A_LINE.format(REPAIRED[repair]), "calls": CALLS * 4, "train": repair != "restructure"}
    first, again = run(**options), run(**options)
    assert repair in {finding.repair for finding in first.findings}
    assert again.traces == 0, (first.notes, again.notes)
    assert again.graphs_per_call == first.graphs_per_call
    assert repair == "fence" or repair in {finding.repair for finding in again.findings}


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("x.sin() * GAIN", "x.sin() / GAIN", "the source of helper"),
        ("x.cos() + self", "x.cos() - self", "the source of inner"),
        ("* 1.5", "* 2.5", "the source of <lambda>"),
        ("return 5", "return 6", "the source of scale"),
        ("shift=1", "shift=4", "helper"),
        ("GAIN = 2\n", "GAIN = 2; BONUS = 1\n", "job"),
        ("GAIN = 2", "GAIN = 3", "job.GAIN"),
        ("floor = 0.5", "floor = 0.7", "floor"),
        ("WIDE = 3", "WIDE = 4", "kind"),
        ("torch.tanh", "torch.relu", "act"),
        ("a # b", "a # bc", "name"),
        ('"first second"', '"second first"', ""),
        ("nn.Linear(4, 4)", "nn.Linear(4, 6)", "layer"),
        ("nn.Linear(4, 4)", "nn.Linear(4, 4, bias=False)", ""),
    ],
)
def test_an_edit_between_two_starts_is_named_and_compiled_anew(run, old, new, named):
    """Without checks, so that only the guards stand between the edit and a wrong result."""
    run(verify=False)
    again = run(MODEL.replace(old, new), verify=False)
    (note,) = again.notes
    assert again.traces == 1 and "is stale" in note and named in note


def test_loaded_guards_go_on_guarding(run, start, tmp_path):
    run(verify=False)
    job = start(MODEL)
    model = job.Net()
    compiled = torchweld.compile(model, backend="aot_eager", cache=tmp_path / "cache", verify=False)
    changes = [
        lambda: None,
        lambda: setattr(job, "helper", lambda x: x),
        lambda: setattr(job.Net, "inner", lambda self, x: x),
        lambda: setattr(model, "act", torch.sigmoid),
        lambda: model.layer.register_forward_hook(lambda module, given, result: -result),
    ]
    with torch.no_grad():
        for traces, change in enumerate(changes):
            change()
            for (x,) in CALLS:
                assert_same(compiled(x), model(x))
            assert summarize(compiled).traces == traces


def test_a_loaded_variant_is_checked_and_a_wrong_one_is_removed(start, tmp_path, monkeypatch):
    backend = """
import os
def backend(graph, examples):
    forward = graph.forward
    was_set = "SKEW" in os.environ
    return lambda *given: [result + (("SKEW" in os.environ) != was_set) for result in forward(*given)]
"""
    job = start(MODEL + backend)
    agree(job.Net, CALLS, backend=job.backend, cache=tmp_path / "cache")
    (before,) = entries(tmp_path)
    content = before.read_bytes()
    monkeypatch.setenv("SKEW", "1")
    again = agree(job.Net, CALLS, backend=job.backend, cache=tmp_path / "cache")
    assert summarize(again).traces == 1 and "loaded from the cache" in notes_of(again)
    assert content not in [entry.read_bytes() for entry in entries(tmp_path)]


OPERATOR = """
@torch.library.custom_op("job::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2
twice.register_fake(lambda x: torch.empty_like(x))
def backward(ctx, gradient):
    return gradient * FACTOR
twice.register_autograd(backward)

class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
    def forward(self, x):
        return torch.ops.job.twice(super().forward(x))
"""


def test_a_custom_operators_backward_is_part_of_the_key(run):
    traces = [run(OPERATOR.replace("FACTOR", factor), train=True, verify=False).traces for factor in "223"]
    assert traces == [1, 0, 1]


@pytest.mark.parametrize(
    "read", ["return gradient * float(os.getenv('GAIN'))", "from options import GAIN; return gradient * GAIN"]
)
def test_an_operator_whose_backward_reads_out_of_sight_is_not_kept(run, monkeypatch, read):
    for gain in (2, 3):
        monkeypatch.setenv("GAIN", str(gain))
        monkeypatch.setitem(sys.modules, "options", types.SimpleNamespace(GAIN=gain))
        summary = run("import os" + OPERATOR.replace("return gradient * FACTOR", read), train=True)
        assert summary.traces == 1 and "the Python behind job::twice uses" in summary.notes[0]


@pytest.mark.parametrize("value", ["hash('abc') % 7", "id(Kind) % 7"])
def test_a_value_of_this_process_is_not_kept(run, value):
    assert "which may differ in another process" in run(MODEL.replace("* GAIN", f"* ({value})")).notes[0]


def test_an_entry_that_fails_its_check_is_stale_and_nothing_is_fenced(run):
    """No guard holds what an abstract class has registered."""
    source = (
        MODEL.replace("* GAIN", "* (3 if isinstance(shift, Marked) else 2)")
        + "import abc\nclass Marked(abc.ABC): pass\n"
    )
    run(source)
    again = run(source + "Marked.register(int)\n")
    assert again.traces == 1 and not again.findings and "is stale, as it fails its check" in again.notes[-1]


def test_what_no_other_process_could_know_is_not_kept(run):
    source = MODEL.replace(
        "def helper(", "@torch.compiler.assume_constant_result\ndef gain():\n    return GAIN\n\ndef helper("
    )
    summary = run(source.replace("* GAIN", "* gain()"))
    assert "is not kept in the cache, as the result of gain is built into it" in summary.notes[0]


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-9] + b"x" * 9]
)
def test_a_damaged_entry_is_named_and_replaced(run, tmp_path, damage):
    run()
    (entry,) = entries(tmp_path)
    entry.write_bytes(damage(entry.read_bytes()))
    again = run()
    assert again.traces == 1 and again.notes == [
        f"the cache's entry {entry.stem} is cut short or damaged; compiled anew"
    ]
    assert run().traces == 0


@pytest.mark.parametrize("other", ["backend", "kind of hardware", "release of torchweld", "choice of settings"])
def test_a_foreign_entry_is_named(run, monkeypatch, other):
    run()
    if other == "kind of hardware":
        monkeypatch.setattr(origin, "_processor", lambda: ("another",))
    if other == "release of torchweld":
        monkeypatch.setattr(origin, "_own_source", lambda: "another")
    with torch._functorch.config.patch(cse=other != "choice of settings"):
        again = run(backend="eager" if other == "backend" else "aot_eager")
    assert again.traces == 1 and f"was made with another {other}" in again.notes[0]


@pytest.mark.parametrize("mode", [0o777, 0o770, 0o1777])
def test_a_folder_that_others_can_write_to_is_refused(tmp_path, mode):
    tmp_path.chmod(mode)
    with pytest.raises(ValueError, match="others can write to it"):
        torchweld.compile(torch.sin, cache=tmp_path)


def test_an_entry_that_others_can_write_to_is_not_read(run, tmp_path):
    run()
    entries(tmp_path)[0].chmod(0o666)
    assert "is not trusted" in run().notes[0]


def test_a_file_is_no_cache(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="is no folder"):
        torchweld.compile(torch.sin, cache=tmp_path / "file")


def test_the_least_recently_used_entries_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv(folder.LIMIT, "1")
    (tmp_path / "notes.txt").write_bytes(bytes(2 << 20))
    files = folder.Folder(str(tmp_path))
    for age, name in enumerate("abc"):
        files.write(name, folder.Stored({}, bytes(300_000)))
        os.utime(tmp_path / f"{name}{folder.SUFFIX}", (age, age))
    files.note_use("a")
    files.write("d", folder.Stored({}, bytes(300_000)))
    assert sorted(files.names("")) == ["a", "c", "d"] and (tmp_path / "notes.txt").exists()


def test_a_cache_that_cannot_be_written_costs_nothing(run, monkeypatch):
    monkeypatch.setenv(folder.LIMIT, "0")
    assert "the cache could not be written" in run().notes[0]


def test_code_is_loaded_before_the_first_call(run, start, tmp_path, monkeypatch):
    run()
    compiled = torchweld.compile(start(MODEL).Net(), backend="aot_eager", cache=tmp_path / "cache")
    assert torchweld.wait(compiled)
    monkeypatch.setattr("torchweld.cache.program_cache.loaded", None)
    with torch.no_grad():
        for (x,) in CALLS:
            compiled(x)
    assert compiled_answers(compiled) and summarize(compiled).traces == 0 and not repairs_of(compiled)


SCRIPT = """
import torch, torchweld
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
compiled = torch.compile(model)
for rows in (3, 5, 6, 7, 1, 4, 2, 9):
    x = torch.randn(rows, 4)
    got, want = compiled(x), model(x)
    torch.testing.assert_close(got, want)
    gradients = [torch.autograd.grad(y.sin().sum(), model[0].weight) for y in (got, want)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    if rows == 6:
        torchweld.wait(compiled)
"""


def test_inductors_code_runs_from_a_copy_on_a_machine_with_no_compiler(python, tmp_path):
    """Two processes fill the folder at once."""

    def command(cache, report, machine, **environment):
        options = "--background", "--cache", cache, "--report", report
        environment["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / machine)
        return python("-m", "torchweld", "run", *options, "script.py", **environment)

    def outcome(process, report):
        assert (process.communicate(timeout=600), process.returncode)[1] == 0, process.stderr
        (program,) = json.loads((tmp_path / report).read_text())["programs"]
        assert program["eager_calls"] < program["calls"] and not program["findings"]
        return program

    (tmp_path / "script.py").write_text(SCRIPT)
    ranks = {report: command("cache", report, "first") for report in ("a.json", "b.json")}
    assert [outcome(process, report)["variants"] for report, process in ranks.items()] == [1, 1]
    assert len(entries(tmp_path)) == 1
    # One worker has waited for the other, and has found the graph compiled.
    assert len(list((tmp_path / "first" / "aotautograd").glob("*/*"))) == 1
    shutil.move(tmp_path / "cache", tmp_path / "copy")
    assert outcome(command("copy", "c.json", "second", CXX="/nonexistent"), "c.json")["traces"] == 0
