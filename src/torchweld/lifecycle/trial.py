"""Running a variant on a call and taking all of it back, for a check to compare with eager."""

from contextlib import suppress

from torchweld.lifecycle.variants import TrackedVariant
from torchweld.runtime.calls import Call
from torchweld.runtime.stages import StagedCall
from torchweld.runtime.variant import SIGNALS, UNFIT, NoAnswer
from torchweld.verify.call_check import CallCheck, CodeChoice


def run_trial(variant: TrackedVariant, call: Call, code_for: CodeChoice | None = None) -> CallCheck | NoAnswer:
    check = variant.traced.graph.trial = CallCheck(code_for)
    try:
        with StagedCall(*call) as staged:
            result = check.trial(lambda: _rehearse(variant, staged, check))
    finally:
        variant.traced.graph.trial = None
    return result if type(result) is NoAnswer else check


def _rehearse(variant: TrackedVariant, call: StagedCall, check: CallCheck) -> object:
    if not variant.enter(call):
        return UNFIT
    check.has_made(value for stage in variant.stages for value in stage.made(call))
    for find, attributes in variant.traced.footprint.written:
        check.will_change(find(call.scope), attributes)
    for find in variant.traced.footprint.read:
        # No guard holds a path that the trace has only passed along.
        with suppress(Exception):
            check.reads(find(call.scope))
    try:
        result = variant.traced.captured.run(*call.scope.values())
    except SIGNALS as signal:
        return variant.no_answer(signal)
    for stage in variant.stages:
        for target in stage.writes(call):
            check.will_change(target)
        check.emitted_to += stage.emits_to(call)
        stage.rehearse(call)
    return result
