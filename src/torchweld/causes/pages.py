"""What each cause means, how to fix it by hand, and which repairs answer it."""

from dataclasses import dataclass

from torchweld.causes.finding import LEFT_TO_PYTHON
from torchweld.causes.names import Cause


@dataclass(frozen=True)
class Page:
    title: str
    meaning: str
    by_hand: str
    repairs: tuple[str, ...] = ()
    """The usual repairs, best first, for ``torchweld explain``. The search never reads this, so it need not be full."""

    @property
    def outlook(self) -> str:
        """Whether ``torchweld run`` repairs the cause, as a sentence."""
        if not self.repairs:
            return "`torchweld run` has no repair for this."
        if self.repairs == (LEFT_TO_PYTHON,):
            return "`torchweld run` keeps this part in plain Python and compiles the rest (fence)."
        return f"`torchweld run` tries {', then '.join(self.repairs)}, and keeps what agrees with eager."


def page(cause: Cause | str) -> Page:
    """The catalogue's entry for a cause or its name. Raises ``ValueError`` for any other name."""
    return _PAGES[Cause(cause)]


_PAGES = {
    Cause.UNTRACEABLE_PYTHON: Page(
        "Python that Dynamo cannot trace",
        "Dynamo has no model of something on this line, such as introspection, a lock, a clock or a function "
        "marked as skipped. It ends the graph there, or raises under `fullgraph=True`.",
        "If the result does not depend on a tensor's values, compute it before the compiled call and pass it in. "
        "Otherwise move it into a small function under `torch.compiler.disable`, outside any hot loop.",
        ("hoist", "fence"),
    ),
    Cause.SIDE_EFFECT: Page(
        "A side effect inside the graph",
        "The code prints, logs, warns or writes while it computes. A graph holds only tensor operations, "
        "so each effect splits it.",
        "Return the value and print it after the compiled call, or skip the effect with "
        "`if not torch.compiler.is_compiling():` if losing it is acceptable.",
        ("defer", "reseed", "fence"),
    ),
    Cause.LAZY_INITIALIZATION: Page(
        "Set-up on the first call",
        "The first call creates parameters, modules or caches. Dynamo cannot trace their construction, "
        "and later calls take another path.",
        "Call the model once in eager before compiling it, or move the set-up into `__init__`.",
        ("hoist", "fence"),
    ),
    Cause.FOREIGN_FUNCTION: Page(
        "A call into native code",
        "The code calls a C, C++ or CUDA extension that torch does not know as an operator. "
        "Dynamo cannot see what it does to its tensors, so the graph ends at each call.",
        "Wrap the call with `torch.library.custom_op` and describe its output with `register_fake`. "
        "A newer release of the extension may already do so.",
        ("seal", "fence"),
    ),
    Cause.MISSING_FAKE_KERNEL: Page(
        "An operator without a shape rule",
        "Tracing runs on tensors that have shapes but no data. This operator has no fake kernel to say what it "
        "returns, or has one that disagrees with the real kernel.",
        "Add one with `torch.library.register_fake`, and test it with `torch.library.opcheck`.",
        ("seal", "fence"),
    ),
    Cause.DATA_DEPENDENT_BRANCH: Page(
        "A branch on a tensor's value",
        "An `if`, `while` or `assert` depends on what a tensor holds. The value is unknown while tracing, "
        "so Dynamo cannot pick a path.",
        "Use `torch.where` when both sides are cheap and safe, and `torch.cond` when they are not. "
        "Move checks of the input out of the compiled function, or state them with `torch._check`.",
        ("assume", "restructure", "fence"),
    ),
    Cause.DATA_DEPENDENT_SHAPE: Page(
        "A shape that depends on data",
        "The size of a result depends on a tensor's values, as with `nonzero`, `unique` or a boolean mask. "
        "Either the operator ends the graph, or later code asks about a size that is unknown while tracing.",
        "Keep shapes fixed by masking with `torch.where` or padding. Otherwise set "
        "`torch._dynamo.config.capture_dynamic_output_shape_ops = True` and state what you know with `torch._check`.",
        ("configure", "assume", "restructure", "fence"),
    ),
    Cause.SCALAR_EXTRACTION: Page(
        "A tensor turned into a Python number",
        "`.item()`, `.tolist()`, `int()`, `bool()` or a slice bound reads a tensor's value into Python. "
        "That ends the graph, and on a GPU it also waits for the device.",
        "Keep the value as a tensor, or pass it in as a Python number. Otherwise set "
        "`torch._dynamo.config.capture_scalar_outputs = True`.",
        ("configure", "assume", "fence"),
    ),
    Cause.TENSOR_SUBCLASS: Page(
        "A tensor subclass that does not trace",
        "A subclass of `Tensor` or `Parameter`, often a quantized weight, behaves in a way that Dynamo cannot follow.",
        "Store plain tensors and keep the extra fields on the module, or give the subclass `__torch_dispatch__`, "
        "`__tensor_flatten__` and `__tensor_unflatten__`. Newer torch releases trace more subclasses.",
        ("unwrap", "fence"),
    ),
    Cause.DYNAMIC_ATTRIBUTE: Page(
        "Attributes made up at run time",
        "A class overrides `__getattr__`, `__getattribute__`, `__setattr__` or `__delattr__`, or changes its own "
        "shape during the call. Dynamo's model of the object then differs from the object.",
        "Read the attributes before the compiled call, or use plain attributes and properties. "
        "Put code that adds or deletes attributes under `torch.compiler.disable`.",
        ("unwrap", "fence"),
    ),
    Cause.HOOK: Page(
        "A hook that does not trace",
        "A backward hook on a module or on an intermediate tensor, or a hook registered during the call, "
        "cannot be placed in the graph.",
        "Register hooks before compiling, on parameters or inputs. Express a change of gradient as a "
        "`torch.autograd.Function`, or enable compiled autograd.",
        ("fence",),
    ),
    Cause.ACTIVATION_CHECKPOINT: Page(
        "Activation checkpointing",
        "A checkpointed function runs twice, so it must be one graph without side effects, "
        "and its second run must save the same tensors as its first.",
        "Move changes of Python state out of the checkpointed function. If the checkpoint is still reentrant, pass "
        "`use_reentrant=False`. Alternatively compile the block and put the checkpoint round the compiled block.",
        ("defer", "hoist", "fence"),
    ),
    Cause.DISTRIBUTED: Page(
        "Communication or a distributed wrapper",
        "A collective, or the code of DDP, FSDP or DTensor, cannot be traced in the form used here.",
        "Compile the blocks inside the wrapper and keep barriers, object and asynchronous collectives outside them. "
        "FSDP needs `use_orig_params=True`. If DDP's graph splitting fails, set "
        "`torch._dynamo.config.optimize_ddp = False`.",
        ("configure", "fence"),
    ),
    Cause.TRITON_KERNEL: Page(
        "A hand-written Triton kernel",
        "The compiler took over the launch of a Triton kernel and cannot reproduce it. A common reason is a "
        "symbolic size that reaches a `tl.constexpr` argument.",
        "Pass sizes that vary as ordinary arguments, or make them static with `dynamic=False`. "
        "To hide the launch from the compiler, wrap it with `torch.library.custom_op`.",
        ("seal", "fence"),
    ),
    Cause.UNSUPPORTED_OP: Page(
        "A torch feature that does not compile",
        "This part of torch works in eager but not in compiled code, at least by default: RNN modules, sparse "
        "tensors, `backward()` inside the call and a second backward pass are examples.",
        "Keep the call outside the compiled function, or use an equivalent that compiles. "
        "Newer torch releases capture more.",
        ("backprop", "configure", "seal", "fence"),
    ),
    Cause.RECOMPILE_SHAPE: Page(
        "Recompiles for each tensor layout",
        "A tensor arrives with a new size, stride, rank or dtype, and each one is compiled afresh. "
        "Past the recompile limit, new layouts run in eager.",
        "Mark the varying dimension with `torch._dynamo.mark_dynamic` or pass `dynamic=True`. For strides, call "
        "`.contiguous()` before the compiled function. Raising the limit only postpones the problem.",
        ("generalize",),
    ),
    Cause.RECOMPILE_PYTHON_VALUE: Page(
        "Recompiles for each Python value",
        "A Python value such as a step counter, a string, a list's length or an object's identity is a constant "
        "of the graph, and it keeps changing. Past the recompile limit, new values run in eager.",
        "Hold changing numbers in tensors, and do counting and look-ups outside the compiled function.",
        ("generalize",),
    ),
    Cause.DYNAMIC_SHAPE_FAILURE: Page(
        "Code that fails on a symbolic size",
        "A size was made symbolic, and then met code that needs a concrete integer or that fixes it to one value.",
        "Remove `mark_dynamic` from a dimension that the code fixes, or compile with `dynamic=False` "
        "and pad inputs to a few sizes.",
        ("configure", "contain", "fence"),
    ),
    Cause.BACKEND_CRASH: Page(
        "A crash in the compiler",
        "The compiler itself failed on this program. If the program runs in eager, that is a bug in torch or in the "
        "backend.",
        'Try the newest torch. Find the stage with `backend="eager"` and `backend="aot_eager"`, keep the operator at '
        "fault out with `torch.compiler.disable`, and report it with a small reproduction.",
        ("contain", "fence"),
    ),
    Cause.WRONG_RESULT: Page(
        "Compiled and eager results differ",
        "The compiled program computes something else than eager does. Small differences are rounding or another "
        "random stream; large ones come from a stale constant or a compiler bug.",
        "Compare both with a float64 run to rule out rounding, and set `fallback_random` to match random draws. "
        'Then find the stage with `backend="eager"` and `backend="aot_eager"`.',
        ("contain", "fence"),
    ),
    Cause.CUDAGRAPHS: Page(
        "CUDA graphs",
        '`mode="reduce-overhead"` and `mode="max-autotune"` replay a recording on fixed memory. Outputs are '
        "overwritten by the next call, and CPU tensors or mutated inputs prevent the recording.",
        "Clone outputs that you keep, and call `torch.compiler.cudagraph_mark_step_begin()` before each step. "
        'Keep every input on the GPU, or use `mode="max-autotune-no-cudagraphs"`.',
    ),
    Cause.TOOLCHAIN: Page(
        "A missing or mismatched tool",
        "Inductor builds code at run time, and a compiler, header, library or Triton is missing or does not fit. "
        "The model is not at fault.",
        "Run `torchweld doctor` on that machine. Linux needs g++ and Python's headers, macOS the command line tools, "
        "and Windows a Visual Studio developer prompt. A GPU needs the Triton release that matches torch "
        "(`triton-windows` on Windows).",
    ),
    Cause.HARDWARE_LIMIT: Page(
        "A limit of the device",
        "A kernel needs more memory, shared memory or a newer architecture than this device has, "
        "or Inductor generates no code for this kind of device.",
        "Use smaller batches, block sizes or `num_stages`, or a dtype that the device has: bfloat16 needs compute "
        "capability 8.0 and float8 needs 8.9. Triton does not run below 7.0.",
    ),
    Cause.COMPILE_CACHE: Page(
        "The compile cache",
        "The folder in which Inductor and Triton keep generated code is unwritable, full, damaged, "
        "or contended by several processes.",
        "Point `TORCHINDUCTOR_CACHE_DIR` and `TRITON_CACHE_DIR` at a new, short, local and writable path, "
        "one for each job.",
    ),
    Cause.WRAPPER_MISUSE: Page(
        "The compiled wrapper taken for the model",
        "`torch.compile` returns a wrapper whose `state_dict` keys start with `_orig_mod.` and which cannot be "
        "indexed, scripted or always pickled. An argument that `torch.compile` rejects also lands here.",
        "Save, load and inspect the original module, or compile in place with `model.compile()`. "
        "For a rejected argument, choose from the values that the message lists.",
    ),
    Cause.NOT_A_COMPILE_BUG: Page(
        "An error in the program itself",
        "An error of this kind usually comes from the program or a library that it calls, and is raised without "
        "compiling too. A run in eager settles it.",
        "Run once with `TORCHDYNAMO_DISABLE=1` to see the plain error, and fix that.",
    ),
    Cause.UNKNOWN: Page(
        "Not enough to go on",
        "The text does not show a known cause.",
        "Paste the whole output, from `Traceback` to the end of the `from user code:` section. "
        "If nothing is raised, run again with `TORCH_LOGS=graph_breaks,recompiles`, "
        "or set `TORCH_TRACE` to a folder and explain that folder.",
    ),
}
