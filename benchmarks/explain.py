"""Accuracy, speed and memory of ``torchweld explain``.

    python benchmarks/explain.py [MEGABYTES]

Each timed log is read by a fresh process. Needs a POSIX system.
"""

import gzip
import json
import os
import random
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from torchweld.logs import explain

TESTS = Path(__file__).parents[1] / "tests" / "logs"
DAMAGES = runpy.run_path(str(TESTS / "damage.py"))["DAMAGES"]
LOGS = {
    f"{path.name.removesuffix('.json.gz')}-{name}": log
    for path in sorted((TESTS / "corpus").glob("*.json.gz"))
    for name, log in json.loads(gzip.decompress(path.read_bytes())).items()
}
TEXTS = [log["text"] for name, log in LOGS.items() if not name.endswith("trace")]


def is_right(text: str, log: dict) -> bool:
    first = explain(text)[0]
    return first.cause == log["cause"] and first.line in (log["lines"] or [None])


def accuracy() -> None:
    print(f"clean: cause and line right on {sum(is_right(log['text'], log) for log in LOGS.values())} of {len(LOGS)}")
    verdicts = [
        is_right(damage(log["text"], random.Random(name)), log)
        for name, log in LOGS.items()
        if not name.endswith("trace")
        for damage in DAMAGES.values()
    ]
    print(f"damaged in {len(DAMAGES)} ways: {sum(verdicts)} of {len(verdicts)}")


def training(draw: random.Random) -> str:
    steps = (
        f"[rank{step % 8}]:2025-03-04 10:00:{step % 60:02},123 INFO step {step} loss {draw.random():.4f} lr 3e-4\n"
        for step in range(5000)
    )
    return "".join(steps) + draw.choice(TEXTS)


def failures(draw: random.Random) -> str:
    return DAMAGES["rank"](draw.choice(TEXTS), draw)


SHAPES: dict[str, Callable[[random.Random], str]] = {
    "training output of 8 ranks, some failures": training,
    "nothing but failures, 64 ranks": failures,
    "the same as one endless line": lambda draw: failures(draw).replace("\n", " "),
    "one endless word": lambda draw: "x" * 100_000,
    "TORCH_TRACE": lambda draw: LOGS["torch-2.13-prints-trace"]["text"],
}


def measured(path: Path) -> tuple[float, float, float]:
    """Seconds by the clock, seconds of CPU, and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "torchweld", "explain", str(path)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"explain failed on {path}")
    unit = 1e6 if sys.platform == "darwin" else 1e3
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / unit


def speed(megabytes: int, path: Path) -> None:
    path.write_text(TEXTS[0])
    runs = [measured(path) for _ in range(9)]
    clock, cpu = (statistics.median(run[column] for run in runs) for column in (0, 1))
    print(f"one small log: {clock:.2f} s ({cpu:.2f} s of CPU), median of {len(runs)}")
    for name, piece in SHAPES.items():
        for size in (megabytes // 4, megabytes):
            draw = random.Random(0)
            with path.open("wb") as file:
                while file.tell() < size * 1e6:
                    file.write(piece(draw).encode())
            print("{}, {} MB: {:.1f} s ({:.1f} s of CPU), {:.0f} MB".format(name, size, *measured(path)), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        speed(int(sys.argv[1]) if len(sys.argv) > 1 else 100, Path(folder) / "benchmark.log")
    accuracy()
