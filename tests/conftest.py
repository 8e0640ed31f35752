"""What is compiled less well on an older torch or Python. Such a test still runs, and must still equal eager.

A star in a name stands for any text.
"""

import os
import re
import sys
import traceback
from importlib.metadata import version

import pytest

os.environ.setdefault("TORCHWELD_STRICT", "1")

TORCH = tuple(int(part) for part in version("torch").split(".")[:2])

LIMITS = {
    "code objects have no columns, so a piece is the outermost call on its line": (
        sys.version_info < (3, 11),
        "test_removes_its_cause_and_equals_eager[hoist]",
        "test_changes_nothing_the_second_time[hoist]",
        "test_a_pair_*hoist*",
        "test_a_released_plans_unsound_entry_is_named_and_searched_anew",
        "test_a_nested_function_can_be_inspected",
        "test_a_hoisted_tensor_may_be_written_and_returned",
        "test_pybind_call",
        "test_a_callable_that_is_swapped_for_one_with_an_effect",
        "test_a_restructured_branch_has_a_backward",
        "test_a_late_double_backward_beside_a_seal_and_an_update",
    ),
    "Dynamo traces less of Python": (
        TORCH < (2, 13),
        *[
            f"test_an_optimizers_step_is_one_graph[{kind}{form}-falling-aot_eager]"
            for kind in ("adam", "sgd")
            for form in ("", "-foreach")
        ],
        "test_split_function_equals_eager_and_is_compiled[handlers]",
        "test_example_uses_the_repair_and_equals_eager[backprop]",
        "test_nested_region_that_reads_what_the_call_replaces",
        "test_other_names_and_other_objects_cost_no_variant",
        "test_arithmetic_on_a_changing_number_is_pythons[*-float]",
        "test_is_one_graph[between_hoisted_draws]",
        "test_a_hook_whose_variables_stay_is_in_the_graph",
        "test_a_restructured_branch_has_a_backward",
    ),
    "nothing is assumed inside a checkpoint, and restructure declines more": (
        TORCH < (2, 10),
        "test_checkpoint_inside_the_program",
        "test_branch_that_keeps_flipping_is_restructured",
        "test_removes_its_cause_and_equals_eager[restructure]",
        "test_changes_nothing_the_second_time[restructure]",
        "test_a_pair_*restructure*",
        "test_an_attribute_may_be_stored_from_a_variable_of_its_name",
    ),
    "a Python float that changes costs more variants": (
        TORCH < (2, 10),
        "test_draws_of_every_kind_keep_their_order",
        "test_one_toss_is_two_variants",
        "test_a_toss_in_each_layer_shares_the_layers_code",
        "test_a_toss_that_never_comes_up_is_no_obstacle",
        "test_a_schedule_is_not_compiled_for_each_step",
        "test_a_models_own_dice[uniform]",
        "test_listed_numbers_are_compared_with_sizes_and_changing_floats",
        "test_example_uses_the_repair_and_equals_eager[hoist]",
        "test_a_miss_takes_the_seed_back*",
        "test_failed_guards_take_the_seed_back*",
        "test_a_patched_function_is_called[True]",
    ),
    "sdpa_kernel splits the program, and a region under a checkpoint cannot be replayed": (
        TORCH < (2, 10),
        "test_a_recomputation_leaves_no_block_open[False]",
    ),
    "Dynamo traces less of hooks, methods and marked sizes": (
        TORCH < (2, 10),
        "test_the_switches_are_put_back[grad-*]",
        "test_the_switches_are_put_back[attention kernel-*]",
        "test_a_hook_is_given_a_module_that_was_listed[named_*",
        "test_a_loop_compiles_once[method-*",
        "test_two_objects_that[list, *",
        "test_names_keep_their_order",
        "test_a_bad_argument_raises_as_in_eager[categorical]",
        "test_a_result_that_the_loss_stops_using[Averaging-vmap]",
        "test_grad_cam_by_a_forward_hook",
        "test_an_attribute_that_comes_and_goes*",
        "test_changes_that_do_not_matter_cost_nothing",
        "test_marked_sizes_compile[mark_unbacked-True]",
    ),
    "another repair answers, or its finding has no line": (
        TORCH < (2, 10),
        "test_loop_over_the_experts_hit",
        "test_split_function_equals_eager_and_is_compiled[closures]",
        "test_removes_its_cause_and_equals_eager[unwrap]",
        "test_can_be_undone[generalize]",
        "test_a_line_that_uses_up_the_variants_is_left_to_python",
        "test_wrong_shape_rule_costs_a_recompile",
        "test_a_fence_keeps_a_tensor_alive_while_its_address_is_held",
    ),
}
REASONS = {name: reason for reason, (applies, *names) in LIMITS.items() if applies for name in names}
COMPARING = {"assert_same", "assert_close"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        patterns = (name for name in REASONS if re.fullmatch(re.escape(name).replace(r"\*", ".*"), item.name))
        if (name := next(patterns, None)) is None or any(
            f.name in COMPARING or "src/torchweld/" in f.filename for f in frames
        ):
            raise
        pytest.xfail(REASONS[name])


@pytest.fixture(autouse=TORCH < (2, 6))
def fresh_aot_eager():
    """This release wraps the backend's compiler once more for each graph, until Python's stack runs out."""
    from torch._dynamo.backends.debugging import aot_eager

    aot_eager.kwargs.pop("bw_compiler", None)
