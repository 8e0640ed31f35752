"""A fault that was found, and a way to hear of each one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.causes import Finding
from torchweld.host.backends import Backend


@dataclass
class Fault:
    """The smallest graph found that shows a fault, with all that it takes to show it again."""

    finding: Finding
    graph: GraphModule
    inputs: list[Any]
    """Real values while anybody listens; otherwise, and where nothing may be executed, tensors without data."""
    operators: int
    backend: Backend
    error: str | None
    """The type of the exception, for a crash."""
    symbolic: bool
    """It shows only with symbolic sizes."""
    grad_enabled: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    eagers_rounding: bool


_listeners: list[Callable[[Fault], None]] = []


@contextmanager
def listening(listener: Callable[[Fault], None]) -> Iterator[None]:
    """Have ``listener`` called with each fault that any compile in this process meets."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def anybody_listens() -> bool:
    return bool(_listeners)


def announce(fault: Fault) -> None:
    for listener in list(_listeners):
        listener(fault)
