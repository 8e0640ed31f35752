"""Programs that go wrong under torch.compile. ``record.py`` runs them to make the corpus of logs.

The labels are model-labelled: the cause in the decorator, and the line to blame by ``# here``.
A program without that mark has no line to blame. With two, releases differ in which one they print.
"""

import copy
import ctypes
import inspect
import logging
import os
import tempfile
import threading
import time
import warnings

import scipy.special
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

PROGRAMS = {}
BREAK = ("fullgraph", "breaks")
RECOMPILE = ("plain", "recompiles")
CRASH = ("plain", "suppressed")
X = torch.arange(1.0, 5.0)


def program(cause, modes=BREAK):
    def register(function):
        PROGRAMS[function.__name__] = (function, cause, modes)
        return function

    return register


@program("data-dependent-branch", (*BREAK, "trace"))
def branch_on_sum(compile):
    def step(x):
        x = x + 1
        if x.sum() > 0:  # here
            return x.sin()
        return x.cos()

    compile(step)(X)


@program("data-dependent-branch")
def branch_in_submodule(compile):
    class Clamp(nn.Module):
        def forward(self, x):
            if torch.isinf(x).any():  # here
                x = x.clamp(-1, 1)
            return x

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.clamp = Clamp()

        def forward(self, x):
            return self.clamp(x * 2) + 1

    compile(Net())(X)


@program("data-dependent-branch")
def loop_until_small(compile):
    def shrink(x):
        while x.norm() > 1:  # here
            x = x / 2
        return x

    compile(shrink)(X)


@program("scalar-extraction", ("plain", "breaks", "trace"))
def item(compile):
    def scale(x):
        peak = x.max().item()  # here
        return x / peak

    compile(scale)(X)


@program("scalar-extraction")
def float_list(compile):
    def total(x):
        values = (x * 2).tolist()  # here
        return x + values[0]

    compile(total)(X)


@program("data-dependent-shape", ("breaks",))
def nonzero(compile):
    def positions(x):
        return (x > 2).nonzero() + 1  # here

    compile(positions)(X)


@program("data-dependent-shape", ("fullgraph",))
def size_of_selection(compile):
    torch._dynamo.config.capture_dynamic_output_shape_ops = True

    def mean_of_large(x):
        large = x[x > 2]
        if large.shape[0] > 1:  # here
            return large.mean()
        return x.mean()

    compile(mean_of_large)(X)


@program("side-effect", (*BREAK, "trace"))
def prints(compile):
    def step(x):
        x = x + 1
        print("step", x)  # here
        return x * 2

    compile(step)(X)


@program("side-effect")
def logs(compile):
    logger = logging.getLogger("model")

    def step(x):
        x = x + 1
        logger.info("halfway")  # here
        return x * 2

    compile(step)(X)


@program("side-effect")
def warns(compile):
    def step(x):
        x = x + 1
        warnings.warn("slow path", stacklevel=1)  # here
        return x * 2

    compile(step)(X)


@program("untraceable-python")
def clock(compile):
    def step(x):
        x = x + 1
        return x, time.perf_counter()  # here

    compile(step)(X)


@program("untraceable-python")
def lock(compile):
    guard = threading.Lock()

    def step(x):
        x = x + 1
        with guard:  # here
            return x * 2

    compile(step)(X)


@program("untraceable-python")
def frame_introspection(compile):
    def step(x):
        x = x + 1
        return x, inspect.currentframe().f_lineno  # here

    compile(step)(X)


@program("untraceable-python")
def disabled_helper(compile):
    helper = torch.compiler.disable(lambda x: x + 1)

    def step(x):
        return helper(x * 2) * 3  # here

    compile(step)(X)


@program("untraceable-python")
def process_id(compile):
    def step(x):
        x = x + 1
        return x + os.getpid()  # here

    compile(step)(X)


@program("foreign-function")
def ctypes_call(compile):
    absolute = ctypes.CDLL(None).abs

    def step(x):
        x = x + 1
        return x * absolute(-2)  # here

    compile(step)(X)


@program("foreign-function")
def scipy_ufunc(compile):
    erf = scipy.special.erf

    def step(x):
        values = (x + 1).numpy()
        return torch.from_numpy(erf(values))  # here

    compile(step)(X)


@program("foreign-function", (*BREAK, "trace"))
def pybind_call(compile):
    from scipy.spatial._distance_pybind import cdist_euclidean

    def step(x):
        points = (x + 1).reshape(2, 2).numpy()
        return cdist_euclidean(points, points)  # here

    compile(step)(X)


@program("missing-fake-kernel", ("fullgraph",))
def custom_op_without_fake(compile):
    @torch.library.custom_op("demo::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def step(x):
        return double(x + 1)  # here

    compile(step)(X)


@program("missing-fake-kernel")
def library_op_without_meta(compile):
    library = torch.library.Library("demo", "FRAGMENT")
    library.define("triple(Tensor x) -> Tensor")
    library.impl("triple", lambda x: x * 3, "CPU")

    def step(x):
        return torch.ops.demo.triple(x + 1)  # here

    compile(step)(X)


@program("lazy-initialization")
def parameter_on_first_call(compile):
    class Scale(nn.Module):
        def forward(self, x):
            x = x + 1
            if not self._parameters:
                self.scale = nn.Parameter(torch.ones_like(x))  # here
            return x * self.scale

    compile(Scale())(X)


@program("unsupported-op")
def lstm(compile):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.LSTM(4, 2)

        def forward(self, x):
            return self.rnn(x[None] + 1)[0]  # here

    compile(Net())(X)


@program("unsupported-op")
def backward_inside(compile):
    def step(x):
        loss = (x * x).sum()
        loss.backward()  # here
        return loss

    compile(step)(X.clone().requires_grad_())


@program("unsupported-op", ("fullgraph",))
def sparse_operand(compile):
    matrices = [torch.eye(4).to_sparse()]

    def step(x):
        return torch.sparse.mm(matrices[0], x[:, None] + 1)  # here

    compile(step)(X)


@program("hook")
def hook_on_intermediate(compile):
    class Recorder:
        def __call__(self, gradient):
            return gradient * 2

    note = Recorder()

    def step(x):
        y = x * 2
        y.register_hook(note)  # here
        return y + 1

    compile(step)(X.clone().requires_grad_())


@program("activation-checkpoint", ("fullgraph",))
def mutation_under_checkpoint(compile):
    outputs = []

    def block(x):
        outputs.append(x)  # here
        return x.sin()

    def step(x):
        return checkpoint(block, x + 1, use_reentrant=False)

    compile(step)(X.clone().requires_grad_())


@program("distributed")
def asynchronous_collective(compile):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def step(x):
        x = x + 1
        dist.all_reduce(x, async_op=True)  # here
        return x

    compile(step)(X)


@program("tensor-subclass", ("fullgraph",))
def subclass_construction(compile):
    class Packed(torch.Tensor):
        pass

    def step(x):
        return torch.Tensor._make_subclass(Packed, x + 1)  # here

    compile(step)(X)


@program("dynamic-attribute", ("fullgraph",))
def callable_getattr(compile):
    class Proxy:
        __getattr__ = {"scale": 2}.get

    settings = Proxy()

    def step(x):
        return x * settings.scale  # here

    compile(step)(X)


@program("recompile-shape", (*RECOMPILE, "fullgraph", "trace"))
def growing_length(compile):
    def step(x):  # here
        return x * 2

    compiled = compile(step, dynamic=False)
    for length in range(2, 13):
        compiled(torch.ones(length))


@program("recompile-shape", RECOMPILE)
def changing_stride(compile):
    def step(x):  # here
        return x * 2

    compiled = compile(step, dynamic=False)
    for stride in range(1, 12):
        compiled(torch.ones(64)[::stride][:4])


@program("recompile-python-value", (*RECOMPILE, "trace"))
def step_counter(compile):
    class Warmup(nn.Module):
        steps = 0

        def forward(self, x):  # here
            self.steps += 1
            return x * self.steps

    compiled = compile(Warmup())
    for _ in range(11):
        compiled(X)


@program("recompile-python-value", RECOMPILE)
def string_argument(compile):
    def step(x, name):  # here
        return x * len(name + "!")

    compiled = compile(step)
    for index in range(11):
        compiled(X, f"layer{index}")


@program("dynamic-shape-failure", ("plain",))
def marked_but_fixed(compile):
    def step(x):
        return x + torch.ones(4)  # here

    x = X.clone()
    torch._dynamo.mark_dynamic(x, 0)
    compile(step)(x)  # here


@program("not-a-compile-bug", (*CRASH, "fullgraph"))
def matmul_mismatch(compile):
    def project(x):
        return x[None] @ torch.ones(3, 3)  # here

    compile(project)(X)


@program("not-a-compile-bug", ("plain",))
def bad_view(compile):
    def split_heads(x):
        return x.view(3, -1)  # here

    compile(split_heads)(X)


@program("not-a-compile-bug", ("plain", "fullgraph"))
def misspelt_attribute(compile):
    class Net(nn.Module):
        def forward(self, x):
            return x * self.wieght  # here

    compile(Net())(X)


@program("not-a-compile-bug", ("plain",))
def never_compiled(compile):
    F.linear(X, torch.ones(3, 3))  # here


@program("backend-crash", (*CRASH, "trace"))
def broken_backend(compile):
    def backend(graph, inputs):
        return {}["convolution"]

    compile(lambda x: x + 1, backend=backend)(X)  # here


@program("backend-crash", ("plain",))
def broken_lowering(compile):
    from torch._inductor import lowering

    lowering.lowerings[torch.ops.aten.sin.default] = lambda x: x.missing_method()
    compile(lambda x: x.sin(), backend="inductor")(X)  # here


@program("toolchain", CRASH)
def no_compiler(compile):
    import torch._inductor.config

    torch._inductor.config.cpp.cxx = (None, "/usr/bin/absent-g++")
    compile(lambda x: x + 1, backend="inductor")(X)


@program("compile-cache", ("plain",))
def cache_under_a_file(compile):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = "/dev/null/torchinductor_user"
    compile(lambda x: x + 1, backend="inductor")(X)


@program("wrapper-misuse", ("plain",))
def checkpoint_of_wrapper(compile):
    saved = compile(nn.Linear(2, 2)).state_dict()
    nn.Linear(2, 2).load_state_dict(saved)  # here


@program("wrapper-misuse", ("plain",))
def indexed_wrapper(compile):
    compile(nn.Sequential(nn.ReLU()))[0]  # here


@program("wrong-result", ("plain",))
def miscompiled(compile):
    scales = [2.0]
    compiled = compile(lambda x: x * scales[0], backend=lambda graph, inputs: lambda x: (x,))
    torch.testing.assert_close(compiled(X), X * scales[0])  # here


@program("untraceable-python", ("fullgraph",))
def deep_copy(compile):
    def step(x):
        return copy.deepcopy(x + 1)  # here

    compile(step)(X)


@program("data-dependent-branch")
def equal_tensors(compile):
    def step(x):
        if torch.equal(x + 1, x):  # here
            return x
        return x * 2

    compile(step)(X)


@program("data-dependent-branch", ("fullgraph",))
def branch_on_item(compile):
    torch._dynamo.config.capture_scalar_outputs = True

    def step(x):
        count = x.long().sum().item()
        return x * 2 if count > 3 else x  # here

    compile(step)(X)


@program("data-dependent-branch")
def branch_under_no_grad(compile):
    def step(x):
        for _ in range(2):
            with torch.no_grad():
                x = x + 1 if x.mean() > 0 else x - 1  # here
        return x

    compile(step)(X)


@program("data-dependent-shape", ("breaks",))
def unique_values(compile):
    def step(x):
        return torch.unique(x + 1) * 2  # here

    compile(step)(X)


@program("scalar-extraction", ("breaks",))
def slice_by_tensor(compile):
    def step(x, length):
        return (x + 1)[:length]  # here

    compile(step)(X, torch.tensor(2))


@program("scalar-extraction", ("breaks",))
def int_of_tensor(compile):
    def step(x):
        return x * int((x + 1).sum())  # here

    compile(step)(X)


@program("side-effect", ("fullgraph",))
def writes_file(compile):
    def step(x):
        with open(os.devnull, "w") as sink:  # here
            sink.write("step")
        return x + 1

    compile(step)(X)


@program("side-effect", ("fullgraph",))
def writes_stdout(compile):
    import sys

    def step(x):
        sys.stdout.write("step")  # here
        return x + 1

    compile(step)(X)


@program("untraceable-python", ("fullgraph",))
def class_in_function(compile):
    def step(x):
        class Box:  # here
            value = x + 1

        return Box.value

    compile(step)(X)


@program("untraceable-python", ("fullgraph",))
def current_date(compile):
    import datetime

    def step(x):
        return x + datetime.datetime.now().second  # here

    compile(step)(X)


@program("untraceable-python", ("fullgraph",))
def queue_read(compile):
    import queue

    scales = queue.SimpleQueue()
    scales.put(2)

    def step(x):
        return x * scales.get()  # here

    compile(step)(X)


@program("foreign-function", ("fullgraph",))
def cython_call(compile):
    from scipy.special.cython_special import erf

    def step(x):
        return x * erf(0.5)  # here

    compile(step)(X)


@program("missing-fake-kernel", ("fullgraph",))
def op_that_reads_memory(compile):
    library = torch.library.Library("demo", "FRAGMENT")
    library.define("address(Tensor x) -> Tensor")
    library.impl("address", lambda x: torch.from_numpy(x.numpy() * 2), "CompositeImplicitAutograd")

    def step(x):
        return torch.ops.demo.address(x + 1)  # here

    compile(step)(X)


@program("unsupported-op", ("fullgraph",))
def resize_in_place(compile):
    def step(x):
        return (x + 1).resize_(2)  # here

    compile(step)(X)


@program("unsupported-op", ("fullgraph",))
def custom_jvp(compile):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

        @staticmethod
        def jvp(ctx, tangent):
            return tangent * 2

    def step(x):
        return Double.apply(x + 1)  # here

    compile(step)(X.clone().requires_grad_())


@program("hook", ("fullgraph",))
def module_backward_hook(compile):
    layer = nn.Linear(4, 4)
    layer.register_full_backward_hook(lambda module, inputs, outputs: None)

    def step(x):
        return layer(x + 1)  # here

    compile(step)(X.clone().requires_grad_())


@program("distributed", ("fullgraph",))
def barrier(compile):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def step(x):
        dist.barrier()  # here
        return x + 1

    compile(step)(X)


@program("tensor-subclass", ("fullgraph",))
def subclass_with_hidden_work(compile):
    class Timed(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            time.sleep(0)  # here
            return super().__torch_function__(function, types, args, kwargs or {})

    def step(x):
        return x.sin()  # here

    compile(step)(X.as_subclass(Timed))


@program("recompile-shape", RECOMPILE)
def changing_rank(compile):
    def step(x):  # here
        return x * 2

    compiled = compile(step)
    for rank in range(1, 12):
        compiled(torch.ones((1,) * rank))


@program("recompile-python-value", RECOMPILE)
def growing_list(compile):
    def step(parts):  # here
        return torch.cat(parts)

    compiled = compile(step)
    for length in range(1, 12):
        compiled([X.clone() for _ in range(length)])


@program("not-a-compile-bug", ("plain",))
def wrong_channels(compile):
    convolution = nn.Conv1d(3, 3, 1)

    def step(x):
        return convolution(x[None, None])  # here

    compile(step)(X)


@program("not-a-compile-bug", ("plain", "fullgraph"))
def raises_on_purpose(compile):
    def step(x):
        if x.dim() != 2:
            raise ValueError("expected a batch")  # here
        return x + 1

    compile(step)(X)


@program("not-a-compile-bug", ("plain",))
def bad_concatenation(compile):
    def step(x):
        return torch.cat([x[None], x[:, None]])  # here

    compile(step)(X)


@program("toolchain", ("plain",))
def missing_header(compile):
    os.environ["CPLUS_INCLUDE_PATH"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder = tempfile.mkdtemp()
    with open(f"{folder}/algorithm", "w") as header:
        header.write("#include <absent.h>\n")
    import torch._inductor.config

    torch._inductor.config.compile_threads = 1
    compile(lambda x: x + 1, backend="inductor")(X)


@program("wrapper-misuse", ("plain",))
def misspelt_mode(compile):
    compile(lambda x: x + 1, backend="inductor", mode="fastest")(X)  # here
