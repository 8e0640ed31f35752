"""Deferred output shows what eager shows, and the rest of the call goes as in eager."""

import collections
import contextlib
import dataclasses
import functools
import io
import logging
import logging.handlers
import sys
import types
import warnings

import pytest
import torch
from harness import agree_over_time, assert_one_graph, assert_same, compiled_answers, repairs_of

import torchweld

CALLS, LATE = 9, 6
STEP, NAMES = 0, []


def body(x):
    return (x.sin() * 2 + 1).cos()


class Records(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append((self.format(record).splitlines()[-1], getattr(record, "extra", None).__repr__()))


def world():
    logger = logging.Logger("defer", logging.INFO)
    logger.addHandler(Records())
    return types.SimpleNamespace(log=logger, file=io.StringIO(), count=torch.zeros(()), seen=[], late=lambda: None)


def run(make, wrap, nan):
    global STEP
    STEP, NAMES[:], w, results = 0, [], world(), []
    torch.manual_seed(0)
    program = wrap(make(w))
    with contextlib.redirect_stdout(io.StringIO()) as out, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in range(CALLS):
            if call == LATE:
                w.late()
            try:
                results.append(program(torch.full((2,), float("nan") if nan and call >= LATE else call + 0.5)))
            except (ValueError, OSError, Warning) as error:
                results.append(repr(error))
    said = [str(warning.message) for warning in caught if str(warning.message).startswith("old")]
    written = w.file.closed or w.file.getvalue()
    return program, [results, out.getvalue(), said, w.log.handlers[0].lines, written, w.count, w.seen, torch.rand(1)]


def agree(make, nan=False):
    compiled, got = run(make, lambda program: torchweld.compile(program, backend="aot_eager"), nan)
    assert_same(got, run(make, lambda program: program, nan)[1])
    assert compiled_answers(compiled), str(torchweld.report(compiled))
    return compiled


WHOLE, OTHERS = [], []


def whole(make):
    WHOLE.append(make)
    return make


def right(make):
    OTHERS.append(make)
    return make


@whole
def plain_values(w):
    point = collections.namedtuple("Point", "a b")

    def program(x):
        y, parts = body(x), [1]
        print(y, x.shape, x.dtype, x.device, parts, {"y": y}, point(y, 2), y.max(0), None, float, sep=" | ")
        print(f"{y.sum():.3f} {y.sum().item():8.2f} {len(x):3d} {y}", file=w.file)
        w.log.info("%s %d", y, len(x), extra={"extra": parts})
        warnings.warn(f"old {x.shape}", FutureWarning, stacklevel=2)
        parts.append(2)
        w.count.add_(1)
        return y.add_(1)

    return program


@whole
def text_made_before_a_write(w):
    def program(x):
        y, parts = body(x), [x]
        text, other = f"{y} {parts}", "{} {k}".format(y, k=y)  # noqa: UP032
        y.add_(1)
        parts.append(y)
        print(text, other)
        w.seen.append(text)
        return y

    return program


@whole
def tensors_with_gradients(w):
    layer = torch.nn.Linear(2, 2)

    def program(x):
        y = layer(x).tanh()
        print(y, layer.bias, f"{y * 2}", [y.sum()])
        return body(y).detach()

    return program


@whole
def untraceable_message_ahead_of_writes(w):
    def program(x):
        y = body(x)
        print("step %d of %d: %.3f" % (STEP, x.shape[0], y.mean()), "max " + str(y.max().item()))  # noqa: UP031
        w.log.info("%.2f" % y.sum())  # noqa: UP031
        w.count.add_(1)
        return torch.dropout(y, 0.5, True)

    return program


@contextlib.contextmanager
def section():
    try:
        yield
    finally:
        pass


@whole
def handlers_that_let_the_error_through(w):
    def program(x):
        try:
            with torch.no_grad():
                print(x)
        except KeyError:
            x = x + 1
        finally:
            x = x * 2
        try:
            w.log.info("%s", x)
            warnings.warn("old", stacklevel=1)
        except Exception:
            x = x + 1
        return body(x)

    return program


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this release does not trace generators")
def test_manager_that_only_cleans_up():
    def program(x):
        with section():
            print(x)
        return body(x)

    assert_one_graph(agree(lambda w: program))


@functools.cache
def warn_once(text):
    warnings.warn(f"old {text}", stacklevel=2)


@functools.cache
def log_once(logger, text):
    """As in transformers."""
    logger.warning(text)


@whole
def said_once(w):
    warn_once.cache_clear()

    def program(x):
        warn_once("way")
        log_once(w.log, "once")
        return body(x)

    return program


@right
def said_once_among_other_work(w):
    @functools.cache
    def scale(n):
        print("computing", n)
        return n * 2

    return lambda x: body(body(x) * scale(2))


@whole
def appends(w):
    def program(x):
        y = body(x)
        w.seen.append(y)
        w.seen.append([len(x)])
        return y.mul_(2)

    return program


@whole
def list_emptied_late(w):
    w.late = w.seen.clear
    return lambda x: w.seen.append(body(x)) or body(x)


@right
def append_among_other_writes(w):
    def program(x):
        w.seen.clear()
        w.seen.append(1)
        w.seen.insert(0, 2)
        w.seen.append(3)
        return body(x), list(w.seen)

    return program


@right
def list_that_becomes_an_alias(w):
    w.seen, w.other = [1.0], [1.0] * (LATE + 1)
    w.late = lambda: setattr(w, "other", w.seen)

    def program(x):
        w.seen.append(1.0)
        return body(x) * len(w.other)

    return program


@right
def mutable_values(w):
    stats = dataclasses.make_dataclass("Stats", ["total"])(w.count)

    def program(x):
        x, seen = body(x), {1}
        print(stats, seen)
        w.count.add_(1)
        seen.add(2)
        return body(x)

    return program


@right
def globals_changed_later(w):
    def program(x):
        global STEP
        y = body(x)
        print("%d %.2f" % (STEP, y.sum()))  # noqa: UP031
        print("%s %.2f" % (NAMES, y.sum()))  # noqa: UP031
        STEP += 1
        NAMES[:] = [STEP]
        return body(y)

    return program


@right
def exception_of_the_moment(w):
    def program(x):
        x = body(x)
        try:
            raise KeyError("missing")
        except KeyError:
            w.log.error("failed", exc_info=True)
            w.log.exception("again")
        return body(x)

    return program


@right
def file_closed_late(w):
    w.late = w.file.close

    def program(x):
        y = body(x)
        w.file.write("line")
        w.count += 1
        return y

    return program


@right
def stream_that_fails_late(w):
    class Full(io.StringIO):
        is_full = False

        def write(self, text):
            if self.is_full:
                raise OSError("full")

    stream = Full()
    w.late = lambda: setattr(stream, "is_full", True)

    def say():
        print("line", file=stream)

    def program(x):
        y = body(x)
        with contextlib.suppress(OSError):
            say()
            y = y + 1
        return body(y)

    return program


@right
def warning_becomes_an_error(w):
    w.late = lambda: warnings.filterwarnings("error", "old")

    def program(x):
        y = body(x)
        try:
            warnings.warn("old", stacklevel=1)
        except UserWarning:
            y = y + 1
        warnings.warn("older", stacklevel=1)
        w.count += 1
        return y

    return program


@right
def warnings_caught_in_the_call(w):
    def program(x):
        y = body(x)
        with warnings.catch_warnings(record=True):
            warnings.warn("old", stacklevel=1)
        return body(y)

    return program


@right
def redirected(w):
    def program(x):
        y = body(x)
        with contextlib.redirect_stdout(w.file):
            print("inside")
        return body(y)

    return program


@right
def swapped(w):
    def program(x):
        y = body(x)
        before, sys.stdout = sys.stdout, w.file
        print("inside")
        sys.stdout = before
        return body(y)

    return program


@right
def level_set_in_the_call(w):
    def program(x):
        y = body(x)
        w.log.setLevel(logging.DEBUG)
        w.log.debug("shown")
        w.log.setLevel(logging.INFO)
        w.log.handlers[0].level = logging.ERROR
        w.log.info("hidden")
        w.log.handlers[0].level = logging.NOTSET
        return body(y)

    return program


@right
def print_options(w):
    def program(x):
        y = body(x)
        torch.set_printoptions(precision=1)
        print(y)
        torch.set_printoptions(precision=4)
        return body(y)

    return program


@right
def stream_read_again(w):
    def program(x):
        y = body(x)
        print("line", file=w.file)
        return body(y) * w.file.tell()

    return program


@right
def records_read_again(w):
    lines = w.log.handlers[0].lines

    def program(x):
        y = body(x)
        w.log.info("line")
        return body(y) * len(lines)

    return program


@pytest.mark.parametrize("make", WHOLE)
def test_stays_in_one_graph(make):
    compiled = agree(make)
    assert_one_graph(compiled)
    assert "defer" in repairs_of(compiled)


@pytest.mark.parametrize("make", OTHERS)
def test_equals_eager(make):
    agree(make)


@pytest.mark.parametrize("after", ["nothing", "write", "draw", "state", "finally"])
def test_message_that_raises_on_nan(after):
    def make(w):
        def program(x):
            y = body(x)
            if after == "finally":
                try:
                    print("%d" % y.sum())  # noqa: UP031
                finally:
                    print("done")
            else:
                print("%d" % y.sum())  # noqa: UP031
            if after == "write":
                w.count.add_(1)
            if after == "state":
                w.seen = [y]
            return body(y + torch.rand(2) if after == "draw" else y)

        return program

    assert ("fence" in repairs_of(agree(make, nan=True))) == (after != "nothing")


@pytest.mark.parametrize(
    "read", [None, lambda bar: bar.n, lambda bar: getattr(bar, "n", 0), lambda bar: vars(bar)["n"]]
)
def test_progress_bar(read):
    tqdm = pytest.importorskip("tqdm")

    def make(w):
        bar = other_name = tqdm.tqdm(total=100, file=io.StringIO())

        def program(x):
            y = body(x)
            if bar is not None:
                bar.update(1)
            return body(y), read and read(other_name)

        return program

    is_fenced = "fence" in repairs_of(agree(make))
    assert is_fenced if read else not is_fenced or torch.__version__ < "2.13"


class SetsAFlag(logging.Handler):
    def __init__(self, w):
        super().__init__()
        self.w = w

    def emit(self, record):
        self.w.scale = 3.0


class ReadsATensor(SetsAFlag):
    def emit(self, record):
        self.w.seen.append(self.w.count.item())


@pytest.mark.parametrize("way", ["adapter", "extra", "record factory", "target", "emit", "logger"])
def test_later_logging_code_that_reads_what_the_call_writes(way, request):
    factory = logging.getLogRecordFactory()
    request.addfinalizer(lambda: logging.setLogRecordFactory(factory))

    def make(wrap):
        logging.setLogRecordFactory(factory)
        state, lines, logger = types.SimpleNamespace(phase=""), io.StringIO(), logging.Logger("layer")
        logger.addHandler(stream := logging.StreamHandler(lines))
        logger.addHandler(buffer := logging.handlers.MemoryHandler(1, target=logging.NullHandler()))
        holder = types.SimpleNamespace(log=logger)

        class Adapter(logging.LoggerAdapter):
            def process(self, message, keywords):
                return f"{state.phase} {message}", keywords

        class Handler(logging.Handler):
            def emit(self, record):
                lines.write(state.phase)

        class Logger(logging.Logger):
            def callHandlers(self, record):
                lines.write(state.phase)

        def stamped(name, *rest):
            lines.write(state.phase if name == "layer" else "")
            return factory(name, *rest)

        def with_extra():
            holder.log = logging.LoggerAdapter(logger, {"state": state})
            stream.setFormatter(logging.Formatter("%(state)s"))

        changes = {
            "adapter": lambda: setattr(holder, "log", Adapter(logger)),
            "extra": with_extra,
            "record factory": lambda: logging.setLogRecordFactory(stamped),
            "target": lambda: buffer.setTarget(Handler()),
            "emit": lambda: setattr(stream, "emit", Handler().emit),
            "logger": lambda: setattr(holder, "log", Logger("other")),
        }

        def program(x):
            state.phase = "running"
            y = body(x)
            holder.log.warning("half way")
            state.phase = "done"
            return body(y)

        compiled = wrap(program)

        def step(number, is_late):
            if number == 6:
                changes[way]()
            return compiled(torch.ones(2)), lines.getvalue()

        return step

    agree_over_time(make, calls=12, late=6)


def test_a_handler_that_is_given_its_streams_flush_still_waits():
    logger, lines = logging.Logger("layer"), io.StringIO()
    logger.addHandler(handler := logging.StreamHandler(lines))
    handler.flush = lines.flush

    def program(x):
        y = body(x)
        logger.warning("half way")
        return body(y)

    compiled = torchweld.compile(program, backend="aot_eager")
    for _ in range(5):
        compiled(torch.ones(2))
    assert lines.getvalue() == "half way\n" * 5
    assert_one_graph(compiled)


@pytest.mark.parametrize(
    ("patched", "called", "waits"),
    [("success", "warning", True), ("warning_advice", "warning_advice", False), ("callHandlers", "warning", False)],
)
def test_a_method_that_the_program_sets_on_all_loggers(monkeypatch, patched, called, waits):
    state, seen = types.SimpleNamespace(phase=""), []
    logger = type("Fresh", (logging.Logger,), {})("layer")
    monkeypatch.setattr(logging.Logger, patched, lambda own, _: own is logger and seen.append(state.phase), False)
    logger.addHandler(logging.StreamHandler(lines := io.StringIO()))

    def program(x):
        state.phase = "running"
        y = body(body(x))
        logger.warning("half way") if called == "warning" else logger.warning_advice("half way")
        state.phase = "done"
        return body(body(y))

    compiled = torchweld.compile(program, backend="aot_eager")
    for _ in range(8):
        compiled(torch.ones(2))
    assert (seen, lines.getvalue()) == (([], "half way\n" * 8) if waits else (["running"] * 8, ""))
    assert compiled_answers(compiled)
    assert ("defer" in repairs_of(compiled)) is waits


@pytest.mark.parametrize("handler", [SetsAFlag, ReadsATensor])
def test_a_later_handler_that_shares_state_with_the_call(handler):
    def make(w):
        w.log.handlers[:] = [logging.NullHandler()]
        w.log.handlers[0].lines, w.scale = [], 1.0
        w.late = lambda: w.log.addHandler(handler(w))

        def program(x):
            y = body(x)
            w.log.info("half way")
            if handler is ReadsATensor:
                w.count.add_(1)
            return body(y) * w.scale

        return program

    agree(make)
