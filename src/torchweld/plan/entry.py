"""A repair as data: what to do, where, and with which parameters."""

from dataclasses import dataclass

Parameter = str | int | bool | tuple[str | int, ...]


@dataclass(frozen=True)
class Site:
    """A function, named so that it is found again after its file has moved or grown."""

    module: str
    function: str
    source_hash: str
    line: int = 0
    """Lines below the function's first."""

    def __str__(self) -> str:
        return f"{self.module}:{self.function}"


@dataclass(frozen=True)
class Entry:
    repair: str
    cause: str
    site: Site | None = None
    """None for a repair of the whole program."""
    parameters: tuple[tuple[str, Parameter], ...] = ()

    @classmethod
    def of(cls, repair: str, cause: str, site: Site | None = None, /, **parameters: Parameter) -> "Entry":
        return cls(repair, str(cause), site, tuple(sorted(parameters.items())))

    def get(self, name: str) -> Parameter | None:
        return dict(self.parameters).get(name)
