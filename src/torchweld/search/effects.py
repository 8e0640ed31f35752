"""Running a captured graph once, to learn what it writes, whether it draws, and what its backward must do."""

from collections import Counter
from functools import reduce
from operator import or_

import torch
from torch.fx import GraphModule

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Declined
from torchweld.host.dynamo.graph_inputs import fixed_sizes, hooks_seen_from_outside, takes_python_numbers
from torchweld.host.dynamo.places import frames_of
from torchweld.host.dynamo.safe_operators import Hazard, hazard_of
from torchweld.host.eager.blocks import blocks_closed, savers_for
from torchweld.host.eager.devices import devices_of
from torchweld.host.eager.modes import modes_kept, unobserved
from torchweld.host.eager.profiling import ModulePath
from torchweld.host.eager.tensors import is_ordinary, storage_key, version
from torchweld.observe.journal import writes_undone
from torchweld.policy import POLICY
from torchweld.runtime.autograd.joined_backward import JoinedBackward
from torchweld.runtime.autograd.output_history import History, leaves_of, members
from torchweld.runtime.calls import Values
from torchweld.runtime.graph_call import GraphEffects
from torchweld.runtime.overlap import Overlap
from torchweld.runtime.staged_writes import StagedWrites
from torchweld.search.plain_run import PlainRun
from torchweld.search.repointing import require_unseen
from torchweld.search.writes import is_a_running_statistic, written_parts
from torchweld.verify.graph_run import stand_ins


def effects_of(
    graph: GraphModule, inputs: Values, may_miss: bool, may_catch: bool
) -> tuple[GraphEffects, Counter[ModulePath]]:
    """The graph's effects, and how many operators it ran. ``may_catch``: the call has a handler for its errors."""
    given = stand_ins(inputs)[0]
    leaves = leaves_of(given)
    built_in = [*graph.parameters(), *graph.buffers()]
    with modes_kept(), unobserved(), writes_undone([*given, *built_in]) as journal:
        before = [version(value) if isinstance(value, torch.Tensor) else None for value in given]
        memory = {at: storage_key(value) for at, value in enumerate(given) if is_ordinary(value)}
        run = PlainRun(graph, given, journal)
        with blocks_closed(savers_for(graph)):
            outputs = run.run(*given)
        if any(map(journal.wrote_to, built_in)):
            raise Declined("the graph writes to a tensor that is built into it, which no trial could take back")
        draws = journal.drew_random
        written = [position for position, value in enumerate(given) if journal.wrote_to(value)]
        repointed = [position for position, value in enumerate(given) if journal.repointed(value)]
        require_unseen(graph, given, outputs, {at: memory[at] for at in repointed if at in memory}, written)
        unversioned = [index for index, at in enumerate(written) if version(given[at]) == before[at]]
        history = History([*outputs, *(given[at] for at in written)], given, leaves, run.reads)

    overlap = Overlap(inputs, written, fixed_sizes(graph)) if written else None
    is_entangled = bool(repointed) or (overlap is not None and overlap.exists)
    nodes = graph.graph.find_nodes(op="placeholder")
    writers = {nodes[at]: run.writers.get(storage_key(given[at]), []) for at in written}
    parts = {}
    if not (is_entangled or history.computed):
        large = (at for at in written if _is_worth_saving_in_parts(inputs[at]))
        parts = {at: found for at in large if (found := written_parts(graph, nodes[at], writers))}
    # Besides a miss, two things need what was written: eager, to raise the user's own error, and a replay.
    is_cheap = sum(_bytes(inputs[at]) for at in written if at not in parts) <= POLICY.bytes_cheap_to_save
    read = reduce(or_, (run.reads[end] if end < len(run.reads) else -1 for end in history.computed), 0)
    matters = (read >> at & 1 and not is_a_running_statistic(nodes[at], writers[nodes[at]]) for at in written)
    is_read = bool(history.computed) and (is_entangled or any(matters))
    needs_them = is_cheap and (is_read or may_catch or _may_raise(graph, [inputs[at] for at in written]))
    is_repeatable = may_miss or needs_them or not written
    staged = backward = None
    if may_miss and not (is_entangled or unversioned) and (positions := with_history(inputs, written)):
        staged = StagedWrites.plan(graph, positions, given, outputs)
    if history.computed:
        _require_whole_gradients_for_hooks(graph, history)
        only_read = [at for at, value in enumerate(inputs) if torch.is_tensor(value) and at not in written]
        backward = JoinedBackward(graph, history, only_read, written, draws)
        # A parameter that an optimizer updates is no obstacle, as long as no output is computed from it.
        trained = [at for at in written if inputs[at].requires_grad]
        if is_entangled or any(history.all_reach >> at & 1 or inputs[at].grad_fn for at in trained):
            backward.obstacle = "it writes to an input that requires a gradient or shares memory"
        elif is_read and not is_repeatable:
            backward.obstacle = "it writes more of its inputs than is saved"
    is_simple = is_cheap and not (parts or staged or backward or is_entangled) and {*written} <= fixed_sizes(graph)
    together = is_simple and len(written) > 1 and all(_is_saved_with_others(inputs[at]) for at in written)
    about_writes = written, unversioned, repointed, overlap, staged
    effects = GraphEffects(is_repeatable, draws, *about_writes, backward, parts, together)
    return effects, +run.operators


def _require_whole_gradients_for_hooks(graph: GraphModule, history: History) -> None:
    """A replayed backward sends a gradient in parts round an output that another is computed from.

    A hook on the way would be called for each part. One on an output would run after the caller's hooks, not before.
    """
    sources = {index % history.ends for nearest in history.nearest.values() for index in members(nearest)}
    for hook in hooks_seen_from_outside(graph, sum(1 << output for output in sources)):
        raise Declined("the hook's tensor is returned, or leads to one that is", Cause.HOOK, frames_of(hook))


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _is_saved_with_others(tensor: torch.Tensor) -> bool:
    """The guards hold all of this."""
    return is_ordinary(tensor) and 0 not in tensor.stride() and not (tensor.is_inference() or tensor.is_quantized)


def _is_worth_saving_in_parts(tensor: torch.Tensor) -> bool:
    """The operators that copy rows do not know every 8-bit type."""
    return is_ordinary(tensor) and tensor.element_size() > 1 and _bytes(tensor) > POLICY.bytes_saved_whole


def _may_raise(graph: GraphModule, written: Values) -> bool:
    """A Python number may overflow a type or be a bad size.

    On an accelerator a bad value in a tensor is a device-side assert, from which no program goes on.
    """
    if takes_python_numbers(graph):
        return True
    return not devices_of(written) and any(hazard_of(node, graph) is not Hazard.NONE for node in graph.graph.nodes)


def with_history(inputs: Values, written: list[int]) -> list[int]:
    """The inputs for which a write also changes autograd's graph, which no saved copy restores."""
    return [at for at in written if torch.is_grad_enabled() and inputs[at].grad_fn is not None]
