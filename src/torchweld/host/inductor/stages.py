"""The stages of torch's compiler, and the parts of it that can be switched off."""

from dataclasses import dataclass
from typing import Any

from torchweld.host.backends import has_setting
from torchweld.host.inductor.attempts import chain, frames

EARLY_STAGES = {"aot_eager": "AOTAutograd", "aot_eager_decomp_partition": "a decomposition or the partitioner"}
"""Debug backends that stop before code generation, so that they compile in a fraction of the time."""

ALWAYS = {
    # A backward that is compiled on first use would fail inside the user's loss.backward().
    "functorch.force_non_lazy_backward_lowering": True,
}
EAGERS_ROUNDING = {"inductor.emulate_precision_casts": True}
STORE_WHAT_IS_GATHERED = {"inductor.realize_reads_threshold": 2}
WITHOUT_AUTOGRAD_CACHE = {"functorch.enable_autograd_cache": False, "functorch.enable_remote_autograd_cache": False}
WITHOUT_GRAPH_CACHES = {
    "inductor.fx_graph_cache": False,
    "inductor.fx_graph_remote_cache": False,
    **WITHOUT_AUTOGRAD_CACHE,
}


@dataclass(frozen=True)
class CompilerSwitch:
    setting: str
    value: Any
    stage: str

    def __str__(self) -> str:
        return f"{self.setting.partition('.')[2]}={self.value}"


_PASS, _FUSION, _LAYOUT, _CODE = "a graph pass", "a fusion", "memory planning", "code generation"
# Those that cost the least speed come first.
_SWITCHES = (
    CompilerSwitch("inductor.fx_graph_cache", False, "the compile cache"),
    CompilerSwitch("inductor.joint_graph_constant_folding", False, _PASS),
    CompilerSwitch("inductor.split_cat_fx_passes", False, _PASS),
    CompilerSwitch("inductor.reorder_for_locality", False, _PASS),
    CompilerSwitch("functorch.cse", False, _PASS),
    CompilerSwitch("inductor.pattern_matcher", False, _PASS),
    CompilerSwitch("inductor.comprehensive_padding", False, _LAYOUT),
    CompilerSwitch("inductor.layout_optimization", False, _LAYOUT),
    CompilerSwitch("inductor.inplace_buffers", False, _LAYOUT),
    CompilerSwitch("inductor.allow_buffer_reuse", False, _LAYOUT),
    CompilerSwitch("inductor.use_pre_grad_passes", False, _PASS),
    CompilerSwitch("inductor.use_joint_graph_passes", False, _PASS),
    CompilerSwitch("inductor.use_post_grad_passes", False, _PASS),
    CompilerSwitch("inductor.split_reductions", False, _CODE),
    CompilerSwitch("inductor.epilogue_fusion", False, _FUSION),
    CompilerSwitch("inductor.triton.cudagraphs", False, "CUDA graphs"),
    CompilerSwitch("inductor.max_fusion_size", 1, _FUSION),
    CompilerSwitch("inductor.cpp.simdlen", 1, _CODE),
)

_STAGE_OF_FILE = (
    ("_inductor/scheduler", _FUSION),
    ("_inductor/codegen", _CODE),
    ("_inductor/lowering", "a lowering"),
    ("_inductor/fx_passes", _PASS),
    ("_inductor/pattern_matcher", _PASS),
)
_STAGE_OF_ERROR = {"LoweringException": "a lowering", "CppCompileError": _CODE, "CompilationError": _CODE}


def switches() -> dict[str, CompilerSwitch]:
    """Those that this release of torch has, by the name that a plan records."""
    return {switch.setting: switch for switch in _SWITCHES if has_setting(switch.setting)}


def stage_of_crash(error: BaseException) -> str | None:
    for link in chain(error):
        if type(link).__name__ in _STAGE_OF_ERROR:
            return _STAGE_OF_ERROR[type(link).__name__]
    raised_in = [(frame.filename.replace("\\", "/"), frame.name) for frame in frames(error)]
    if any("_inductor/scheduler" in file and "fuse" in function for file, function in raised_in):
        return _FUSION
    stages = (stage for file, _ in reversed(raised_in) for part, stage in _STAGE_OF_FILE if part in file)
    return next(stages, None)
