import pytest

from torchweld.causes import Cause, classify, classify_guard, page


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("", "unknown"),
        ("the generator of my comparison", "unknown"),
        ("Graph break due to unsupported builtin fast_ops.fused. This function is either", "foreign-function"),
        ("Graph break due to unsupported builtin time.time. This function is either", "untraceable-python"),
        ("Dynamo does not know how to trace the builtin `_warnings.warn.`", "side-effect"),
        ("call_method SetVariable() add (UserDefinedObjectVariable(PackedParameter),) {}", "tensor-subclass"),
        ("Could not guard on data-dependent expression u0 > 1. (Size-like symbols: u0)", "data-dependent-shape"),
        ("Could not guard on data-dependent expression u0 > 1. (Size-like symbols: none)", "data-dependent-branch"),
        (
            "Failed running call_function lib.scale(*(FakeTensor(),)): Cannot access data pointer of Tensor",
            "missing-fake-kernel",
        ),
        ("torch.utils.checkpoint.CheckpointError: recomputed values differ", "activation-checkpoint"),
        ("Data-depen\ndent branch\ning", "data-dependent-branch"),
    ],
)
def test_wording(message, cause):
    assert classify(message) == cause


@pytest.mark.parametrize(
    "aside", ["Hint: a tensor subclass may help", 'from user code:\n  File "a.py"\n    Tensor.item(x)']
)
def test_hints_and_quoted_source_are_not_evidence(aside):
    assert (
        classify(f"Unsupported context manager\n  Explanation: cannot enter a lock.\n  {aside}") == "untraceable-python"
    )


@pytest.mark.parametrize(
    ("guard", "cause"),
    [
        ("tensor 'x' stride mismatch at index 0. expected 4, actual 8", "recompile-shape"),
        ("2 <= x.size()[0]", "recompile-shape"),
        ("___check_obj_id(fn, 1403)", "recompile-python-value"),
        ("Cache line invalidated because L['fn'] got deallocated", "recompile-python-value"),
        ("GLOBAL_STATE changed: grad_mode", "recompile-python-value"),
        ("step == 7  # y = x.size()[0] + step", "recompile-python-value"),
        ("Unable to find recompilation reasons", "unknown"),
    ],
)
def test_failed_guards(guard, cause):
    assert classify_guard(guard) == cause


def test_pages_are_found_by_name():
    assert page("hook") is page(Cause.HOOK)
    with pytest.raises(ValueError, match="hoook"):
        page("hoook")
