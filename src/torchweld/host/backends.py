"""The user's backend, with the meaning that ``torch.compile`` gives its arguments."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import _TorchCompileInductorWrapper, _TorchCompileWrapper
from torch.fx import GraphModule

from torchweld.host.requirements import can

# torch.compile takes these out of ``options`` before a backend sees them.
_NOT_FOR_BACKENDS = ("guard_filter_fn", "use_aoti")
# torch.compile needs neither beside a mode, as it draws from the fused stream unless told otherwise.
_BESIDE_A_MODE = {"fallback_random", "align_random_eager"}
_LAST_PASS = "post_grad_custom_post_pass"


class Backend:
    """Compiles captured graphs. Every setting that it needs lasts for one compile."""

    def __init__(
        self,
        backend: str | Callable[..., Any] = "inductor",
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
        dynamic: bool | None = None,
        tolerance: float | None = None,
    ) -> None:
        if mode is not None and options is not None and not (options and set(options) <= _BESIDE_A_MODE):
            raise RuntimeError("Either mode or options can be specified, but both can't be specified at the same time.")
        self.target = backend
        self.mode = mode
        self.dynamic = dynamic
        self.tolerance = tolerance
        """How far its results may lie from eager's, where it lowers precision on purpose."""
        self.options = {name: value for name, value in (options or {}).items() if name not in _NOT_FOR_BACKENDS}
        self.is_inductor = isinstance(backend, str) and backend == "inductor"
        self.is_worth_timing = self.is_inductor
        """The other built-in backends are for debugging."""
        self.eager_random = bool(self.options.get("fallback_random", self.options.get("fallback-random", True)))
        self._compiler: Any
        if self.is_inductor:
            self._compiler = _TorchCompileInductorWrapper(mode, self.options, dynamic)
        else:
            self._compiler = _TorchCompileWrapper(backend, mode, self.options, dynamic)
            if set(self.options) == {"fallback_random"} and not _takes_options(self._compiler.compiler_fn):
                del self._compiler.kwargs["options"]
        self.name: str = self._compiler.compiler_name
        self._saves_code = False

    @property
    def calls_eagers_random(self) -> bool:
        """With ``align_random_eager``, Inductor's fused kernels are to draw eager's numbers, and are held to that."""
        return self.eager_random and not self.options.get("align_random_eager")

    @property
    def asks_for_cuda_graphs(self) -> bool:
        if not self.is_inductor:
            return self.name == "cudagraphs"
        return self._records(self._compiler)

    def _records(self, compiler: Any) -> bool:
        default = _config("inductor").triton.cudagraphs
        return self.is_inductor and bool(compiler.config.get("triton.cudagraphs", default))

    @property
    def has_state(self) -> bool:
        """Something that ``reset`` ends, and that its compiled code may need."""
        return hasattr(getattr(self._compiler, "compiler_fn", None), "reset")

    def reset(self) -> None:
        self._compiler.reset()

    def with_options(self, options: Mapping[str, Any]) -> "Backend":
        """Inductor with further options. Another backend has no use for them."""
        if not self.is_inductor:
            return self
        known = {name: value for name, value in options.items() if has_setting(f"inductor.{name}")}
        return Backend(self.target, None, {**self._compiler.config, **known}, self.dynamic, self.tolerance)

    def with_onednn(self) -> "Backend":
        """The same where torch has no oneDNN, or the program has a pass of its own in that place."""
        if not (self.is_inductor and can("multiplying with oneDNN")):
            return self
        from torchweld.host.inductor.onednn_products import OneDnnProducts

        own = self._compiler.config.get(_LAST_PASS) or getattr(_config("inductor"), _LAST_PASS)
        return self if own else self.with_options({_LAST_PASS: OneDnnProducts()})

    def saving_code(self) -> "Backend":
        """The same backend, whose compiled code can be pickled if torch has a way."""
        saving = copy.copy(self)
        saving._saves_code = self.name != "eager"
        return saving

    def with_static_sizes(self) -> "Backend":
        return Backend(self.target, self.mode, self.options or None, bool(self.dynamic), self.tolerance)

    def tracing(self) -> AbstractContextManager[None]:
        """Dynamo treats weights as constants only where it sees that they will be frozen."""
        return configured({"inductor.freezing": True} if self.is_inductor and self.options.get("freezing") else {})

    def __call__(self, graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return self.compile(graph, example_inputs, {})

    def compile(
        self, graph: GraphModule, example_inputs: Sequence[Any], settings: Mapping[str, Any]
    ) -> Callable[..., Any]:
        """Compile under ``settings``, whose names are like ``inductor.pattern_matcher`` or ``functorch.cse``."""
        settings = {"inductor.fallback_random": self.calls_eagers_random, **settings}
        compiler = self._compiler
        if self.is_inductor:
            # Passed as options, they also hold for a backward that is compiled later.
            compiler = _TorchCompileInductorWrapper(self.mode, self.options, self.dynamic)
            compiler.config.update(settings_of("inductor", settings))
        with configured(settings):
            run = partial(compiler, graph, list(example_inputs))
            if self._saves_code:
                from torchweld.host.inductor.saved_code import compile_saveably

                compiled = compile_saveably(run, {"triton.cudagraphs": self._records(compiler)}, self.is_inductor)
            else:
                compiled = run()
        if not callable(compiled):
            raise TypeError(f"the backend returned {type(compiled).__name__}, which is not callable")
        return compiled

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash((self.name, self.mode, self.dynamic))

    def __repr__(self) -> str:
        return f"Backend({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Backend, (self.target, self.mode, self.options or None, self.dynamic, self.tolerance)


def _takes_options(compiler: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(compiler).parameters.values()
    except (TypeError, ValueError):
        return True
    return any(parameter.name == "options" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _config(owner: str) -> Any:
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor

    return {"inductor": inductor, "functorch": functorch}[owner]


def has_setting(name: str) -> bool:
    owner, _, path = name.partition(".")
    return owner in ("inductor", "functorch") and path in _config(owner)._config


def settings_of(owner: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of ``settings`` that belong to ``owner`` and exist in this release of torch."""
    prefix = f"{owner}."
    return {
        name.removeprefix(prefix): value
        for name, value in settings.items()
        if name.startswith(prefix) and has_setting(name)
    }


@contextmanager
def configured(settings: Mapping[str, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for owner in ("inductor", "functorch"):
            stack.enter_context(_config(owner).patch(settings_of(owner, settings)))
        yield
