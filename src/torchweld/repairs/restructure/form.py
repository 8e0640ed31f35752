"""restructure in plain torch: torch.cond, torch.while_loop, or the same value from operators that Dynamo can trace."""

import ast
from typing import Any

import torch

from torchweld.editing.changes import Act, Edit, NoForm, SourceChange
from torchweld.editing.draft import Draft
from torchweld.editing.pieces import piece_of
from torchweld.host.dynamo.places import Frame
from torchweld.repairs.shared.call_names import (
    called_name,
)
from torchweld.repairs.shared.flow_edits import as_functions, either
from torchweld.repairs.shared.forms import Form
from torchweld.source import names
from torchweld.source.pieces import BRANCH, CHOICE, LOOP

_VERIFIED = "the graph holds every path, and tensors that pass through it are copied"


def paths(draft: Draft, frame: Frame, acts: list[Act]) -> SourceChange:
    piece = piece_of(draft, frame, acts)
    statement = piece.nodes[0]
    if piece.form == CHOICE and (function := draft.enclosing_function(statement)) is not None:
        return either(draft, statement, function)
    is_plain = piece.form in (LOOP, BRANCH) and all(map(names.can_move, [*statement.body, *statement.orelse]))
    if not is_plain or not all(act.facts["only_tensors"] for act in acts):
        raise NoForm("it is left by break or return, or carries a Python number")
    if piece.form == LOOP and any(act.facts["operators"] > 1 for act in acts):
        raise NoForm("a tensor also steers a branch inside it")
    if any(isinstance(node, (ast.BoolOp, ast.Not)) for node in ast.walk(statement.test)):
        raise NoForm("its test uses and, or or not")
    return as_functions(draft, piece, _VERIFIED)


def call(draft: Draft, frame: Frame, acts: list[Act]) -> SourceChange:
    operator = acts[0].facts["name"]
    if operator not in REPHRASINGS:
        raise NoForm(f"torchweld traces this call of {operator} in another way, which Dynamo may not manage alone")
    node = _call_of(draft, frame, operator)
    name, definitions = draft.helper(REPHRASINGS[operator])
    if _is_torchs(node.func, frame):
        if any(keyword.arg in ("input", None) for keyword in node.keywords):
            raise NoForm("its first tensor is passed by name")
        return SourceChange([draft.replace(node.func, name)], definitions=definitions)
    if not isinstance(node.func, ast.Attribute):
        raise NoForm(f"{operator} is called under another name")
    opening = draft.text.index("(", draft.end(node.func))
    joint = ", " if node.args or node.keywords else ""
    edits = _as_function(draft, node, node.func.value, name, ".", opening + 1, joint)
    return SourceChange(edits, definitions=definitions)


def gather(draft: Draft, frame: Frame, acts: list[Act]) -> SourceChange:
    node = draft.find(frame.line, frame.span, lambda node: isinstance(node, ast.Subscript))
    if node is None or not isinstance(node.ctx, ast.Load):
        raise NoForm("the item is changed in place")
    copies = acts[0].kind == "gather"
    name, definitions = draft.helper(ITEM_AT if copies else ROW_AT)
    edits = _as_function(draft, node, node.value, name, "[", None, ", ")
    edits.append(Edit(draft.end(node) - 1, draft.end(node), ")", len(draft.text)))
    return SourceChange(edits, "the item is a copy, not a view of the table" if copies else "", definitions)


def comparison(draft: Draft, frame: Frame, acts: list[Act]) -> SourceChange:
    node = draft.find(frame.line, frame.span, lambda node: isinstance(node, ast.Compare))
    if node is None:
        raise NoForm("no comparison stands there")
    name, definitions = draft.helper(AS_NUMBERS)
    edits = [edit for operand in (node.left, *node.comparators) for edit in draft.wrap(operand, f"{name}(", ")")]
    return SourceChange(edits, definitions=definitions)


def arithmetic(draft: Draft, frame: Frame, acts: list[Act]) -> SourceChange:
    if acts[0].facts["read"].operator != "div":
        raise NoForm("a size is put into a tensor here; use the integer itself")
    node = _call_of(draft, frame, "div")
    if not _is_torchs(node.func, frame) or len(node.args) != 2 or [k.arg for k in node.keywords] != ["rounding_mode"]:
        raise NoForm("the division has further arguments")
    name, definitions = draft.helper(DIVIDE_SIZES)
    difference = "the quotient of two sizes is an int, not a tensor"
    return SourceChange([draft.replace(node.func, name)], difference, definitions)


def _call_of(draft: Draft, frame: Frame, operator: str) -> Any:
    node = draft.find(frame.line, frame.span, lambda node: isinstance(node, ast.Call))
    if node is None or called_name(node) != operator:
        raise NoForm(f"{operator} is called under another name")
    return node


def _is_torchs(function: Any, frame: Frame) -> bool:
    if isinstance(function, ast.Name):
        is_global = function.id not in frame.code.co_varnames
        return is_global and frame.namespace.get(function.id) is getattr(torch, function.id)
    return frame.namespace.get(getattr(function.value, "id", "")) is torch


def _as_function(
    draft: Draft, whole: ast.expr, receiver: ast.expr, name: str, mark: str, until: int | None, joint: str
) -> list[Edit]:
    """``receiver.method(`` or ``receiver[`` becomes ``name(receiver, ``."""
    start = draft.text.index(mark, draft.end(receiver))
    end = until or start + 1
    if "#" in draft.text[draft.end(receiver) : end]:
        raise NoForm("a comment stands inside the call")
    return [draft.wrap(whole, f"{name}(", "")[0], Edit(start, end, joint, len(draft.text))]


_READING_SCALARS = {"rephrasing": call, "select": gather, "comparison": comparison}
FORM = Form(
    {"paths": paths, "gather": gather, "arithmetic": arithmetic, **_READING_SCALARS}, reading_scalars=_READING_SCALARS
)

ITEM_AT = '''\
def _item_at(table, index):
    """table[index]. Under torch.compile a scalar tensor gathers its item, and is not read into Python."""
    if torch.compiler.is_dynamo_compiling() and torch.is_tensor(table) and torch.is_tensor(index):
        if index.dim() == 0 and index.dtype in (torch.int64, torch.int32):
            return table[index.reshape(1)].squeeze(0)
    return table[index]
'''

ROW_AT = '''\
def _row_at(table, index):
    """table[index]. Under torch.compile a scalar tensor selects its row as a symbol, whatever its value."""
    if torch.compiler.is_dynamo_compiling() and torch.is_tensor(table) and torch.is_tensor(index):
        if index.dim() == 0 and index.dtype in (torch.int64, torch.int32):
            return torch.select(table, 0, index.item())
    return table[index]
'''

AS_NUMBERS = '''\
def _as_numbers(items):
    """Under torch.compile, read the scalar tensors of a list or tuple as numbers, so that it can be compared."""
    if not torch.compiler.is_dynamo_compiling() or type(items) not in (list, tuple):
        return items
    return type(items)([item.item() if torch.is_tensor(item) and item.dim() == 0 else item for item in items])
'''

DIVIDE_SIZES = '''\
def _divide_sizes(size, divisor, *, rounding_mode):
    """torch.div. Under torch.compile two sizes give a size, not a tensor."""
    if torch.compiler.is_dynamo_compiling() and isinstance(size, int) and isinstance(divisor, int):
        if rounding_mode == "floor" or (rounding_mode == "trunc" and size >= 0 and divisor > 0):
            return size // divisor
    return torch.div(size, divisor, rounding_mode=rounding_mode)
'''

REPHRASINGS = {
    "equal": '''\
def _equal(one, other):
    """torch.equal, in operators that torch.compile can trace."""
    if torch.compiler.is_dynamo_compiling() and torch.is_tensor(one):
        return (one == other).all().item() if one.shape == other.shape else False
    return one.equal(other)
''',
    "allclose": '''\
def _allclose(one, other, *args, **kwargs):
    """torch.allclose, in operators that torch.compile can trace."""
    if torch.compiler.is_dynamo_compiling() and torch.is_tensor(one):
        return torch.isclose(one, other, *args, **kwargs).all().item()
    return one.allclose(other, *args, **kwargs)
''',
    "is_nonzero": '''\
def _is_nonzero(tensor):
    """torch.is_nonzero, in operators that torch.compile can trace."""
    if torch.compiler.is_dynamo_compiling() and torch.is_tensor(tensor):
        return (tensor != 0).item()
    return tensor.is_nonzero()
''',
    "tolist": '''\
def _tolist(tensor):
    """Tensor.tolist, which torch.compile traces only for integers."""
    if not torch.compiler.is_dynamo_compiling() or not torch.is_tensor(tensor):
        return tensor.tolist()

    def listed(part):
        return [listed(row) for row in part.unbind()] if part.dim() else part.item()

    return listed(tensor)
''',
}
