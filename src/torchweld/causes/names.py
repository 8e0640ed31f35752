"""The stable names of causes."""

from enum import Enum


class Cause(str, Enum):
    """Why torch.compile fails or slows down. The values appear in JSON and never change."""

    UNTRACEABLE_PYTHON = "untraceable-python"
    SIDE_EFFECT = "side-effect"
    LAZY_INITIALIZATION = "lazy-initialization"
    FOREIGN_FUNCTION = "foreign-function"
    MISSING_FAKE_KERNEL = "missing-fake-kernel"
    DATA_DEPENDENT_BRANCH = "data-dependent-branch"
    DATA_DEPENDENT_SHAPE = "data-dependent-shape"
    SCALAR_EXTRACTION = "scalar-extraction"
    TENSOR_SUBCLASS = "tensor-subclass"
    DYNAMIC_ATTRIBUTE = "dynamic-attribute"
    HOOK = "hook"
    ACTIVATION_CHECKPOINT = "activation-checkpoint"
    DISTRIBUTED = "distributed"
    TRITON_KERNEL = "triton-kernel"
    UNSUPPORTED_OP = "unsupported-op"
    RECOMPILE_SHAPE = "recompile-shape"
    RECOMPILE_PYTHON_VALUE = "recompile-python-value"
    DYNAMIC_SHAPE_FAILURE = "dynamic-shape-failure"
    BACKEND_CRASH = "backend-crash"
    WRONG_RESULT = "wrong-result"
    CUDAGRAPHS = "cudagraphs"
    TOOLCHAIN = "toolchain"
    HARDWARE_LIMIT = "hardware-limit"
    COMPILE_CACHE = "compile-cache"
    WRAPPER_MISUSE = "wrapper-misuse"
    NOT_A_COMPILE_BUG = "not-a-compile-bug"
    UNKNOWN = "unknown"

    def __str__(self) -> str:
        return self.value
