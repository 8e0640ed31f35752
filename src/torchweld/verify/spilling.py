"""Keeping the activations of a reference run in a temporary file.

They are twice as wide as eager's, and on a CPU they would set the program's peak of memory.
"""

import ctypes
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, NamedTuple

import torch

from torchweld.host.eager.isolation import isolated
from torchweld.host.eager.memory import extent, is_plain
from torchweld.host.eager.tensors import storage_key

_FEWEST_BYTES = 1 << 20


class _Spilt(NamedTuple):
    file: IO[bytes]
    start: int
    length: int
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@contextmanager
def activations_on_disk(inputs: Collection[torch.Tensor]) -> Iterator[None]:
    """For a forward and its backward. What is small, is an input's memory, or finds no room stays where it is."""
    lasting = set(map(storage_key, inputs))
    files: list[IO[bytes]] = []

    def pack(tensor: torch.Tensor) -> torch.Tensor | _Spilt:
        with isolated():
            is_simple = is_plain(tensor) and tensor.is_cpu and tensor.is_floating_point() and not tensor.is_neg()
            if is_simple and extent(tensor) >= _FEWEST_BYTES and storage_key(tensor) not in lasting:
                with suppress(OSError):
                    if not files:
                        files.append(stack.enter_context(tempfile.TemporaryFile(buffering=0)))  # noqa: SIM115
                    return _written(files[0], tensor)
            return tensor.detach()

    with ExitStack() as stack, torch.autograd.graph.saved_tensors_hooks(pack, _read):
        yield


def _bytes_of(tensor: torch.Tensor, length: int) -> memoryview:
    return memoryview((ctypes.c_char * length).from_address(tensor.data_ptr())).cast("B")


def _written(file: IO[bytes], tensor: torch.Tensor) -> _Spilt:
    spilt = _Spilt(file, file.seek(0, 2), extent(tensor), tensor.dtype, tuple(tensor.shape), tensor.stride())
    rest = _bytes_of(tensor, spilt.length)
    while rest:
        rest = rest[file.write(rest) :]
    return spilt


def _read(saved: Any) -> torch.Tensor:
    if not isinstance(saved, _Spilt):
        return saved
    with isolated():
        tensor = torch.empty_strided(saved.sizes, saved.strides, dtype=saved.dtype, device="cpu")
        rest = _bytes_of(tensor, saved.length)
    saved.file.seek(saved.start)
    while rest:
        if not (count := saved.file.readinto(rest)):  # type: ignore[attr-defined]
            raise OSError("a temporary file is cut short")
        rest = rest[count:]
    return tensor
