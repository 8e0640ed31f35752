"""Run ``programs.py`` under the installed torch and store the output in ``corpus/``.

    python tests/logs/record.py [PROGRAM ...]

Needs ``fork`` and SciPy. A program that this release compiles without complaint leaves no log.
"""

import functools
import gzip
import inspect
import json
import logging
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path

import programs
import torch
import torch._dynamo
import torch._inductor.compile_fx

HERE = Path(__file__).resolve().parent
TRACED_TROUBLE = r'graph_break_reason|recompile_reasons|"fail_reason": "|"restart_reasons": \["'


def run(function, mode, folder):
    if mode in ("breaks", "recompiles"):
        torch._logging.set_logs(graph_breaks=mode == "breaks", recompiles=mode == "recompiles")
    if mode == "trace":
        os.environ["TORCH_TRACE"] = folder
        torch._logging._internal.LOG_TRACE_HANDLER = None
        torch._logging._init_logs()
    torch._dynamo.config.suppress_errors = mode == "suppressed"
    try:
        function(functools.partial(torch.compile, backend="eager", fullgraph=mode == "fullgraph"))
    except Exception:
        traceback.print_exc()
    logging.shutdown()


def without_bulk(trace):
    """Timings, guards and settings are most of a trace, and they describe the machine that made it."""
    records = re.split(r"\n(?!\t)", trace)
    kept = r'\{"(?:str|dynamo_start|compilation_metrics|dynamo_output_graph)"|"name": "(?:dynamo_[ge]|recompile_r)'
    return "".join(record + "\n" for record in records if re.search(kept, record.partition("\n")[0]))


def output_of(function, mode):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as stderr:
        if os.fork() == 0:
            os.dup2(stderr.fileno(), 2)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            run(function, mode, folder)
            sys.stderr.flush()
            os._exit(0)
        os.wait()
        stderr.seek(0)
        text = "".join(path.read_text() for path in Path(folder).glob("*.log")) if mode == "trace" else stderr.read()
    if mode == "trace":
        text = without_bulk(text)
    text = text.replace(str(HERE), "/home/user/project").replace(str(HERE.parent), "/home/user")
    text = text.replace(sys.prefix, "/opt/venv").replace(sys.base_prefix, "/usr")
    text = text.replace(str(HERE.parents[1]), "/home/user")
    text = re.sub(r"[\w/]*tests/logs/", "project/", text)
    text = re.sub(r"(?:\.\./)+[\w./-]*?(?=/lib/python3)", "/opt/venv", text)
    return re.sub(r"torchinductor_\w+", "torchinductor_user", text)


def marked_lines(function):
    lines, first = inspect.getsourcelines(function)
    return [first + offset for offset, line in enumerate(lines) if line.endswith("# here\n")]


def main(names):
    release = ".".join(torch.__version__.split(".")[:2])
    path = HERE / "corpus" / f"torch-{release}.json.gz"
    logs = json.loads(gzip.decompress(path.read_bytes())) if names else {}
    torch.compile(lambda x: x + 1, backend="eager")(programs.X)  # Each child then starts with its imports done.
    torch._dynamo.reset()
    for name in names or programs.PROGRAMS:
        function, cause, modes = programs.PROGRAMS[name]
        for mode in modes:
            text = output_of(function, mode)
            logs.pop(f"{name}-{mode}", None)
            if re.search(TRACED_TROUBLE if mode == "trace" else r"\S", text):
                logs[f"{name}-{mode}"] = {"cause": cause, "lines": marked_lines(function), "text": text}
    path.write_bytes(gzip.compress(json.dumps(logs, indent=1, sort_keys=True).encode(), mtime=0))
    print(f"{len(logs)} logs in {path.name}")


if __name__ == "__main__":
    main(sys.argv[1:])
