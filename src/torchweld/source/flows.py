"""A loop or a branch, rewritten as functions that are handed to a ``Flow``."""

import ast
import copy
from typing import Any

from torchweld.source import names
from torchweld.source.building import CannotCut, expression, listed, template

FLOW = "flow_"


def breaks(statement: ast.AST | None) -> bool:
    """Whether this is an ``if`` without ``else`` that ends in ``break``."""
    return isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Break) and not statement.orelse


def stored_by_any_turn(loop: Any) -> set[str]:
    if not isinstance(loop, (ast.While, ast.For)):
        raise CannotCut("it is not a loop")
    return names.surely_stored(_until_break(loop.body)) | names.stored([loop.target] if hasattr(loop, "target") else [])


def choice(node: ast.expr) -> ast.expr:
    if not isinstance(node, ast.IfExp):
        raise CannotCut("it is not a conditional expression")
    text = f"{FLOW}.branch(TEST, lambda: THEN, lambda: OTHERWISE, ())"
    return expression(text, node, TEST=_test(node.test), THEN=node.body, OTHERWISE=node.orelse)


def branch(run: list[ast.stmt], carried: list[str], outputs: list[str]) -> list[ast.stmt]:
    """An ``if``. Where it may return, ``run`` also holds all that follows it."""
    statement, *rest = run
    if not isinstance(statement, ast.If):
        raise CannotCut("it is not a branch")
    paths = [[*block, *copy.deepcopy(rest)] for block in (statement.body, statement.orelse)]
    return _branch("return", _test(statement.test), paths, carried, outputs, statement)


def loop(run: list[Any], carried: list[str], state: list[str], peel: bool) -> list[ast.stmt]:
    """A ``while``, or a ``for`` over a range, with at most one ``break``, at its top level."""
    node = run[0]
    if len(run) > 1 or type(node) not in (ast.While, ast.For) or node.orelse:
        raise CannotCut("it is not a plain loop")
    start = [s for name in state if name not in carried for s in template(f"{name} = None", node)]
    turn = _until_break(node.body)
    ending = node.body[len(turn) : len(turn) + 1]
    after = node.body[len(turn) + 1 :]
    bound = {*carried, *names.stored([node.target] if isinstance(node, ast.For) else [])}
    turn = _with_branches(turn, bound, {*state, *names.loaded([*ending, *after])})
    counter = []
    if isinstance(node, ast.For):
        counter = ["at_"]
        test = expression("at_ < end_", node)
        start += template(f"at_, end_, stride_ = {FLOW}.bounds(STEPS)", node, STEPS=node.iter)
        turn = [ast.copy_location(ast.Assign([node.target], expression("at_", node)), node), *turn]
        turn += template("at_ = at_ + stride_", node)
    else:
        test = _test(node.test)
    last = ending[0].body[:-1] if ending else []
    if not all(map(names.can_move, [*node.body[: len(_until_break(node.body))], *last, *after])):
        raise CannotCut("it is left in more than one way")
    turn += template(
        f"broke_ = {FLOW}.truth(TEST)", node, TEST=_test(ending[0].test) if ending else ast.Constant(False)
    )
    if changed := sorted(names.stored([*last, *after]) & set(state)):
        given = sorted({*changed, *(names.stored([*last, *after]) & names.read_first([*last, *after]))})
        turn += _branch(f"{listed(changed)} =", expression("broke_", node), [last, after], given, changed, node)
    elif last or after:
        raise CannotCut("it does something beside its variables")
    everything = ", ".join([*counter, *state])
    text = (
        f"def test_({everything}): return TEST\n"
        f"def turn_({everything}):\n TURN\n return broke_, {everything}\n"
        f"return {FLOW}.loop(test_, turn_, {listed([*counter, *state])}, {peel})[{len(counter)}:]"
    )
    return start + template(text, node, TEST=test, TURN=turn)


def _with_branches(statements: list[ast.stmt], bound: set[str], read_later: set[str]) -> list[ast.stmt]:
    """No path can be assumed inside a loop, so each ``if`` that assigns variables is left to the ``Flow``."""
    result = []
    for position, statement in enumerate(statements):
        written = names.stored([statement])
        changed = sorted(written & (read_later | names.loaded(statements[position + 1 :])))
        given = written & (names.read_first([statement]) | (set(changed) - names.surely_stored([statement])))
        has_scopes = any(
            isinstance(node, (*names.SCOPES, ast.GeneratorExp, ast.NamedExpr)) for node in ast.walk(statement)
        )
        if isinstance(statement, ast.If) and changed and given <= bound and not has_scopes:
            paths = [statement.body, statement.orelse]
            test = _test(statement.test)
            result += _branch(f"{listed(changed)} =", test, paths, sorted(given), changed, statement, is_inner=True)
        else:
            result.append(statement)
        bound = bound | names.surely_stored([statement])
    return result


def returns_from(loop: ast.AST | None) -> ast.If | None:
    """In a ``while True`` without ``break``, the first ``if`` that only returns."""
    if not (isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant) and loop.test.value):
        return None
    if any(isinstance(node, ast.Break) for node in ast.walk(loop)):
        return None
    branches = (statement for statement in loop.body if isinstance(statement, ast.If))
    return next((b for b in branches if isinstance(b.body[0], ast.Return) and not b.orelse), None)


def _branch(
    use: str,
    test: ast.expr,
    paths: list[list[ast.stmt]],
    given: list[str],
    outputs: list[str],
    at: ast.AST,
    is_inner: bool = False,
) -> list[ast.stmt]:
    statements = []
    for name, path in zip(("then_", "otherwise_"), paths, strict=True):
        statements += template(f"def {name}({', '.join(given)}):\n PATH\n return {listed(outputs)}", at, PATH=path)
    call = f"{FLOW}.branch(TEST, then_, otherwise_, {listed(given)}, {is_inner})"
    return statements + template(f"{use} {call}", at, TEST=test)


def _until_break(body: list[ast.stmt]) -> list[Any]:
    return body[: next((position for position, statement in enumerate(body) if breaks(statement)), len(body))]


def _test(node: ast.expr) -> ast.expr:
    """The test with ``and``, ``or`` and ``not`` as calls, since those would call ``bool()`` on a tensor."""
    if names.stored([node]):
        raise CannotCut("its test binds a name")
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
        return expression(f"{FLOW}.negate(TEST)", node, TEST=_test(node.operand))
    if not isinstance(node, ast.BoolOp):
        return node
    result = _test(node.values[0])
    method = "both" if isinstance(node.op, ast.And) else "either"
    for value in node.values[1:]:
        result = expression(f"{FLOW}.{method}(FIRST, lambda: SECOND)", node, FIRST=result, SECOND=_test(value))
    return result
