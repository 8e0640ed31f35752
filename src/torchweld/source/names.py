"""Which variables a run of statements reads and writes."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOPS = (ast.For, ast.While)


def own_nodes(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Every node that runs in this frame: nested functions are listed but not entered."""
    for node in nodes:
        yield node
        if not isinstance(node, SCOPES):
            yield from own_nodes(ast.iter_child_nodes(node))


def blocks_of(statement: ast.AST) -> list[list[ast.stmt]]:
    """The statement lists directly inside a compound statement."""
    if isinstance(statement, SCOPES):
        return []
    parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    fields = (getattr(part, name, None) for part in parts for name in ("body", "orelse", "finalbody"))
    return [block for block in fields if isinstance(block, list) and block]


def loaded(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            names.add(node.target.id)
        if isinstance(node, COMPREHENSIONS):
            targets = stored(clause.target for clause in node.generators)
            names |= (loaded(ast.iter_child_nodes(node)) - targets) | loaded([node.generators[0].iter])
        elif isinstance(node, ast.Lambda):
            names |= (loaded([node.body]) - set(parameters(node))) | loaded([node.args])
        else:
            names |= loaded(ast.iter_child_nodes(node))
    return names


def stored(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)
        if isinstance(node, ast.comprehension):
            names |= stored([node.iter, *node.ifs])
        elif not isinstance(node, SCOPES):
            names |= stored(ast.iter_child_nodes(node))
    return names


def parameters(function: Any) -> list[str]:
    given = function.args
    return [a.arg for a in (*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg) if a]


def surely_stored(statements: Sequence[ast.AST]) -> set[str]:
    """Names that are bound on every path that reaches the end."""
    names: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.Assign):
            names |= stored(statement.targets)
        elif isinstance(statement, (ast.AugAssign, ast.AnnAssign)) and statement.value:
            names |= stored([statement.target])
        elif isinstance(statement, (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)):
            names |= stored([statement])
        elif isinstance(statement, ast.With):
            names |= stored(item.optional_vars for item in statement.items if item.optional_vars)
            names |= surely_stored(statement.body)
        elif isinstance(statement, ast.If):
            ends = [block for block in (statement.body, statement.orelse) if not _leaves(block)]
            names |= set.intersection(*map(surely_stored, ends)) if ends else set()
    return names


def read_first(statements: Sequence[ast.AST]) -> set[str]:
    """Names that may be read before the statements have bound them."""
    names: set[str] = set()
    bound: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.For):
            reads = loaded([statement.iter, statement.target]) | read_first(statement.orelse)
            reads |= read_first(statement.body) - stored([statement.target])
        elif isinstance(statement, (ast.If, ast.While)):
            reads = loaded([statement.test]) | read_first(statement.body) | read_first(statement.orelse)
        elif isinstance(statement, ast.With):
            reads = loaded(statement.items) | (read_first(statement.body) - stored(statement.items))
        else:
            reads = loaded([statement])
        names |= reads - bound
        bound |= surely_stored([statement])
    return names


def read_after(function: ast.AST, run: Sequence[Any]) -> set[str]:
    """Names that the function may still read once ``run`` has ended."""
    end = (run[-1].end_lineno, run[-1].end_col_offset)
    names: set[str] = set()
    for node in list(ast.walk(function))[1:]:
        if isinstance(node, LOOPS) and not any(node is part for part in run) and _holds(node, run[0]):
            names |= loaded([node.test] if isinstance(node, ast.While) else []) | read_first(node.body)
        elif isinstance(node, SCOPES) or (isinstance(node, ast.expr) and (node.lineno, node.col_offset) >= end):
            names |= loaded([node])
        elif isinstance(node, ast.AugAssign) and (node.lineno, node.col_offset) >= end:
            names |= stored([node.target])
    return names


def captured(function: ast.AST) -> set[str]:
    """Names that a nested function or generator may read or write at any later time."""
    body: Any = getattr(function, "body", [])
    names: set[str] = set()
    for node in own_nodes(body if isinstance(body, list) else [body]):
        if isinstance(node, (*SCOPES, ast.GeneratorExp)):
            names |= loaded([node])
            names |= {name for inner in ast.walk(node) if isinstance(inner, ast.Nonlocal) for name in inner.names}
    return names


def always_returns(statements: Sequence[ast.AST]) -> bool:
    last = statements[-1] if statements else None
    both = isinstance(last, ast.If) and always_returns(last.body) and always_returns(last.orelse)
    return both or isinstance(last, ast.Return)


def can_move(statement: ast.AST, in_loop: bool = False, may_return: bool = False) -> bool:
    """Whether a statement means the same inside a function of its own. ``may_return``: its result is returned."""
    if isinstance(statement, (ast.Yield, ast.YieldFrom, ast.Await, ast.Global, ast.Nonlocal)):
        return False
    if isinstance(statement, ast.Return) and not may_return:
        return False
    if isinstance(statement, (ast.Break, ast.Continue)):
        return in_loop
    if isinstance(statement, ast.Name) and isinstance(statement.ctx, ast.Del):
        return False
    if isinstance(statement, SCOPES):
        return True
    looped = statement.body if isinstance(statement, LOOPS) else []
    return all(can_move(child, in_loop or child in looped, may_return) for child in ast.iter_child_nodes(statement))


def reads_own_frame(function: ast.AST) -> bool:
    """Code that looks at its frame notices when statements move out of it."""
    for node in ast.walk(function):
        if getattr(node, "id", None) in ("locals", "eval", "exec") or getattr(node, "attr", None) == "locals":
            return True
        if isinstance(node, ast.Call):
            name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
            if (name in ("vars", "dir") and not node.args) or reads_the_stack(node):
                return True
    return False


def reads_the_stack(call: ast.Call) -> bool:
    name = getattr(call.func, "id", None) or getattr(call.func, "attr", None)
    if name == "stack":
        return getattr(getattr(call.func, "value", None), "id", None) == "inspect"
    return name in ("currentframe", "_getframe", "extract_stack", "format_stack", "print_stack", "walk_stack")


def _leaves(block: Sequence[ast.AST]) -> bool:
    return bool(block) and isinstance(block[-1], (ast.Raise, ast.Return, ast.Break, ast.Continue))


def _holds(outer: ast.AST, inner: ast.AST) -> bool:
    return any(node is inner for node in ast.walk(outer))
