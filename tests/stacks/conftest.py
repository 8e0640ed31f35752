"""Unchanged jobs on real libraries, through `torchweld run`. Each job runs itself in eager and then compiled."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from harness import assert_same

JOBS = Path(__file__).with_name("jobs")


def _on_two_ranks():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


@pytest.fixture
def job(tmp_path):
    """Runs a job, holds each rank to eager, and returns the programs in the ranks' reports."""

    def run(name, *arguments, ranks=1, compare=assert_same):
        command = [sys.executable, *(_on_two_ranks() if ranks == 2 else [])]
        command += ["-m", "torchweld", "run", "--report", "report.json", str(JOBS / f"{name}.py"), *arguments]
        inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        variables = {
            "PYTHONPATH": os.pathsep.join(inherited),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
        log = tmp_path / "output.txt"
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=tmp_path, env=os.environ | variables, stdout=output, stderr=output)
            try:
                process.wait(900)
            finally:
                # torchrun passes this on to its ranks, which a kill would leave behind.
                process.terminate()
                process.wait()
        assert process.returncode == 0, log.read_text()[-8000:]
        programs = []
        for rank in range(ranks):
            eager, compiled = torch.load(tmp_path / f"results.{rank}.pt")
            assert eager
            compare(compiled, eager)
            report = tmp_path / (f"report.rank{rank}.json" if rank else "report.json")
            programs += json.loads(report.read_text())["programs"]
        return programs

    return run
