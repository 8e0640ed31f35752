"""Cutting an expression or a run of statements out of a function, to be called from where it stood."""

import ast
import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from torchweld.source import flows, names
from torchweld.source.building import CannotCut, expression, is_made_up, just_after, keep_variables, listed, template
from torchweld.source.definition import Definition, Function, Span, span_of, within

CALL, EXPRESSION, STATEMENTS = "call", "expression", "statements"
LOOP, PEELED_LOOP, BRANCH, CHOICE = "loop", "peeled-loop", "branch", "choice"
_LONGEST_RUN = 12
_READ_IN_THE_PIECE = ("ctypes", "grad", "nbytes", "itemsize", "strides", "flags", "__array_interface__")
"""Attributes of a tensor or an array that a graph cannot carry."""


@dataclass(frozen=True)
class Cut:
    form: str
    """``call`` moves a call but not the code of its arguments. ``expression`` and ``statements`` move everything.

    The other forms are control flow, which the piece hands to the ``Flow`` that it is given first.
    """
    span: Span


@dataclass(frozen=True)
class Candidate:
    cut: Cut
    nodes: Sequence[ast.AST]
    repeated: bool
    """A comprehension or a part of one, which would tie the graph to its length."""


def candidates(definition: Definition, line: int, span: Span | None, fleeting: frozenset[str]) -> Iterator[Candidate]:
    """The pieces round a place in a function, from the smallest up.

    ``fleeting``: variables that no piece can be given, so that it must take in the statements that bind them.
    """
    if names.reads_own_frame(definition.node):
        return
    path = _path_to(definition.node, line, span)
    for depth in range(len(path) - 1, 0, -1):
        node = path[depth]
        repeated = any(isinstance(outer, names.COMPREHENSIONS) for outer in path[: depth + 1])
        is_whole_value = isinstance(path[depth - 1], (ast.stmt, ast.Lambda)) and isinstance(node, ast.expr)
        in_arguments = span is not None and depth + 1 < len(path) and path[depth + 1] is not getattr(node, "func", None)
        if isinstance(node, ast.Call) and (node.args or node.keywords) and not in_arguments:
            yield Candidate(Cut(CALL, span_of(node)), [node], repeated)
        if isinstance(node, (ast.Call, ast.ListComp)) or (is_whole_value and _is_read(node)):
            yield Candidate(Cut(EXPRESSION, span_of(node)), [node], repeated)
        if isinstance(node, ast.stmt):
            for run in _runs_round(node, path[depth - 1], fleeting):
                yield Candidate(Cut(STATEMENTS, span_of(run[0], run[-1])), run, False)


def calls_in(definition: Definition) -> list[ast.Call]:
    """The function's own calls, each before those inside it."""
    body = definition.node.body
    nodes = names.own_nodes(body if isinstance(body, list) else [body])
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    return sorted(calls, key=lambda call: (call.lineno, call.col_offset, -span_of(call)[2], -span_of(call)[3]))


def callee_at(definition: Definition, line: int, span: Span | None) -> str | None:
    """What the innermost call round a place calls, as it is written."""
    calls = (node for node in reversed(_path_to(definition.node, line, span)) if isinstance(node, ast.Call))
    return next((ast.unparse(call.func) for call in calls), None)


def statement_at(definition: Definition, line: int, span: Span | None) -> ast.stmt | None:
    return next((n for n in reversed(_path_to(definition.node, line, span)[1:]) if isinstance(n, ast.stmt)), None)


def flows_round(definition: Definition, line: int, span: Span | None) -> Iterator[Cut]:
    """The ways to cut out the loop or the branch whose test stands at a place."""
    if loop := loop_steered_at(definition, line, span):
        if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
            yield Cut(LOOP, span_of(loop))
        yield Cut(PEELED_LOOP, span_of(loop))
        return
    path = _path_to(definition.node, line, span)
    for parent, node in reversed(list(itertools.pairwise(path))):
        if isinstance(node, ast.IfExp):
            yield Cut(CHOICE, span_of(node))
        elif isinstance(node, ast.If):
            block = _block_of(node, parent)
            yield Cut(BRANCH, span_of(node, node if names.can_move(node) else block[-1]))
        if isinstance(node, ast.stmt):
            return


def loop_steered_at(definition: Definition, line: int, span: Span | None) -> ast.While | ast.For | None:
    """The loop whose ``while`` test or ``if ...: break`` stands at a place."""
    statements = [node for node in _path_to(definition.node, line, span)[1:] if isinstance(node, ast.stmt)]
    *_, outer, inner = [None, None, *statements]
    if isinstance(inner, ast.While):
        return inner
    is_counted = isinstance(outer, ast.For) and getattr(getattr(outer.iter, "func", None), "id", "") == "range"
    if isinstance(outer, (ast.While, ast.For)) and flows.breaks(inner) and (is_counted or isinstance(outer, ast.While)):
        return outer
    return outer if inner is not None and flows.returns_from(outer) is inner else None


class EditedCopy:
    """A private copy of a function in which pieces are replaced by calls of markers."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.node = definition.movable()
        code = definition.code
        self._variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self.pieces: list[Definition] = []
        """The syntax of each piece that has been cut."""

    def cut(self, cut: Cut, marker: str) -> CodeType:
        """Put a call of ``marker`` in the piece's place, and return the piece as a function of its inputs."""
        if cut.form in (STATEMENTS, LOOP, PEELED_LOOP, BRANCH):
            return self._cut_statements(cut, marker)
        for parent in ast.walk(self.node):
            for child in ast.iter_child_nodes(parent):
                if isinstance(child, ast.expr) and span_of(child) == cut.span:
                    return self._cut_expression(parent, child, cut.form, marker)
        raise CannotCut("no expression stands there")

    def code(self) -> CodeType:
        original = self.definition.code
        keep_variables(self.node, (*original.co_cellvars, *original.co_freevars))
        if isinstance(self.node, ast.FunctionDef) and (cells := original.co_cellvars):
            self.node.body += template(f"if False: {' = '.join(cells)} = None", just_after(self.node.body[-1]))
        code = self.definition.build(self.node)
        if not set(code.co_cellvars) <= set(original.co_cellvars) or code.co_freevars != original.co_freevars:
            raise CannotCut("the edit changes the function's closure")
        return code

    def block_with(self, span: Span) -> tuple[list[ast.stmt], int, int]:
        for parent in ast.walk(self.node):
            is_function = parent is self.node and isinstance(parent, ast.FunctionDef)
            for block in [self.node.body] if is_function else names.blocks_of(parent):
                assert isinstance(block, list)
                inside = [i for i, statement in enumerate(block) if _covers(span, statement)]
                if inside and span_of(block[inside[0]], block[inside[-1]]) == span:
                    return block, inside[0], inside[-1] + 1
        raise CannotCut("no statements stand there")

    def _cut_expression(self, parent: ast.AST, node: Any, form: str, marker: str) -> CodeType:
        if names.stored([node]) or not names.can_move(node):
            raise CannotCut("the expression binds a name")
        enclosing = [n for n in ast.walk(self.node) if isinstance(n, names.COMPREHENSIONS) and n is not node]
        targets = (c.target for n in enclosing if within(span_of(node), span_of(n)) for c in n.generators)
        inputs = _Inputs(self._variables | names.stored(targets))
        piece = copy.deepcopy(node)
        if form == CALL and isinstance(piece, ast.Call):
            for position, argument in enumerate(piece.args):
                if isinstance(argument, ast.Starred):
                    argument.value = inputs.take(argument.value)
                else:
                    piece.args[position] = inputs.take(argument)
            for keyword in piece.keywords:
                keyword.value = inputs.take(keyword.value)
        piece = flows.choice(inputs.visit(piece)) if form == CHOICE else inputs.visit(piece)
        body = template("PIECE" if isinstance(parent, ast.Expr) else "return PIECE", node, PIECE=piece)
        _replace(parent, node, marker_call(marker, inputs.values, node))
        return self._function([flows.FLOW, *inputs.names] if form == CHOICE else inputs.names, body, node)

    def _cut_statements(self, cut: Cut, marker: str) -> CodeType:
        block, start, end = self.block_with(cut.span)
        run = block[start:end]
        read_by_return: set[str] = set()
        if cut.form == PEELED_LOOP and (way_out := flows.returns_from(run[-1])):
            block.insert(end, way_out.body[0])
            way_out.body = [ast.copy_location(ast.Break(), block[end])]
            read_by_return = names.loaded([block[end]])
        returns = names.always_returns(run)
        written = names.stored(run)
        shared = set(self.definition.code.co_freevars) | names.captured(self.node)
        if written & (shared - names.captured(ast.Module(run, []))):
            raise CannotCut("the statements bind a name that another function shares")
        if written - self._variables or not all(names.can_move(s, may_return=returns) for s in run):
            raise CannotCut("the statements cannot move")
        outputs = [] if returns else sorted(written & names.read_after(self.node, run))
        if cut.form in (LOOP, PEELED_LOOP):
            outputs = sorted({*outputs, *(written & (names.read_first(run) | read_by_return))})
        inputs = _Inputs(self._variables - written)
        body = [inputs.visit(copy.deepcopy(statement)) for statement in run]
        sure = flows.stored_by_any_turn(run[0]) if cut.form == PEELED_LOOP else names.surely_stored(run)
        carried = sorted(written & (names.read_first(run) | (set(outputs) - sure)))
        call = marker_call(marker, [*inputs.values, *(expression(name, run[0]) for name in carried)], run[0])
        block[start:end] = template("return CALL" if returns else f"{listed(outputs)} = CALL", run[0], CALL=call)
        block[start].end_lineno, block[start].end_col_offset = cut.span[2:]
        if cut.form == STATEMENTS:
            return self._function(inputs.names + carried, body + template(f"return {listed(outputs)}", run[-1]), run[0])
        if cut.form == BRANCH:
            body = flows.branch(body, carried, outputs)
        else:
            body = flows.loop(body, carried, outputs, peel=cut.form == PEELED_LOOP)
        return self._function([flows.FLOW, *inputs.names, *carried], body, run[0])

    def _function(self, parameters: list[str], body: list[ast.stmt], at: ast.AST) -> CodeType:
        node = template(f"def piece({', '.join(parameters)}): BODY", at, BODY=body)[0]
        code = self.definition.build(node, free=()).replace(co_name=self.definition.code.co_name)
        self.pieces.append(replace(self.definition, node=node, code=code))
        return code


def can_cut(definition: Definition, cut: Cut) -> bool:
    try:
        edited = EditedCopy(definition)
        edited.cut(cut, "")
        edited.code()
    except (CannotCut, SyntaxError):
        return False
    return True


def marker_call(marker: str, arguments: list[Any], at: ast.AST) -> Any:
    # Python warns of a call on a string literal. The conditional hides it, and compiles to nothing.
    call = expression(f"({marker!r} if True else None)()", at)
    call.args = arguments
    return call


class _Inputs(ast.NodeTransformer):
    """Replaces each variable, with the attributes read from it, by a parameter."""

    def __init__(self, variables: set[str]) -> None:
        self._variables = variables
        self.names: list[str] = []
        self.values: list[ast.expr] = []
        self._known: dict[str, str] = {}

    def take(self, value: ast.expr) -> Any:
        self.names.append(f"input_{len(self.names)}_")
        self.values.append(value)
        return expression(self.names[-1], value)

    def visit_Call(self, node: ast.Call) -> Any:
        if not isinstance(node.func, ast.Attribute):
            return self.generic_visit(node)
        # A method stays with the piece; only its receiver is an input.
        method, node.func = node.func, node.func.value
        self.generic_visit(node)
        method.value, node.func = node.func, method
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        root: ast.expr = node
        while isinstance(root, ast.Attribute) and root.attr not in _READ_IN_THE_PIECE:
            root = root.value
        if isinstance(node.ctx, ast.Load) and isinstance(root, ast.Name) and root.id in self._variables:
            return self._once(node)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        return self._once(node) if node.id in self._variables and isinstance(node.ctx, ast.Load) else node

    def _nested(self, node: Any) -> Any:
        outer = self._variables
        if isinstance(node, names.COMPREHENSIONS):
            # The first iterable is evaluated outside the comprehension's scope.
            first = self.visit(node.generators[0].iter)
            node.generators[0].iter = ast.Constant(None)
            self._variables = outer - names.stored(clause.target for clause in node.generators)
            self.generic_visit(node)
            node.generators[0].iter = first
        else:
            own = names.stored(node.body) if isinstance(node.body, list) else set()
            self._variables = outer - set(names.parameters(node)) - own
            self.generic_visit(node)
        self._variables = outer
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_Lambda = visit_FunctionDef = _nested

    def _once(self, node: ast.expr) -> Any:
        text = ast.unparse(node)
        if text not in self._known:
            self._known[text] = self.take(node).id
        return expression(self._known[text], node)


def _path_to(function: Function, line: int, span: Span | None) -> list[ast.AST]:
    """The nodes that enclose a place, outermost first."""

    def encloses(node: Any) -> bool:
        if not hasattr(node, "lineno"):
            return any(map(encloses, ast.iter_child_nodes(node)))
        return within(span, span_of(node)) if span else node.lineno <= line <= node.end_lineno

    path: list[ast.AST] = [function]
    while len(path) == 1 or not isinstance(path[-1], names.SCOPES):
        children = [child for child in ast.iter_child_nodes(path[-1]) if encloses(child)]
        if not children or (span is None and isinstance(path[-1], ast.Call)):
            break
        # Without columns, a line's outermost call is the best guess.
        path.append(max(children, key=lambda child: any(isinstance(n, ast.Call) for n in ast.walk(child))))
    return path


def _runs_round(statement: ast.stmt, parent: Any, fleeting: frozenset[str]) -> Iterator[list[ast.stmt]]:
    """The statement alone, then extended to later ones that use its results, then to earlier ones that it needs."""
    block = _block_of(statement, parent)
    start = block.index(statement)
    if not isinstance(statement, (ast.Expr, ast.Return)):
        yield [statement]
    for end in range(start + 1, min(len(block), start + _LONGEST_RUN)):
        if not is_made_up(block[end]) and names.loaded([block[end]]) & names.stored(block[start:end]):
            yield block[start : end + 1]
    for first in range(start - 1, max(start - _LONGEST_RUN, -1), -1):
        if not is_made_up(block[first]) and names.stored([block[first]]) & fleeting & names.loaded([statement]):
            yield block[first : start + 1]


def _block_of(statement: ast.stmt, parent: Any) -> list[ast.stmt]:
    blocks = [parent.body] if isinstance(parent, ast.FunctionDef) else names.blocks_of(parent)
    return next((block for block in blocks if statement in block), [statement])


def _is_read(node: Any) -> bool:
    return not isinstance(node, (ast.Name, ast.Constant)) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load)


def _covers(span: Span, statement: ast.stmt) -> bool:
    return within(span_of(statement), span) and not is_made_up(statement)


def _replace(parent: ast.AST, old: ast.AST, new: ast.AST) -> None:
    for field, value in ast.iter_fields(parent):
        if value is old:
            setattr(parent, field, new)
        elif isinstance(value, list):
            value[:] = [new if item is old else item for item in value]
