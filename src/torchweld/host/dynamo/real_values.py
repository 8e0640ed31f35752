"""The real values behind a trace in progress.

Dynamo traces with fake tensors. When a repair needs a value, the graph so far is run on the call's own inputs.
That happens on a thread of its own, because the tracing thread's dispatcher is set up for fakes.
"""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

import sympy
import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from torchweld.host.dynamo.graphs import switches_state, transform_depth_change
from torchweld.host.eager.blocks import leave_inference_blocks
from torchweld.host.eager.devices import current_streams, global_generators, is_out_of_memory
from torchweld.host.eager.isolation import active_autocast
from torchweld.host.eager.tensors import UNINITIALIZED, flatten

Result = TypeVar("Result")
_MOST_NODES_REDRAWN = 64


class RealValues:
    """``shield`` gives a journal to watch the inputs, and undoes on exit what the graph wrote and drew."""

    def __init__(self, shield: Callable[[], AbstractContextManager[Any]]) -> None:
        self._shield = shield
        self.before_running: Callable[[], object] = tuple
        self._scope = ExitStack()
        self._thread: ThreadPoolExecutor | None = None
        self._values: dict[Node, Any] = {}
        self._by_fake: dict[int, tuple[Any, Any]] = {}
        self._symbols: dict[Any, Any] = {}
        self.origins: dict[Any, Node] = {}
        """For each data-dependent symbol, the node that read it."""
        self._autocast = active_autocast()
        self._inference = torch.is_inference_mode_enabled()
        self._streams = current_streams()
        self._grad_mode = torch.is_grad_enabled()
        self._keeps_history = False
        """Only a graph that takes gradients is run with autograd."""
        self.ran_out_of_memory = False

    def run(self, work: Callable[[], Result]) -> Result:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "torchweld-values")
            self._thread.submit(self._open).result()
        outcome = self._thread.submit(work)
        self.ran_out_of_memory |= is_out_of_memory(outcome.exception())
        return outcome.result()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.submit(leave_inference_blocks, self._values.values()).result()
            self._thread.submit(self._scope.close).result()
            self._thread.shutdown()
            self._thread = None
        self._values.clear()
        self._by_fake.clear()
        self._symbols.clear()
        self.origins.clear()

    def value(self, output: Any, node: Node) -> Any:
        self._advance(output)
        return self._values[node]

    def evaluate(self, output: Any, expression: Any) -> Any:
        """A symbolic expression, with this call's sizes and values put in."""
        self._advance(output)
        return expression.xreplace(self._symbols).xreplace(symbol_hints(output.shape_env))

    def redraw(self, output: Any, node: Node, times: int) -> list[Any]:
        """Other values that a node can take, where it comes from random draws and from no data. Else nothing."""
        self._advance(output)
        chain: dict[Node, None] = {}
        pending = [node]
        while pending and len(chain) < _MOST_NODES_REDRAWN:
            if (part := pending.pop()) not in chain:
                chain[part] = None
                pending += part.all_input_nodes
        inputs = [part for part in chain if not part.op.startswith("call")]
        if pending or any(getattr(part.meta.get("example_value"), "ndim", 0) for part in inputs):
            return []
        steps = [part for part in self._values if part in chain and part.op.startswith("call")]
        if not any(re.search("rand|bernoulli|uniform|normal|multinomial", str(part.target)) for part in steps):
            return []

        def draw() -> Any:
            kept = {part: self._values[part] for part in steps}
            try:
                for part in steps:
                    self._values[part] = self._compute(output, part, {})
                return self._values[node]
            finally:
                self._values.update(kept)

        def draws() -> list[Any]:
            states = [(generator, generator.get_state()) for generator in global_generators()]
            try:
                return [draw() for _ in range(times)]
            finally:
                for generator, state in states:
                    generator.set_state(state)

        return self.run(draws)

    def has_drawn(self, output: Any) -> bool:
        """Whether the graph so far uses torch's random stream."""
        self._advance(output)
        return bool(self._journal.drew_random)

    def _open(self) -> None:
        enter = self._scope.enter_context
        enter(torch.inference_mode(self._inference))
        enter(torch.set_grad_enabled(self._keeps_history and self._grad_mode))
        for device, dtype in self._autocast:
            enter(torch.autocast(device, dtype, cache_enabled=False))
        for module, stream in self._streams:
            module.set_stream(stream)
        self._journal = enter(self._shield())

    def _advance(self, output: Any) -> None:
        self.before_running()
        tracers = list(output.tracers)
        if not self._keeps_history and tracers[0].graph.find_nodes(op="call_function", target=torch.autograd.grad):
            self.close()
            self._keeps_history = True

        def run_new_nodes() -> None:
            for tracer in tracers:
                lifted = {inner.node: outer.node for outer, inner in tracer.lifted_freevars.items()}
                for node in tracer.graph.nodes:
                    # A node without an example is still being traced.
                    if node not in self._values and (node.op == "placeholder" or not _is_pending(node)):
                        self._record(node, self._compute(output, node, lifted))

        self.run(run_new_nodes)

    def _compute(self, output: Any, node: Node, lifted: dict[Node, Node]) -> Any:
        if node.op == "placeholder":
            return self._input(output, node, lifted)
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        if node.op in ("get_attr", "call_module"):
            found = output.get_submodule(node.target)
            return found(*args, **kwargs) if node.op == "call_module" else found
        target: Any = node.target
        if "checkpoint" in str(target) and args and isinstance(args[0], GraphModule):
            return args[0](*args[1:])
        value = getattr(args[0], target)(*args[1:], **kwargs) if node.op == "call_method" else target(*args, **kwargs)
        if getattr(target, "__name__", target) in UNINITIALIZED:
            # Recycled memory may already hold what a foreign call is about to write, which would hide the write.
            value.fill_(True if value.dtype is torch.bool else 0.7 if value.is_floating_point() else 1)
        return value

    def _input(self, output: Any, node: Node, lifted: dict[Node, Node]) -> Any:
        example = node.meta.get("example_value")
        if lifted.get(node) in self._values:
            return self._values[lifted[node]]
        if (argument := node.meta.get("grapharg")) is not None:
            example = argument.example
            if isinstance(example, torch.Tensor):
                self._journal.watch(example)
                # The history and the hooks of the program's own tensor must stay out of it.
                return example.detach().requires_grad_() if self._keeps_history and example.requires_grad else example
        elif id(example) in self._by_fake:
            return self._by_fake[id(example)][1]
        known = {**symbol_hints(output.shape_env), **self._symbols}
        if isinstance(example, torch.Tensor):
            # A gradient in a traced backward: any values will do.
            sizes = [int(n.node.expr.xreplace(known)) if isinstance(n, torch.SymInt) else n for n in example.shape]
            return torch.full(sizes, 0.3, device=example.device).to(example.dtype)
        if isinstance(example, (torch.SymInt, torch.SymFloat)):
            return example.node.pytype(example.node.expr.xreplace(known))
        return example

    def _record(self, node: Node, value: Any) -> None:
        self._values[node] = value
        for fake, real in zip(flatten(node.meta.get("example_value"))[0], flatten(value)[0], strict=False):
            pairs = [(fake, real)]
            if isinstance(fake, torch.Tensor) and isinstance(real, torch.Tensor):
                self._by_fake[id(fake)] = fake, real
                pairs = list(zip(fake.shape, real.shape, strict=False))
                if fake.layout is torch.strided:
                    pairs.append((fake.storage_offset(), real.storage_offset()))
            for symbolic, number in pairs:
                if isinstance(symbolic, (torch.SymInt, torch.SymFloat, torch.SymBool)):
                    self._bind(node, symbolic.node._expr, number)

    def _bind(self, node: Node, expression: Any, number: Any) -> None:
        if isinstance(expression, sympy.Eq) and expression.rhs == 1:
            expression, number = expression.lhs, int(number)
        if isinstance(expression, sympy.Symbol) and expression not in self._symbols and "u" in expression.name:
            self._symbols[expression] = sympy.sympify(number)
            self.origins[expression] = node


def _is_pending(node: Node) -> bool:
    """One that switches a mode, or ends a transform, never gets an example."""
    if switches_state(node) or transform_depth_change(node) < 0:
        return False
    return node.op == "output" or (node.next.op == "root" and "example_value" not in node.meta)


def symbol_hints(shape_env: Any) -> dict[Any, Any]:
    return shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
