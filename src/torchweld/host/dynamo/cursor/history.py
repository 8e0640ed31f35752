"""What the trace has done so far: the numbers it has read, its writes and its draws."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from torchweld.host.dynamo.cursor.declining import Declined
from torchweld.host.dynamo.cursor.looking import Looking
from torchweld.host.dynamo.scalars import is_item
from torchweld.host.dynamo.values import Value
from torchweld.host.eager.tensors import storage_key, version


class TraceHistory(Looking):
    def real(self, value: Value) -> Any:
        """The value that a tensor or symbolic number has in this call."""
        try:
            return self.real_values.value(self._output, self.node(value))
        except Exception as error:
            raise Declined(f"the graph up to here does not run: {error}") from error

    def evaluate(self, expression: Any) -> Any:
        try:
            return self.real_values.evaluate(self._output, expression)
        except Exception as error:
            raise Declined(f"the graph up to here does not run: {error}") from error

    @property
    def shapes(self) -> Any:
        return self._output.shape_env

    def origins_of(self, expression: Any) -> dict[Any, torch.fx.Node]:
        """The node that reads each data-dependent number in an expression."""
        return {symbol: node for symbol, node in self.real_values.origins.items() if symbol in expression.free_symbols}

    def is_plain_branch(self, fact: Any) -> bool:
        """Whether a fact is about truth values alone, and Python asks for it, not an operator."""
        reads = [self.real_values.origins.get(symbol) for symbol in fact.free_symbols]
        newest = self.newest_node()
        are_truths = all(
            read is not None and is_item(read) and isinstance(read.meta["example_value"], torch.SymBool)
            for read in reads
        )
        is_outermost = not self.in_subgraph and all(read and read.graph is self._output.graph for read in reads)
        return are_truths and is_outermost and newest is not None and "example_value" in newest.meta

    def newest_node(self) -> torch.fx.Node | None:
        return next(iter(reversed(self._output.current_tracer.graph.nodes)), None)

    def nodes_since(self, marker: torch.fx.Node | None) -> list[torch.fx.Node]:
        newest_first = reversed(self._output.current_tracer.graph.nodes)
        return list(itertools.takewhile(lambda node: node is not marker, newest_first))[::-1]

    def writes_so_far(self, tensor: Value) -> int:
        return version(self.example(tensor)) or 0

    def is_input_memory(self, tensor: Value) -> bool:
        """Whether a tensor is one of the graph's inputs, or a view of one."""
        fake = self.example(tensor)
        base = fake if fake._base is None else fake._base
        return any(node.meta.get("example_value") is base for node in self._inputs())

    def shares_memory(self, first: Value, second: Value) -> bool:
        return storage_key(self.example(first)) == storage_key(self.example(second))

    def python_draws(self) -> int:
        """How many calls of ``random`` Dynamo will itself repeat before the graph."""
        return len(self._output.random_calls)

    def draws_from(self, streams: Iterable[str]) -> bool:
        """Whether the trace so far draws from any of these random streams."""
        if "random" in streams and self._output.random_calls:
            return True
        return "torch" in streams and self.real_values.has_drawn(self._output)
