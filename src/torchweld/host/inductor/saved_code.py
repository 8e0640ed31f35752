"""What a backend made of a graph, in a form that another process can load. torch's own cache entry is that form."""

import pickle
import uuid
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from torchweld.host.eager.isolation import active_autocast
from torchweld.host.eager.modes import AUTOCAST_DEVICES, modes_kept
from torchweld.host.inductor.kernel_batches import Kernel
from torchweld.host.inductor.kernel_files import KernelFile, files_for, kernels_from
from torchweld.host.inductor.light_imports import entry_from, light_imports, plain_externs
from torchweld.host.opaque_operators import definitions
from torchweld.host.patching import patched
from torchweld.host.pickling.marks import Reduction, Unportable, remade_by


@dataclass(frozen=True)
class SavedCode:
    entry: bytes
    key: str | None
    """The entry's name in torch's cache, if it is there."""
    kernels: dict[Kernel, KernelFile]
    operators: list[Callable[[], object]]
    """Each defines an operator of torchweld's that the code calls by name."""
    options: Mapping[str, Any]
    autocast: tuple[tuple[str, torch.dtype], ...]
    externs: frozenset[str] = frozenset()

    def load(self) -> Callable[..., Any]:
        from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry
        from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCacheArtifact
        from torch._inductor import config
        from torch.compiler._cache import CacheArtifactManager

        for define in self.operators:
            define()
        with modes_kept(), config.patch(dict(self.options)), kernels_from(self.kernels), _pytree_left_alone():
            # torch decides as it loads whether the code is to switch autocast off.
            for device in AUTOCAST_DEVICES:
                torch.set_autocast_enabled(device, device in dict(self.autocast))
            with light_imports(self.externs):
                run = deserialize_bundled_cache_entry(entry_from(self.entry))
        if self.key is not None:
            CacheArtifactManager.record_artifact(AOTAutogradCacheArtifact.type(), self.key, self.entry)
        return run


def _pytree_left_alone() -> AbstractContextManager[None]:
    """torch's pickler registers ``slice`` for a while, which fails every guard on that table for good.

    Graphs of ATen operators hold no slices.
    """
    from torch.fx import _graph_pickler

    return patched(_graph_pickler, "patch_pytree_map_over_slice", lambda original: nullcontext())


def compile_saveably(
    compile_graph: Callable[[], Callable[..., Any]], options: Mapping[str, Any], may_use_the_cache: bool
) -> Callable[..., Any]:
    """The result can be pickled, unless the backend has made it in a way of its own.

    torch's cache keys do not tell backends apart, so only one of them may use it.
    """
    from torch._functorch import aot_autograd, config
    from torch._functorch._aot_autograd import autograd_cache

    keys: list[str] = []
    is_cached = may_use_the_cache and autograd_cache.should_use_local_autograd_cache()

    def key_for(compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if is_cached:
            try:
                key, lines = compute(*args, **kwargs)
            except Exception:
                # torch makes no entry without a key, and has none for many graphs that it can save.
                return uuid.uuid4().hex, []
            keys.append(key)
            return key, lines
        return uuid.uuid4().hex, []

    def save(write: Callable[..., None], key: str, entry: Any, remote: bool) -> None:
        if key in keys:
            write(key, entry, remote)
        else:
            entry.pre_save()

    with ExitStack() as stack:
        stack.enter_context(config.patch(bundled_autograd_cache=True, force_autograd_cache=True))
        stack.enter_context(patched(aot_autograd, "should_use_local_autograd_cache", lambda ask: True))
        stack.enter_context(patched(autograd_cache, "autograd_cache_key", key_for))
        stack.enter_context(patched(autograd_cache.AOTAutogradCache, "save", save))
        stack.enter_context(_pytree_left_alone())
        compiled = compile_graph()
    autocast = active_autocast()

    def reduce() -> Reduction:
        try:
            with _pytree_left_alone():
                entry = compiled.serialize()  # type: ignore[attr-defined]
                saved = pickle.dumps(entry) if entry is not None else None
        except Exception as error:
            raise Unportable(f"torch cannot save its compiled code ({type(error).__name__}: {error})") from None
        if saved is None:
            raise Unportable("torch cannot save its compiled code")
        operators = [define for name, define in definitions.items() if name.encode() in saved]
        externs = plain_externs() if b"extern_kernels" in saved else frozenset()
        return SavedCode.load, (
            SavedCode(saved, next(iter(keys), None), files_for(saved), operators, options, autocast, externs),
        )

    return remade_by(compiled, reduce) if hasattr(compiled, "serialize") else compiled
