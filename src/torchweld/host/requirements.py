"""The private names, settings and patch points of torch that torchweld relies on, and whether this torch has them.

In a row, ``module:`` says where in ``torch`` the names after it live. ``a|b`` is a name that releases spell
differently. ``owner/name`` is a local variable or an instance's attribute, which the owner's code must mention.
"""

import inspect
import pkgutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import CodeType, FunctionType
from typing import Any, Literal

import torch

from torchweld.host.eager.warnings_scope import warnings_ignored

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
_OLDEST, _NEWEST = (2, 5), (2, 14)


@dataclass(frozen=True)
class Requirement:
    need: Literal["correctness", "speed"]
    """Without a row for correctness, all runs in eager. Without one for speed, only its purpose is lost."""
    purpose: str
    names: str
    since: tuple[int, int] = (0, 0)
    until: tuple[int, int] = (99, 0)
    loads_inductor: bool = False

    @property
    def applies(self) -> bool:
        return self.since <= _RELEASE <= self.until

    def paths(self) -> Iterator[list[str]]:
        """For each name, its spellings in full."""
        module = "torch"
        for word in self.names.split():
            if word.endswith(":"):
                module = f"torch.{word[:-1]}"
            else:
                yield [f"{module}.{spelling}" for spelling in word.split("|")]


# fmt: off
REQUIREMENTS = (
    Requirement("correctness", "calling a backend", """_TorchCompileInductorWrapper _TorchCompileWrapper
        _guards: tracing TracingContext.get TracingContext.try_get _dynamo.exc: RestartAnalysis SkipFrame
        _subclasses.fake_tensor: FakeTensor FakeTensorMode is_fake _dynamo.utils: counters
        _functorch.config: fake_tensor_allow_unsafe_data_ptr_access"""),
    Requirement("correctness", "tracing one call", """_dynamo: optimize exc.ObservedException config.disable
        exc.Unsupported exc.UserError
        convert_frame._compile convert_frame.has_tensor_in_frame guards.CheckFunctionManager.id_ref
        eval_frame.OptimizedModule eval_frame.DisableContext eval_frame/_torchdynamo_disable
        eval_frame/_torchdynamo_orig_callable eval_frame.cached_backends _C._dynamo: eval_frame.set_eval_frame
        _tensor_str: _str PRINT_OPTS"""),
    Requirement("correctness", "the settings of every trace", """_dynamo.config: skip_nnmodule_hook_guards
        skip_fsdp_guards use_numpy_random_stream optimize_ddp suppress_errors reorderable_logging_functions"""),
    Requirement("correctness", "keeping log messages",
        "_dynamo.config: ignore_logging_functions|ignore_logger_methods", since=(2, 6)),
    Requirement("correctness", "following a counter", "_dynamo.config: computed_lazy_constant_max_nodes",
        since=(2, 14)),
    Requirement("correctness", "following a trace", """_dynamo.symbolic_convert: InliningInstructionTranslator.__init__
        InstructionTranslatorBase.step InstructionTranslatorBase.call_function InstructionTranslatorBase._load_attr
        InstructionTranslatorBase/strict_checks_fn _dynamo.side_effects: SideEffects.check_allowed_side_effect
        _dynamo.output_graph: SubgraphTracer.create_node SubgraphTracer.create_proxy
        _dynamo.variables: BuiltinVariable._call_min_max_binary builder.VariableBuilder._wrap
        builder.get_static_address_type fx.experimental.symbolic_shapes: ShapeEnv.evaluate_expr"""),
    Requirement("correctness", "reading and making traced values", """_dynamo.utils: get_fake_value set_example_value
        _dynamo.source: AttrSource GetItemSource LocalSource RandomValueSource _dynamo.variables: BaseListVariable
        ConstDictVariable.call_method ConstantVariable.create ListVariable NestedUserFunctionVariable RandomVariable
        TensorVariable TorchInGraphFunctionVariable TupleVariable UserDefinedClassVariable UserDefinedObjectVariable
        base.VariableTracker builder.SourcelessBuilder.create builder.wrap_fx_proxy functions.TritonKernelVariable
        lazy.LazyVariableTracker/_cache misc.StringFormatVariable.create tensor.NumpyNdarrayVariable
        tensor.SymNodeVariable user_defined.UserDefinedObjectVariable"""),
    Requirement("correctness", "leaving lazy modules to eager", """_dynamo.variables.nn_module.initialize_lazy_module
        nn.modules.lazy.LazyModuleMixin/_initialize_hook"""),
    Requirement("correctness", "keeping a deque's bound", """_dynamo: side_effects.SideEffects.mutation
        variables.lists.DequeVariable.modified variables.BuiltinVariable.call_function
        guards.GuardBuilder.CONSTANT_MATCH"""),
    Requirement("correctness", "keeping the bound of a deque's subclass",
        "_dynamo.variables: UserDefinedDequeVariable UserDefinedDequeVariable/_base_vt", since=(2, 14)),
    Requirement("correctness", "keeping an OrderedDict's order", """_dynamo: output_graph/guard_on_key_order
        guards.GuardBuilder.add_python_lambda_leaf_guard_to_root"""),
    Requirement("correctness", "guarding an object's names", """_dynamo.guards.GuardBuilder.DICT_CONTAINS
        _dynamo.variables.dicts: SideEffectsProxyDict.__contains__ SideEffectsProxyDict.__iter__
        SideEffectsProxyDict._maybe_unwrap_key SideEffectsProxyDict.side_effects_table
        SideEffectsProxyDict.get_example_value_dict""", since=(2, 13)),
    Requirement("correctness", "guarding a class in a closure", "_dynamo.variables.builder.is_from_closure_source",
        since=(2, 11)),
    Requirement("correctness", "keeping the checks of distributions", """_dynamo.eval_frame: TorchPatcher.patch
        TorchPatcher.patch.cache_info distributions: Distribution.set_default_validate_args"""),
    Requirement("correctness", "finding a function's globals", """_dynamo: source.GlobalSource
        source.DictGetItemSource|source.GetItemSource output_graph.OutputGraph.install_global_by_id
        symbolic_convert.InliningInstructionTranslator.get_globals_source_and_value"""),
    Requirement("correctness", "importing a module anew", "_dynamo.symbolic_convert._import_module", since=(2, 7)),
    Requirement("correctness", "adding guards", """_dynamo.guards: install_guard _get_closure_vars|CLOSURE_VARS
        GuardBuilder.HASATTR GuardBuilder.ID_MATCH GuardBuilder.TYPE_MATCH GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT
        _dynamo.variables: ConstDictVariable.getitem_const_raise_exception_if_absent"""),
    Requirement("correctness", "guarding each weight", "_C._dynamo.guards: GuardManager.dict_getitem_manager",
        until=(2, 6)),
    Requirement("correctness", "guarding each weight by a setting",
        "_dynamo.config: skip_tensor_guards_with_matching_dict_tags", since=(2, 7), until=(2, 12)),
    Requirement("correctness", "undoing a guard that raises",
        "_C: _get_torch_function_state _set_torch_function_state _TorchFunctionState.ENABLED", since=(2, 6)),
    Requirement("correctness", "reading graphs", """_check _higher_order_ops.while_loop.while_loop
        _ops: HigherOrderOperator OpOverload/_schema OpOverload/_op OpOverloadPacket._schemas _higher_order_ops
        utils: _pytree.TreeSpec _pytree.tree_flatten _pytree.tree_map
        _pytree.tree_unflatten _sympy.interp.sympy_interp
        _sympy.reference.PythonReferenceAnalysis fx: _lazy_graph_module._LazyGraphModule node._get_qualified_name
        experimental.sym_node.SymNode/_expr"""),
    Requirement("correctness", "finding a traced hook", "_dynamo.external_utils._ApplyBackwardHook",
        since=(2, 11), until=(2, 11)),
    Requirement("correctness", "knowing which facts torch asserts",
        "fx.experimental.symbolic_shapes: _has_uninterpretable_sympy_function"),
    Requirement("correctness", "seeing modes and transforms", """autograd.forward_ad._current_level
        autograd._profiler_enabled fx._symbolic_trace: is_fx_symbolic_tracing|is_fx_tracing _C: _is_tracing
        _len_torch_dispatch_stack _is_torch_function_enabled _disabled_torch_function_impl
        _C._functorch: get_interpreter_stack peek_interpreter_stack _vmap_decrement_nesting _grad_decrement_nesting
        _jvp_decrement_nesting _func_decrement_nesting"""),
    Requirement("correctness", "closing a graph's blocks", """_C: _InferenceMode _exit_dual_level _is_fwd_grad_enabled
        _set_fwd_grad_enabled _set_deterministic_algorithms
        _C._functorch: get_inplace_requires_grad_allowed set_inplace_requires_grad_allowed _C._autograd:
        _saved_tensors_hooks_get_disabled_error_message _saved_tensors_hooks_enable _saved_tensors_hooks_disable"""),
    Requirement("correctness", "keeping the choice of attention kernels", """_C: _get_flash_sdp_enabled
        _set_sdp_use_flash _get_mem_efficient_sdp_enabled _set_sdp_use_mem_efficient _get_math_sdp_enabled
        _set_sdp_use_math _get_cudnn_sdp_enabled _set_sdp_use_cudnn"""),
    Requirement("correctness", "keeping the order of attention kernels", """_C: _get_sdp_priority_order
        _set_sdp_priority_order""", since=(2, 7)),
    Requirement("correctness", "switching modes", """_C: DisableTorchFunction DisableTorchFunctionSubclass DispatchKey
        _AutoDispatchBelowAutograd _DisableAutocast _SetExcludeDispatchKeyGuard _parse_dispatch_key _set_grad_enabled
        _dispatch_tls_is_dispatch_key_excluded utils._python_dispatch: TorchDispatchMode _disable_current_modes"""),
    Requirement("correctness", "obeying a stance", """_dynamo.eval_frame: _stance.stance _stance.backend
        _stance.skip_guard_eval_unsafe _callback_from_stance _is_skip_guard_eval_unsafe_stance""", since=(2, 6)),
    Requirement("correctness", "seeing module hooks", """nn: Module._call_impl Module._compiled_call_impl
        Module/_forward_hooks Module/_forward_pre_hooks Module/_backward_hooks Module/_backward_pre_hooks
        nn.modules.module: _global_forward_hooks _global_forward_pre_hooks _global_backward_hooks
        _global_backward_pre_hooks"""),
    Requirement("correctness", "reading tensors", """_is_functional_tensor UntypedStorage._cdata
        utils._python_dispatch.is_traceable_wrapper_subclass _C: TensorBase _has_storage
        _autograd._unsafe_set_version_counter Tensor: _base _version _indices _values _view_func _backward_hooks
        _post_accumulate_grad_hooks"""),
    Requirement("correctness", "following a backward", """autograd: _is_checkpoint_valid function/_backward_cls
        Variable._execution_engine.queue_callback _C: _current_autograd_node _current_graph_task_id
        _autograd._get_current_graph_task_keep_graph _autograd._saved_tensors_hooks_is_enabled
        _FunctionBase._raw_saved_tensors _FunctionBase._register_hook_dict"""),
    Requirement("correctness", "seeing saved tensors", "_C._autograd._top_saved_tensors_default_hooks", since=(2, 10)),
    Requirement("correctness", "finding checkpoints", """utils.checkpoint: _StopRecomputationError
        checkpoint/gen|_checkpoint_impl/gen _checkpoint_hook/unpack_hook _checkpoint_hook/frame _checkpoint_hook/gid
        _checkpoint_without_reentrant_generator/new_frame|_checkpoint_without_reentrant_generator_impl/new_frame"""),
    Requirement("correctness", "retaining a compiled backward", """_functorch.aot_autograd _functorch._aot_autograd:
        graph_compile.collect_bw_donated_buffer_idxs|jit_compile_runtime_wrappers.collect_bw_donated_buffer_idxs
        runtime_wrappers/CompiledFunction"""),
    Requirement("correctness", "compiling a backward at once", "_functorch.config: force_non_lazy_backward_lowering",
        since=(2, 10)),
    Requirement("correctness", "eager's numbers from Inductor", """_inductor.config: fallback_random fx_graph_cache
        emulate_precision_casts fx_graph_remote_cache _functorch.config: enable_autograd_cache"""),
    Requirement("correctness", "bypassing a cache", "_functorch.config: enable_remote_autograd_cache", since=(2, 6)),
    Requirement("correctness", "stepping CUDA graphs", "_dynamo.mutation_guard: GenerationTracker.generation"),
    Requirement("correctness", "reading the trees of CUDA graphs", """_inductor.cudagraph_trees: get_obj local
        MarkStepBox.mark_step_counter TreeManagerContainer/tree_manager CUDAGraphTreeManager/current_node
        CUDAGraphNode.path_live_weakrefs""", loads_inductor=True),
    Requirement("correctness", "standing inside torch.compile",
        "_dynamo: eval_frame.skip_code convert_frame.ConvertFrameAssert/_export"),
    Requirement("correctness", "standing inside torch.compile with fullgraph", """_dynamo:
        convert_frame.CatchErrorsWrapper/_torchdynamo_orig_backend
        _C._dynamo: eval_frame.set_fullgraph_compiled_frame_count""", since=(2, 13)),
    Requirement("correctness", "obeying Dynamo's settings", """_dynamo: exc.RecompileError config.compiled_autograd
        config.error_on_recompile"""),
    Requirement("correctness", "obeying a recompile limit", """_dynamo: exc.FailOnRecompileLimitHit
        config.fail_on_recompile_limit_hit""", since=(2, 7)),
    Requirement("correctness", "using accelerators", """mps._get_default_mps_generator ops._c10d_functional
        nn.Module._replicate_for_data_parallel autograd.graph.Node._input_metadata"""),
    Requirement("speed", "saving only what a Triton kernel writes",
        "_higher_order_ops: triton_kernel_wrap.get_mutated_tensors", since=(2, 7)),
    Requirement("speed", "tracing what depends on data", """_dynamo.config: capture_scalar_outputs
        capture_dynamic_output_shape_ops fx.experimental.symbolic_shapes: compute_unbacked_bindings"""),
    Requirement("speed", "tracing more of Python", """_dynamo: trace_rules.check_file
        symbolic_convert.InstructionTranslatorBase.exception_handler variables.user_defined.is_standard_setattr
        side_effects.SideEffects.cls_supports_mutation_side_effects variables.builder.VariableBuilder.wrap_module"""),
    Requirement("speed", "fewer recompiles", """_dynamo.config: automatic_dynamic_shapes assume_static_by_default
        specialize_float recompile_limit|cache_size_limit _dynamo.variables.builder: _automatic_dynamic
        _dynamo: decorators/_dynamo_static_indices"""),
    Requirement("speed", "serving a batch of one", """_subclasses.fake_tensor.FakeTensorMode.dispatch
        fx.experimental.symbolic_shapes: ShapeEnv.create_symbol
        ShapeEnv._default_value_range ShapeEnv._maybe_evaluate_static ShapeEnv.evaluate_expr/fallback_value""",
        since=(2, 13)),
    Requirement("speed", "carrying compiled code", """_functorch: config.bundled_autograd_cache
        config.force_autograd_cache aot_autograd.should_use_local_autograd_cache _functorch._aot_autograd:
        aot_autograd_result.deserialize_bundled_cache_entry autograd_cache.AOTAutogradCacheArtifact.type
        autograd_cache.should_use_local_autograd_cache autograd_cache.autograd_cache_key
        autograd_cache.AOTAutogradCache.save compiler: _cache.CacheArtifactManager.record_artifact _C:
        _dynamo.guards._torchinductor_pyobject_tensor_data_ptr _dynamo: utils.chromium_event_timed
        output_graph.OutputGraphCommon guards.get_verbose_code_part guards.convert_to_concrete_values
        guards.CheckFunctionManager.build_guards _guards:
        CompileContext CompileId compile_context Guard.sort_key log.error log.exception library: _impls _library:
        custom_ops.OPDEFS.get custom_ops.CustomOpDef/_init_fn simple_registry.singleton.find _subclasses:
        fake_tensor.in_kernel_invocation_manager meta_utils.MetaConverter._backward_error utils:
        _sympy.printers.PythonPrinter _config_module.ConfigModule._get_dict _dynamo.guards: GuardBuilder.SHAPE_ENV
        GuardBuilder.TENSOR_MATCH GuardBuilder.NOT_NONE_MATCH _dynamo: decorators/_dynamo_marked_constant nn:
        Parameter/_is_param fx: _graph_pickler.patch_pytree_map_over_slice _ops: OpOverload/_overloadname
        OpOverloadPacket/_qualified_op_name""", since=(2, 13)),
    Requirement("speed", "keeping traces apart", """_dynamo: pgo._CODE_STATE utils.get_metrics_context
        symbolic_convert.TensorifyState.force_specializations""", since=(2, 6)),
    Requirement("speed", "tracing recurrent layers and strides in a backward",
        "_dynamo.config: allow_rnn _autograd_backward_strict_mode_banned_ops"),
    Requirement("speed", "tracing state under a checkpoint",
        "_dynamo.config: skip_fwd_side_effects_in_bwd_under_checkpoint", since=(2, 10)),
    Requirement("speed", "tracing autograd calls", "_dynamo.config: trace_autograd_ops", since=(2, 13)),
    Requirement("correctness", "following a Function's rules",
        "_dynamo.variables: AutogradFunctionVariable.call_apply"),
    Requirement("correctness", "filling Dynamo's gaps", """_efficientzerotensor _prims_common.infer_size
        _C.DispatchKey.ZeroTensor _ops.OpOverload/_dispatch_cache _dynamo.variables.TorchCtxManagerClassVariable
        ops.aten._reshape_alias.default"""),
    Requirement("speed", "tracing jagged tensors", """fx.experimental.symbolic_shapes.ShapeEnv.produce_guards_verbose
        nested._internal.nested_tensor: NestedTensor/_ragged_idx NestedTensor._maybe_min_seqlen
        NestedTensor._maybe_max_seqlen""", since=(2, 7)),
    Requirement("correctness", "following writes to tensors", """_foreach_copy_ _foreach_norm _amp_update_scale_
        _amp_foreach_non_finite_check_and_unscale_ optim.optimizer._get_value _dynamo.variables:
        TensorVariable.call_method"""),
    Requirement("speed", "tracing a training step", """amp.grad_scaler:
        _refresh_per_optimizer_state _dynamo: mark_static_address trace_rules.lookup side_effects.SideEffects.store_attr
        config.trace_autograd_ops symbolic_convert.InstructionTranslator.current_tx variables.UserFunctionVariable
        output_graph.OutputGraph/leaf_var_creation_order output_graph.OutputGraph/autograd_grad_consumed_grad_fns
        output_graph.OutputGraph/input_source_to_var
        _dynamo.variables: TensorVariable.var_getattr|TensorVariable.tp_getattro_impl""", since=(2, 13)),
    Requirement("speed", "printing a number that changes",
        "_dynamo: symbolic_convert.InstructionTranslatorBase._format_value variables.misc.NullVariable", since=(2, 7)),
    Requirement("speed", "quicker guards", "_C._dynamo.guards: dict_version _guards: Guard.create"),
    Requirement("speed", "quicker traces", """_dynamo: guards.profile_guard_manager symbolic_convert.get_funcname
        config.side_effect_replay_policy config.record_runtime_overhead""", since=(2, 10)),
    Requirement("speed", "watching higher-order operators",
        "utils._python_dispatch: TorchDispatchMode.supports_higher_order_operators", since=(2, 10)),
    Requirement("speed", "telling which gradients a backward wants", "autograd.graph: _engine_run_backward"),
    Requirement("speed", "overlapping with DDP", "nn.parallel: DistributedDataParallel._active_ddp_module"),
    Requirement("speed", "counting operators", """autograd: _enable_profiler_legacy _disable_profiler_legacy
        _C._profiler: ProfilerConfig ProfilerState.CPU _ExperimentalConfig"""),
    Requirement("speed", "switching off a faulty part of Inductor", """_functorch.config: cse _inductor.config:
        allow_buffer_reuse comprehensive_padding epilogue_fusion inplace_buffers joint_graph_constant_folding
        layout_optimization max_fusion_size pattern_matcher reorder_for_locality split_cat_fx_passes split_reductions
        cpp.cxx cpp.simdlen triton.cudagraphs"""),
    Requirement("speed", "switching off Inductor's passes",
        "_inductor.config: use_pre_grad_passes use_joint_graph_passes use_post_grad_passes", since=(2, 10)),
    Requirement("speed", "tuning Inductor", "_inductor.config: freezing realize_reads_threshold"),
    Requirement("speed", "multiplying with oneDNN", """_inductor: custom_graph_pass.CustomGraphPass
        config.post_grad_custom_post_pass ops.mkldnn: _linear_pointwise.default""", since=(2, 10), loads_inductor=True),
    Requirement("speed", "caching control flow", """_inductor.config: unsafe_marked_cacheable_functions
        _functorch._aot_autograd: autograd_cache.check_node_safe""", since=(2, 10), loads_inductor=True),
    Requirement("speed", "building kernels together", """_inductor: config.compile_threads codecache.write_atomic
        async_compile.AsyncCompile.wait async_compile.AsyncCompile.cpp_pybinding runtime.runtime_utils.cache_dir
        _inductor.codecache.CppPythonBindingsCodeCache: load_async load_pybinding load_pybinding_async""",
        loads_inductor=True),
    Requirement("speed", "loading code without the compiler",
        """_inductor: select_algorithm.extern_kernels codecache._reload_python_module codecache.PyCodeCache.write
        codecache.FxGraphCache.cache_hit_post_compile decomposition.select_decomp_table debug""",
        since=(2, 13), loads_inductor=True),
    Requirement("speed", "sharing a precompiled header", "_inductor.codecache: _precompile_header",
        since=(2, 10), loads_inductor=True),
    Requirement("speed", "leaving a damaged cache", "_inductor.codecache: CppCodeCache.cache cache_dir get_lock_dir",
        loads_inductor=True),
    Requirement("speed", "stopping endless algebra", """_inductor.sizevars: SizeVarAllocator._simplify_with_ranges
        fx.experimental.symbolic_shapes: ShapeEnv._maybe_evaluate_static""", loads_inductor=True),
)
# fmt: on


def _words_in(found: Any) -> set[str]:
    """The variables, attributes and inner functions that a function, a class or a module's own code mentions."""
    if isinstance(found, CodeType):
        own = {found.co_name, *found.co_names, *found.co_varnames, *found.co_cellvars}
        return own.union(*(_words_in(inner) for inner in found.co_consts if isinstance(inner, CodeType)))
    if inspect.isclass(found) or inspect.ismodule(found):
        kinds = (FunctionType, type) if inspect.ismodule(found) else (FunctionType, staticmethod)
        return set().union(*(_words_in(part) for part in vars(found).values() if issubclass(type(part), kinds)))
    code = getattr(inspect.unwrap(getattr(found, "__func__", found)), "__code__", None)
    return set() if code is None else _words_in(code)


def _exists(path: str) -> bool:
    path, _, word = path.partition("/")
    module, is_setting, setting = path.partition(".config.")
    try:
        if is_setting:
            # Reading a deprecated setting would warn.
            return setting in vars(pkgutil.resolve_name(f"{module}.config"))["_config"]
        found = pkgutil.resolve_name(path)
    except Exception:
        return False
    return not word or word in _words_in(found)


@cache
def missing(row: Requirement) -> list[str]:
    if not row.applies:
        return []
    # Some of torch's modules warn as they load, and the program may have made warnings errors.
    with warnings_ignored():
        return [spellings[0] for spellings in row.paths() if not any(map(_exists, spellings))]


def can(purpose: str) -> bool:
    """Whether this release has the row for a feature."""
    (row,) = (row for row in REQUIREMENTS if row.purpose == purpose)
    return row.applies and not missing(row)


def _lacks(need: str, with_inductor: bool) -> str | None:
    rows = [row for row in REQUIREMENTS if row.need == need and (with_inductor or not row.loads_inductor)]
    gaps = [f"{', '.join(missing(row))} for {row.purpose}" for row in rows if missing(row)]
    return f"torch {torch.__version__} lacks {' and '.join(gaps)}" if gaps else None


def why_unusable(with_cuda_graphs: bool = False) -> str | None:
    """The row for CUDA graphs would import all of Inductor, and so waits until they are asked for."""
    if lack := _lacks("correctness", with_cuda_graphs or "torch._inductor.cudagraph_trees" in sys.modules):
        return lack
    # A function may also keep its name and change its arguments. These run on every call, outside any search.
    try:
        from torchweld.host.dynamo.tracer import can_trace
        from torchweld.host.eager import modes

        modes.set_frame_hook(modes.set_frame_hook(None))
        for ask in (modes.wants_eager, modes.is_symbolic_tracing, modes.saves_elsewhere, can_trace):
            ask()
    except (ImportError, AttributeError, TypeError) as error:
        return f"torch {torch.__version__} has moved something that torchweld needs ({error})"
    return None


def what_is_lost(with_inductor: bool = False) -> str | None:
    """Missing rows for speed, and an untested release. Inductor is slow to import, so its rows wait until it is."""
    lack = _lacks("speed", with_inductor or "torch._inductor.compile_fx" in sys.modules)
    notes = [f"{lack}, which costs only speed"] if lack else []
    if not _OLDEST <= _RELEASE <= _NEWEST:
        notes.append(f"torchweld has not been tested with torch {torch.__version__}")
    return "; ".join(notes) or None
