"""Contests on two gloo ranks: the test's side starts the job, and the job's side records each outcome."""

import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from systems.contest import BACKEND, Outcome, contest, in_eager

_TESTS = Path(__file__).parents[1]


def launch(script, names, folder, *, torchweld, seconds, backend=BACKEND, paths=()):
    """Run the named programs of a script. ``torchweld``: options for ``torchweld run``, or None for plain torch.

    Returns the outcome of each name on each rank, and what the job printed.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [] if torchweld is None else ["-m", "torchweld", "run", *torchweld]
    inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, [*inherited, _TESTS, *paths])),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "SYSTEMS_BACKEND": backend,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    log = folder / "output.txt"
    with log.open("w") as output:
        job = subprocess.Popen(
            [*command, str(script), *names], cwd=folder, env=os.environ | variables, stdout=output, stderr=output
        )
        try:
            job.wait(seconds)
        except subprocess.TimeoutExpired:
            print(f"stopped after {seconds} s", file=output, flush=True)
        finally:
            # torchrun passes this on to its ranks, which a kill would leave behind.
            job.terminate()
            job.wait()
    printed = log.read_text()

    def outcome(name, rank):
        path = folder / f"{name}.{rank}.outcome"
        if path.exists():
            return Outcome(**json.loads(path.read_text()))
        return Outcome(error=f"the job ended before {name} did:\n{printed[-6000:]}")

    return {name: [outcome(name, rank) for rank in range(2)] for name in names}, printed


def join():
    dist.init_process_group("gloo", timeout=timedelta(minutes=10))


def serve(programs, **options):
    """Hold each program that the command line names to eager, under whatever ``torch.compile`` now means."""
    rank = dist.get_rank()
    for name in sys.argv[1:]:
        outcome = contest(torch.compile, programs[name], in_eager(programs[name]), **options)
        Path(f"{name}.{rank}.outcome").write_text(json.dumps(asdict(outcome)))
        if outcome.error and not _appears(Path(f"{name}.{1 - rank}.outcome")):
            # The other rank is waiting for a message from this one.
            os._exit(1)
        dist.barrier()
    dist.destroy_process_group()


def _appears(path, seconds=45):
    deadline = time.monotonic() + seconds
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    return path.exists()
