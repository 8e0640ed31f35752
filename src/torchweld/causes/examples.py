"""For each cause, a program that shows it and the same program fixed by hand."""

import textwrap
from dataclasses import dataclass

from torchweld.causes.names import Cause


@dataclass(frozen=True)
class Example:
    failing: str
    fixed: str
    needs: str | None = None
    """What it takes to run, where a CPU alone cannot show the cause."""


def example_of(cause: Cause) -> Example | None:
    return _EXAMPLES.get(cause)


def _example(program: str, needs: str | None = None) -> Example:
    """Lines that start with ``-`` belong to the failing program only, and those with ``+`` to the fixed one."""
    lines = textwrap.dedent(program).removeprefix("\n").rstrip().splitlines()
    failing, fixed = ("\n".join(line[2:] for line in lines if not line.startswith(other)) for other in "+-")
    return Example(f"import torch\n{failing}", f"import torch\n{fixed}", needs)


_EXAMPLES = {
    Cause.UNTRACEABLE_PYTHON: _example("""
          import os

          @torch.compile(backend="eager", fullgraph=True)
        - def tag(x):
        -     return x + os.getpid()
        + def tag(x, process):
        +     return x + process

        - tag(torch.ones(3))
        + tag(torch.ones(3), os.getpid())
    """),
    Cause.SIDE_EFFECT: _example("""

          @torch.compile(backend="eager", fullgraph=True)
          def step(x):
              loss = x.square().mean()
        -     print(loss)
              return loss

        - step(torch.ones(3))
        + print(step(torch.ones(3)))
    """),
    Cause.LAZY_INITIALIZATION: _example("""

          class Scale(torch.nn.Module):
              def forward(self, x):
                  if not hasattr(self, "weight"):
                      self.weight = torch.nn.Parameter(torch.ones_like(x))
                  return x * self.weight

          model, x = Scale(), torch.ones(3)
        + model(x)
          torch.compile(model, backend="eager", fullgraph=True)(x)
    """),
    Cause.FOREIGN_FUNCTION: _example("""
          import ctypes

          move = ctypes.memmove

        + @torch.library.custom_op("manual::native_copy", mutates_args=())
          def native_copy(x: torch.Tensor) -> torch.Tensor:
              out = torch.empty_like(x)
              move(out.data_ptr(), x.data_ptr(), 12)
              return out

        + native_copy.register_fake(lambda x: torch.empty_like(x))
          torch.compile(lambda x: native_copy(x + 1), backend="eager", fullgraph=True)(torch.ones(3))
    """),
    Cause.MISSING_FAKE_KERNEL: _example("""

          @torch.library.custom_op("manual::double", mutates_args=())
          def double(x: torch.Tensor) -> torch.Tensor:
              return x * 2

        + double.register_fake(lambda x: torch.empty_like(x))
          torch.compile(lambda x: double(x), backend="eager", fullgraph=True)(torch.ones(3))
    """),
    Cause.DATA_DEPENDENT_BRANCH: _example("""

          @torch.compile(backend="eager", fullgraph=True)
          def flip(x):
        -     return x if x.sum() > 0 else -x
        +     return torch.where(x.sum() > 0, x, -x)

          flip(torch.ones(3))
    """),
    Cause.DATA_DEPENDENT_SHAPE: _example("""

          torch._dynamo.config.capture_dynamic_output_shape_ops = True

          @torch.compile(backend="eager", fullgraph=True)
          def positive_sum(x):
        -     positive = x[x > 0]
        -     return positive.sum() if len(positive) > 0 else x.new_zeros(())
        +     return torch.where(x > 0, x, 0).sum()

          positive_sum(torch.ones(3))
    """),
    Cause.SCALAR_EXTRACTION: _example("""

          @torch.compile(backend="eager", fullgraph=True)
          def centre(x):
        -     return x - sum(x.tolist()) / len(x)
        +     return x - x.mean()

          centre(torch.ones(3))
    """),
    Cause.TENSOR_SUBCLASS: _example("""

        - class Packed(torch.Tensor):
        -     @classmethod
        -     def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        -         return function(*(torch.ones(3) if isinstance(arg, cls) else arg for arg in args))
        -
          @torch.compile(backend="eager", fullgraph=True)
          def pack(x):
        -     return (x + 1).as_subclass(Packed)
        +     return (x + 1).to(torch.int8)

          pack(torch.ones(3))
    """),
    Cause.DYNAMIC_ATTRIBUTE: _example("""

          class Settings:
        -     __getattr__ = {"scale": 2}.get
        +     scale = 2

          settings = Settings()
          torch.compile(lambda x: x * settings.scale, backend="eager", fullgraph=True)(torch.ones(3))
    """),
    Cause.HOOK: _example("""

          layer, norms = torch.nn.Linear(3, 3), []
        - layer.register_full_backward_hook(lambda module, inputs, outputs: norms.append(outputs[0].norm()))
        + layer.weight.register_hook(lambda gradient: norms.append(gradient.norm()))

          step = torch.compile(lambda x: layer(x).sum(), backend="aot_eager", fullgraph=True)
          step(torch.ones(3, requires_grad=True)).backward()
    """),
    Cause.ACTIVATION_CHECKPOINT: _example("""
          from torch.utils.checkpoint import checkpoint

          inputs = []

          def block(x):
        -     inputs.append(x)
              return x.sin()

          @torch.compile(backend="aot_eager", fullgraph=True)
          def step(x):
        +     inputs.append(x)
              return checkpoint(block, x, use_reentrant=False)

          step(torch.ones(3, requires_grad=True))
    """),
    Cause.DISTRIBUTED: _example("""
          import torch.distributed as dist

          @torch.compile(backend="eager", fullgraph=True)
          def total(x):
        -     dist.all_reduce(x, async_op=True).wait()
        +     dist.all_reduce(x)
              return x + 1

          dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
          try:
              total(torch.ones(3))
          finally:
              dist.destroy_process_group()
    """),
    Cause.TRITON_KERNEL: _example("""
          import triton
          import triton.language as tl

          @triton.jit
          def fill(out, SIZE: tl.constexpr):
              tl.store(out + tl.arange(0, SIZE), 1.0)

        - @torch.compile(dynamic=True)
        + @torch.compile(dynamic=False)
          def ones(x):
              out = torch.empty_like(x)
              fill[(1,)](out, SIZE=x.numel())
              return out

          ones(torch.empty(64, device="cuda"))
    """, needs="a GPU, and a torch release that lets a symbolic size reach a constexpr"),
    Cause.UNSUPPORTED_OP: _example("""

          adjacency = [torch.eye(3).to_sparse()]
        + adjacency = [matrix.to_dense() for matrix in adjacency]

          torch.compile(lambda x: adjacency[0] @ x, backend="eager", fullgraph=True)(torch.ones(3, 3))
    """),
    Cause.RECOMPILE_SHAPE: _example("""

        - @torch.compile(backend="eager", fullgraph=True, dynamic=False)
        + @torch.compile(backend="eager", fullgraph=True, dynamic=True)
          def double(x):
              return x * 2

          for length in range(2, 12):
              double(torch.ones(length))
    """),
    Cause.RECOMPILE_PYTHON_VALUE: _example("""

          @torch.compile(backend="eager", fullgraph=True)
        - def scaled(x, name):
        -     return x * scales[name]
        + def scaled(x, scale):
        +     return x * scale

          scales = {f"layer{index}": torch.tensor(index) for index in range(10)}
          for name in scales:
        -     scaled(torch.ones(3), name)
        +     scaled(torch.ones(3), scales[name])
    """),
    Cause.DYNAMIC_SHAPE_FAILURE: _example("""

          x = torch.ones(4)
          torch._dynamo.mark_dynamic(x, 0)
        - torch.compile(lambda x: x + torch.ones(4), backend="eager")(x)
        + torch.compile(lambda x: x + torch.ones_like(x), backend="eager")(x)
    """),
    Cause.BACKEND_CRASH: _example("""

          def backend_without_sine(graph, inputs):
              assert all(node.target is not torch.sin for node in graph.graph.nodes)
              return graph.forward

        - sine = torch.sin
        + sine = torch.compiler.disable(lambda x: torch.sin(x))
          torch.compile(lambda x: sine(x + 1) * 2, backend=backend_without_sine)(torch.ones(3))
    """),
    Cause.WRONG_RESULT: _example("""

          settings = {"scale": 2}

        - @torch.compiler.assume_constant_result
          def scale():
              return settings["scale"]

          def step(x):
              return x * scale()

          compiled, x = torch.compile(step, backend="eager"), torch.ones(3)
          compiled(x)
          settings["scale"] = 3
          torch.testing.assert_close(compiled(x), step(x))
    """),
    Cause.CUDAGRAPHS: _example("""

          double = torch.compile(lambda x: x * 2, mode="reduce-overhead")
          x = torch.ones(3, device="cuda")
        - outputs = [double(x) for _ in range(4)]
        + outputs = [double(x).clone() for _ in range(4)]
          print(sum(outputs))
    """, needs="a GPU"),
    Cause.TOOLCHAIN: _example("""

        - options = {"cpp.cxx": ("compiler-that-is-not-installed",)}
        - torch.compile(lambda x: x + 1, options=options)(torch.ones(3))
        + # Until a compiler is installed, this backend needs none.
        + torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(3))
    """),
    Cause.HARDWARE_LIMIT: _example("""

        - dtype = torch.float8_e4m3fn
        + dtype = torch.float16
          torch.compile(lambda x: (x * 2).to(dtype))(torch.ones(3, device="cuda"))
    """, needs="a GPU below compute capability 8.9"),
    Cause.COMPILE_CACHE: _example("""
          import os
          import tempfile

        - os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(os.devnull, "torchinductor")
        + os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
          torch.compile(lambda x: x.t())(torch.ones(3, 3))
    """),
    Cause.WRAPPER_MISUSE: _example("""

          model = torch.nn.Linear(3, 3)
        - model = torch.compile(model, backend="eager")
        + model.compile(backend="eager")
          torch.nn.Linear(3, 3).load_state_dict(model.state_dict())
    """),
    Cause.NOT_A_COMPILE_BUG: _example("""

        - weight = torch.ones(4, 2)
        + weight = torch.ones(3, 2)
          torch.compile(lambda x: x @ weight, backend="eager")(torch.ones(1, 3))
    """),
}  # fmt: skip
