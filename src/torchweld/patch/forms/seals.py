"""seal: the piece moves into a function of its own, which is a torch.library.custom_op under compile."""

import ast
import keyword
import re
from operator import add, floordiv, mul, sub
from typing import Any

import torch

from torchweld.host.places import Frame
from torchweld.host.tensors import unflatten
from torchweld.patch import helpers
from torchweld.patch.changes import Act, Change, Edit, NoForm
from torchweld.patch.draft import Draft
from torchweld.patch.forms.pieces import Piece, moved_out, piece_of
from torchweld.patch.text import quoted
from torchweld.repairs.sealing import shape_rules
from torchweld.source.definition import span_of
from torchweld.source.pieces import CALL

_TENSORS = ("tensor", "detached", "array")
_KINDS = (*_TENSORS, "int", "float", "bool", "str")
_SIGNS = {add: "+", sub: "-", mul: "*", floordiv: "//"}
_DIFFERENCE = "it is one opaque operator without a backward, and raises RuntimeError if a result is unlike its fake's"


def operator(draft: Draft, frame: Frame, acts: list[Act]) -> Change:
    piece = piece_of(draft, frame, acts)
    parameters = _parameters(piece)
    descriptions = {_describe(act.facts, parameters) for act in acts}
    # A call under autograd has shown that the results carry no gradient, which one without cannot show.
    takes, gives, fake = min(descriptions)
    if len({(d[0].replace("detached", "tensor"), *d[1:]) for d in descriptions}) > 1:
        raise NoForm("no one rule for its results' sizes and types fits all the calls")

    name = draft.fresh_name(f"_{piece.function}_sealed")
    helper, definitions = draft.helper(helpers.OPAQUE)
    signature = ", ".join(parameters)
    library = re.sub(r"[^A-Za-z0-9]", "_", str(frame.namespace.get("__name__"))).strip("_")
    arguments = [
        quoted(f"{library}::{re.sub(r'[^A-Za-z0-9_]', '', name)}"),
        takes,
        gives,
        f"lambda {signature}: [{fake}]",
    ]
    head = "\n".join(
        [f"@{helper}(", *(f"    {argument}," for argument in arguments), ")", f"def {name}({signature}):", ""]
    )
    body = moved_out(draft, piece, _renamed(draft, piece, parameters)) + draft.newline
    call = f"{name}({', '.join(_argument(draft, piece, node) for node in piece.inputs)})"
    if isinstance(piece.nodes[-1], ast.Return):
        call = f"return {call}"
    elif not piece.is_expression:
        results = f"({piece.outputs[0]},)" if len(piece.outputs) == 1 else ", ".join(piece.outputs)
        body, call = body + draft.styled(f"    return {results}\n"), f"{results} = {call}"
    edit = draft.replace(piece.nodes[0], call)
    edit = Edit(edit.start, draft.end(piece.nodes[-1]), edit.text, edit.rank)
    return Change([edit], _DIFFERENCE, {**definitions, name: draft.styled(head) + body})


def _parameters(piece: Piece) -> list[str]:
    spelt = {node.id for part in piece.nodes for node in ast.walk(part) if isinstance(node, ast.Name)} | {"torch"}
    parameters: list[str] = []
    for node in piece.inputs:
        is_own = isinstance(node, ast.Name) and node.id not in parameters and node.id != "torch"
        name = getattr(node, "id", None) or getattr(node, "attr", "value")
        while not is_own and (name in spelt or name in parameters or keyword.iskeyword(name)):
            name += "_"
        parameters.append(name)
    return parameters


def _renamed(draft: Draft, piece: Piece, parameters: list[str]) -> list[Edit]:
    """Each input that is more than a variable becomes its parameter."""
    by_text = {ast.unparse(node): name for node, name in zip(piece.inputs, parameters, strict=True)}
    by_span = {span_of(node): name for node, name in zip(piece.inputs, parameters, strict=True)}
    edits: list[Edit] = []

    def visit(node: ast.AST) -> None:
        if isinstance(node, (ast.Lambda, ast.FunctionDef, ast.comprehension)) and not all(
            map(str.isidentifier, by_text)
        ):
            raise NoForm("it reads attributes inside a nested scope")
        name = None
        if isinstance(node, ast.expr) and isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            is_method = node is getattr(draft.parents[node], "func", None) and isinstance(node, ast.Attribute)
            name = by_span.get(span_of(node)) or (
                None if is_method or piece.form == CALL else by_text.get(ast.unparse(node))
            )
        if name is None:
            for child in ast.iter_child_nodes(node):
                visit(child)
        elif name != ast.unparse(node):
            edits.append(draft.replace(node, name))

    for node in piece.nodes:
        visit(node)
    return edits


def _argument(draft: Draft, piece: Piece, node: ast.expr) -> str:
    return draft.segment(node) if piece.form == CALL else ast.unparse(node)


def _describe(facts: dict[str, Any], parameters: list[str]) -> tuple[str, str, str]:
    """The kinds of the inputs, the kinds of the results, and the fake's results, as source."""
    body, signature = facts["body"], facts["body"].signature
    if signature.wants_gradient:
        raise NoForm("gradients pass through it; write a custom_op with register_autograd")
    if any(signature.written) or signature.random or body.autocast:
        raise NoForm("it writes to its arguments, draws random numbers or runs under autocast")
    if strange := [kind for kind in facts["given"] if kind not in _KINDS]:
        raise NoForm(f"it is given a {strange[0]}, which an operator cannot take")
    takes = ["detached" if kind == "tensor" and facts["under_autograd"] else kind for kind in facts["given"]]
    tensors = [name for name, kind in zip(parameters, takes, strict=True) if kind in _TENSORS]
    kinds = [leaf.kind for leaf in body.leaves]
    gives = unflatten(kinds, body.structure)
    if (
        len(tensors) != len(signature.written)
        or not set(kinds) <= set(_TENSORS)
        or gives not in (kinds[0], tuple(kinds))
    ):
        raise NoForm("it is given one tensor twice, or gives more than tensors and arrays")
    if any(layout.unknown for layout in signature.results):
        raise NoForm("the size of its result depends on the data")

    features = [
        f"{name}.shape[{dim}]" for name, rank in zip(tensors, facts["ranks"], strict=True) for dim in range(rank)
    ]
    features += [name for name, kind in zip(parameters, takes, strict=True) if kind == "int"]
    sizes = iter([str(shape_rules.apply(rule, features, _formula)) for rule in facts["rules"]])
    results = []
    for layout in signature.results:
        shape = ", ".join(next(sizes) for _ in layout.order)
        devices = dict(zip(facts["devices"], tensors, strict=True))
        device = f"{devices[layout.device]}.device" if layout.device in devices else quoted(layout.device.type)
        results.append(f"torch.empty([{shape}], dtype={layout.dtype}, device={device})")
    return _literal(tuple(takes)), _literal(gives), ", ".join(results)


def _formula(function: Any, one: Any, other: Any) -> str:
    if function in _SIGNS:
        return f"({one} {_SIGNS[function]} {other})"
    return f"torch.{'sym_min' if function is torch.sym_min else 'sym_max'}({one}, {other})"


def _literal(kinds: str | tuple[str, ...]) -> str:
    return repr(kinds).replace("'", '"')
