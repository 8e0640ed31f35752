import copy
import gc
import importlib.util
import random
import weakref

import pytest
import torch
from contain.planted import Contained, aot_eager, as_it_is, calls, nodes_of, planted
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from torchweld.contain.bisection import fewest_failing
from torchweld.contain.search import compile_budget
from torchweld.host.backends import Backend

EXPRESSIONS = ("{}.sin()", "{} + {}", "{} * {}.cos()", "torch.tanh({} @ {})", "{}.t() - {}", "{}.softmax(0) + {}")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_program(seed, folder, length):
    """Line n + 2 of the file computes v<n>, and every value reaches the result."""
    chance = random.Random(seed)
    lines = ["import torch", "def program(v0):"]
    for number in range(1, length + 1):
        operands = (f"v{number - 1}", f"v{chance.randrange(number)}")
        lines.append(f"    v{number} = {chance.choice(EXPRESSIONS).format(*operands)}")
    lines.append(f"    return torch.stack([{', '.join(f'v{number}' for number in range(1, length + 1))}])")
    path = folder / f"program_{seed}.py"
    path.write_text("\n".join(lines) + "\n")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.program, str(path)


def agrees(compiled, function, *args):
    """Compare outputs, arguments and gradients, and return what compile_graph made."""
    seen = []
    for run in (compiled, function):
        given = copy.deepcopy(args)
        torch.manual_seed(1)
        output = run(*given)
        leaves = [value for value in given if getattr(value, "requires_grad", False)]
        leaves += list(function.parameters()) if isinstance(function, nn.Module) else []
        gradients = torch.autograd.grad(output.square().sum(), leaves) if output.requires_grad else ()
        seen.append((output, given, gradients))
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    return compiled.last


@pytest.mark.parametrize("seed", range(9))
def test_a_fault_at_a_random_node_of_a_random_graph_is_found(seed, tmp_path):
    chance = random.Random(seed)
    length, kind = chance.randrange(5, 60), ("value", "gradient", "crash")[seed % 3]
    program, file = random_program(seed, tmp_path, length)
    guilty = chance.randrange(1, length + 1)
    backend = planted(lambda node: node.name == f"v{guilty}", kind, then=as_it_is)

    result = agrees(Contained(program, backend), program, torch.randn(4, 4, requires_grad=kind == "gradient"))

    (finding,) = result.findings
    assert (finding.file, finding.line) == (file, guilty + 2)
    assert finding.cause == ("backend-crash" if kind == "crash" else "wrong-result")
    assert (result.plain_nodes, result.graphs, result.verdict.failure) == (1, 1, None)
    assert backend.compiles <= compile_budget(3 * length)


@pytest.mark.parametrize("guilty", [{0}, {4095}, {2047, 2048}, {700, 703, 709}, {5, 3000}])
def test_bisection_is_exact_and_logarithmic(guilty):
    tried = []

    def fails(items):
        tried.append(len(items))
        return guilty <= set(items)

    assert fewest_failing(range(4096), fails) == sorted(guilty)
    if max(guilty) - min(guilty) < 12:
        assert len(tried) <= 30
        assert sum(tried) <= 1.1 * 4096
    assert len(tried) <= 70


def test_bisection_that_runs_out_of_tries_keeps_a_larger_failing_region():
    answers = iter(range(4))
    found = fewest_failing(range(1000), lambda items: next(answers, None) is not None and 100 in items)
    assert 100 in found
    assert 1 < len(found) < 1000


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        hidden = self.linear(x).erf()
        return x + hidden.sigmoid()


def stack(layers=6):
    return nn.Sequential(*(Layer() for _ in range(layers)))


def test_a_healthy_graph_is_compiled_once():
    model, backend = stack(2), planted(lambda node: False)
    result = agrees(Contained(model, backend), model, torch.randn(3, 4))
    assert (backend.compiles, result.findings, result.entries, result.plain_nodes) == (1, [], [], 0)
    assert "gradients" in result.verdict.checked


def test_a_line_that_fails_in_every_layer_takes_one_search():
    model = stack()
    result = agrees(Contained(model, planted(calls("erf"))), model, torch.randn(3, 4))
    assert [finding.source for finding in result.findings] == ["hidden = self.linear(x).erf()"]
    assert (result.plain_nodes, result.graphs) == (6, 1)


def test_a_fault_in_one_layer_leaves_the_others_compiled():
    model, backend = stack(), planted(lambda node: node.name == "hidden_3", then=as_it_is)
    result = agrees(Contained(model, backend), model, torch.randn(3, 4))
    assert result.plain_nodes == 1
    assert agrees(Contained(model, backend, known=result.entries), model, torch.randn(3, 4)).plain_nodes == 1


def test_entries_replay_without_a_search_at_any_shape():
    model, backend = stack(2), planted(calls("erf"))
    entries = agrees(Contained(model, backend), model, torch.randn(3, 4)).entries
    backend.compiles = 0
    replay = Contained(model, backend, known=entries, dynamic=True)
    for rows in (5, 7):
        result = agrees(replay, model, torch.randn(rows, 4))
    assert (backend.compiles, result.entries, result.plain_nodes) == (1, entries, 2)
    assert result.findings[0].source == "hidden = self.linear(x).erf()"

    other_graph = Contained(lambda x: x.erf(), planted(lambda node: False), known=entries)
    other_backend = Contained(model, "aot_eager", known=entries)
    assert agrees(other_graph, torch.erf, torch.randn(3)).entries == []
    assert agrees(other_backend, model, torch.randn(3, 4)).entries == []


def test_two_faults_are_both_contained():
    def function(x):
        y = x.cos().erf() + 1
        return (y * 2).atan().sin()

    backend = planted(calls("erf"), then=planted(calls("atan"), "crash"))
    result = agrees(Contained(function, backend), function, torch.randn(5))
    assert [finding.cause for finding in result.findings] == ["backend-crash", "wrong-result"]
    assert (result.plain_nodes, result.graphs) == (2, 1)


def test_a_fault_of_two_nodes_together_costs_one():
    def function(x):
        y = x.sin().erf()
        z = x.cos() * 3
        return y.atan() + z

    backend = planted(lambda node: calls("atan")(node) and calls("erf")(node.args[0]))
    result = agrees(Contained(function, backend), function, torch.randn(5))
    assert (result.plain_nodes, result.faults[0].operators) == (1, 2)
    assert any("y = x.sin().erf()" in line for line in result.findings[0].evidence)


def writes(x, total):
    total.mul_(x.sin())
    return total.cos()


def views(x, total):
    head = total.narrow(0, 0, 2)
    head += x.sin()[:2]
    return total * x


def draws(x, total):
    return (torch.rand_like(x) * x.sin() + torch.randn_like(x)).cos()


def unpacks(x, total):
    values, order = x.sin().sort()
    return values * order


def switches_modes(x, total):
    with torch.no_grad():
        scale = x.cos().erf() * 2
    with torch.autocast("cpu"):
        product = (x[:, None] @ x[None]).erf() @ x[:, None]
    return product.float() * scale


def sized_by_data(x, total):
    return (x[x > -9].sin().erf() * 2).sum()


def transformed(x, total):
    return torch.vmap(torch.func.grad(lambda value: value.erf() * value))(x.sin()).cos()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("function", "guilty", "graphs"),
    [
        (writes, "mul_", 1),
        (views, "narrow", 1),
        (draws, "randn_like", 2),
        (unpacks, "sort", 1),
        (switches_modes, "erf", 1),
        (switches_modes, "matmul", 1),
        (sized_by_data, "erf", 1),
        (transformed, "erf", 1),
    ],
)
def test_plain_nodes_keep_eagers_meaning(function, guilty, graphs, dynamic):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = Contained(function, planted(calls(guilty), "crash"), dynamic=dynamic)
        for size in (5, 7) if dynamic else (5,):
            x = torch.randn(size, requires_grad=function not in (writes, views))
            result = agrees(compiled, function, x, torch.randn(size))
    assert result.graphs == graphs
    # Older releases of Dynamo fix the size that vmap maps over.
    assert len(compiled.results) == 1 or function is transformed
    assert all(finding.line for finding in result.findings)


def test_a_fault_inside_a_checkpoint_costs_a_node_and_the_checkpoint_stays():
    layer, last_compiled = Layer(), []

    def function(x):
        for _ in range(2):
            x = checkpoint(layer, x.cos(), use_reentrant=False)
        return x

    def note(graph, inputs):
        last_compiled[:] = nodes_of(graph)
        return aot_eager(graph, inputs)

    result = agrees(Contained(function, planted(calls("erf"), then=note)), function, torch.randn(3, 4).requires_grad_())
    assert (result.plain_nodes, result.graphs) == (2, 1)
    assert result.findings[0].source == "hidden = self.linear(x).erf()"
    assert sum(map(calls("tag_activation_checkpoint"), last_compiled)) == 2


def test_a_backward_that_cannot_be_compiled_never_reaches_the_user():
    def backward_compiler(graph, inputs):
        if any("tanh_backward" in str(node.target) for node in graph.graph.nodes):
            raise NotImplementedError("planted")
        return aot_eager_function(graph, inputs)

    def aot_eager_function(graph, inputs):
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    def function(x):
        return x.sin().tanh().cos()

    backend = aot_autograd(fw_compiler=aot_eager_function, bw_compiler=backward_compiler)
    result = agrees(Contained(function, backend), function, torch.randn(4, requires_grad=True))
    assert (result.findings[0].cause, result.plain_nodes) == ("backend-crash", 1)


def test_a_fault_of_symbolic_sizes_is_named_so_and_leaves_no_guard():
    def needs_fixed_sizes(graph, inputs):
        sizes = [value for value in inputs if isinstance(value, torch.SymInt)]
        if sizes and any(map(calls("erf"), nodes_of(graph))):
            raise TypeError(f"cannot handle {int(sizes[0])}")
        return aot_eager(graph, inputs)

    def function(x):
        return x.sin().erf().cos() * x.shape[0]

    compiled = Contained(function, needs_fixed_sizes)
    for size in (3, 5, 7, 9):
        agrees(compiled, function, torch.randn(size))
    assert [[finding.cause for finding in result.findings] for result in compiled.results] == [
        [],
        ["dynamic-shape-failure"],
    ]
    fixed = Contained(function, needs_fixed_sizes, known=compiled.last.entries)
    assert agrees(fixed, function, torch.randn(3)).plain_nodes == 0


def test_without_real_inputs_crashes_are_contained_and_nothing_runs():
    ran = []

    def watched(graph, inputs):
        compiled = aot_eager(graph, inputs)
        return lambda *args: ran.append(None) or compiled(*args)

    model = stack(1)
    result = agrees(Contained(model, planted(calls("erf"), "crash", watched), execute=False), model, torch.randn(3, 4))
    assert (result.verdict, result.plain_nodes, result.graphs, len(ran)) == (None, 1, 2, 2)


def test_a_fault_of_the_whole_graph_is_answered_by_the_one_switch():
    from torch._inductor import config

    def faulty(node):
        return config.pattern_matcher and calls("erf")(node) and hasattr(next(iter(node.graph.nodes)), "_dynamo_source")

    model, backend = stack(1), planted(faulty, then=as_it_is)
    result = agrees(Contained(model, backend), model, torch.randn(3, 4))
    assert (result.findings[0].action, result.plain_nodes) == ("compiles the graph with pattern_matcher=False", 0)
    assert config.pattern_matcher
    backend.compiles = 0
    agrees(Contained(model, backend, known=result.entries), model, torch.randn(3, 4))
    assert backend.compiles == 1


def test_a_backend_that_compiles_nothing_gives_the_plain_graph():
    model, backend = stack(), planted(lambda node: True, "crash")
    result = agrees(Contained(model, backend), model, torch.randn(3, 4))
    assert (result.graphs, result.plain_nodes) == (0, 24)
    assert {finding.action for finding in result.findings} == {"runs the whole graph plainly"}
    assert backend.compiles <= compile_budget(24)


def test_settings_that_a_check_cannot_vouch_for_are_chosen_beforehand():
    from torch._inductor import config

    def settings(function, *args, **options):
        seen = []

        def note(graph, inputs):
            seen.append((config.fx_graph_cache, config.emulate_precision_casts))
            return graph.forward

        Contained(function, note, **options)(*args)
        return seen[-1]

    x, y = torch.randn(6), torch.randn(6)
    with config.patch(fx_graph_cache=True):
        assert settings(lambda a, b: a.add_(1) * b, x, y) == (True, False)
        assert settings(lambda a, b: a.add_(1) * b, x[:4], x[2:]) == (False, False)
        assert settings(lambda a: a.sin(), x, distrust=True) == (False, False)
        assert settings(lambda a: a.sin().half().float().cos(), x) == (True, True)
        assert settings(lambda a: a.sin().cos().float(), x.half()) == (True, False)


def test_dynamos_restart_passes_through():
    def restarts_once(graph, inputs):
        if not hasattr(restarts_once, "did"):
            restarts_once.did = True
            raise torch._dynamo.exc.TensorifyScalarRestartAnalysis
        return graph.forward

    if not hasattr(torch._dynamo.exc, "TensorifyScalarRestartAnalysis"):
        pytest.skip("backends cannot restart this release of Dynamo")
    assert agrees(Contained(lambda x: x.sin(), restarts_once), torch.sin, torch.randn(3)).findings == []


def test_progress_is_shown_and_no_input_is_kept_alive():
    lines, model, x = [], stack(1), torch.randn(3, 4)
    compiled = Contained(model, planted(calls("erf")), progress=lines.append)
    with torch.no_grad():
        compiled(x)
    alive = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert alive() is None
    assert any("narrowing down" in line for line in lines)


def test_inductor_runs_a_contained_training_step_and_keeps_retain_graph():
    def function(x, w):
        return nn.functional.layer_norm((x @ w).erf(), (4,))

    backend = Backend(planted(calls("erf"), "crash", torch._dynamo.lookup_backend("inductor")))
    first = Contained(function, planted(calls("erf"), "crash"))
    x, w = torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)
    compiled = Contained(function, backend, known=agrees(first, function, x, w).entries)
    assert agrees(compiled, function, x, w).graphs == 1
    loss = compiled(x, w).sum()
    loss.backward(retain_graph=True)
    loss.backward()
