import pytest


@pytest.mark.stacks
def test_optimizer_steps_and_a_gradient_penalty(job):
    programs = job("optimizers")
    assert len(programs) == 6
    assert all(program["graphs_per_call"] and program["eager_calls"] <= 6 for program in programs), programs


def test_threaded_server(job):
    (program,) = job("server")
    assert program["frozen"] and program["calls"] - program["eager_calls"] > 250, program


def test_notebook(job):
    programs = job("notebook")
    assert len(programs) == 2 and all(program["graphs_per_call"] for program in programs), programs


@pytest.mark.parametrize("method", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.stacks)])
def test_workers(job, method):
    (program,) = job("workers", method)
    assert program["graphs_per_call"] == 1
