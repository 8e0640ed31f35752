"""How to get a traced value again, before the graph runs."""

from types import CellType, FunctionType
from typing import Any

import sympy
from torch._dynamo import source, variables
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torchweld.host.dynamo.cursor.declining import Declined
from torchweld.host.dynamo.cursor.making import Making
from torchweld.host.dynamo.values import Recipe, Scope, Value, is_tensor, is_written, reader, unwrapped


class Recipes(Making):
    def recipe(self, value: Value) -> Recipe:
        """How to get a value before the graph runs. Declines for what the graph computes."""
        value = unwrapped(value)
        if not self._is_untouched(value) and isinstance(value, SymNodeVariable):
            return self._symbol_recipe(value.sym_num)
        if (origin := self._origin(value)) is not None and not isinstance(origin, source.RandomValueSource):
            if is_tensor(value) and not self._is_untouched(value) and is_written(self.example(value)):
                raise Declined("it reads a tensor that the graph has changed")
            return reader(origin, self._output.global_scope)
        kind = self.kind(value)
        if kind in ("tensor", "array"):
            raise Declined("it reads a tensor that the graph computes")
        if kind == "dict":
            named = {name: self.recipe(part) for name, part in self.items(value).items()}
            return lambda scope: {name: part(scope) for name, part in named.items()}
        if kind in ("list", "tuple"):
            parts = [self.recipe(part) for part in self.items(value)]
            container = value.python_type()
            return lambda scope: container([part(scope) for part in parts])
        if type(value) is variables.NestedUserFunctionVariable:
            return self._function_recipe(value)
        constant = self._constant(value)
        return lambda scope: constant

    def _function_recipe(self, function: Value) -> Recipe:
        """A cell that only the graph can fill stays empty. The function can be inspected, and fails if it reads it."""
        code = function.get_code()
        cells: list[Recipe | None] = []
        defaults, named = (self.recipe(part or self.wrap(None)) for part in (function.defaults, function.kwdefaults))
        for cell in function.closure.items if function.closure else ():
            try:
                contents = self.held_in(cell)
                cells.append(None if contents is None or contents is function else self.recipe(contents))
            except Declined:
                cells.append(None)

        def make(scope: Scope) -> FunctionType:
            closure = tuple([CellType(cell(scope)) if cell else CellType() for cell in cells])
            made = FunctionType(code, namespace, code.co_name, defaults(scope), closure)
            made.__kwdefaults__ = named(scope)
            return made

        namespace = function.f_globals
        return make

    def _symbol_recipe(self, number: Any) -> Recipe:
        if not hasattr(number, "node"):
            return lambda scope: number
        from torch.utils._sympy.interp import sympy_interp
        from torch.utils._sympy.reference import PythonReferenceAnalysis

        expression = number.node.expr
        origins = self._output.shape_env.var_to_sources
        if free_unbacked_symbols(expression) or not expression.free_symbols <= origins.keys():
            raise Declined("it reads a number that the graph computes")
        readers = {s: reader(origins[s][0], self._output.global_scope) for s in expression.free_symbols}
        if isinstance(expression, sympy.Symbol):
            return readers[expression]
        cast = number.node.pytype
        return lambda scope: cast(
            sympy_interp(PythonReferenceAnalysis, {s: read(scope) for s, read in readers.items()}, expression)
        )
