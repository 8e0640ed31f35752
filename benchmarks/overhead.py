"""What a call costs beyond its graph, guards included: python -m benchmarks.overhead"""

import timeit
from functools import partial

import torch

import torchweld
from benchmarks.table import machine


class Increment(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + 1


@torch.compiler.disable
def _plain(x: torch.Tensor) -> torch.Tensor:
    return x


def _in_four_parts(x: torch.Tensor) -> torch.Tensor:
    x = _plain(x + 1)
    x = _plain(x + 2)
    x = _plain(x + 3)
    return x + 4


def _free_graph(graph: torch.fx.GraphModule, examples: list[object]) -> object:
    return lambda x: (x,)


def main() -> None:
    print(machine())
    x = torch.ones(3)
    tools = {"torch.compile": torch.compile, "torchweld": partial(torchweld.compile, verify=False)}
    for kind, program in (("function", lambda x: x + 1), ("module", Increment()), ("split", _in_four_parts)):
        calls = {name: partial(tool(program, backend=_free_graph), x) for name, tool in tools.items()}
        with torch.no_grad():
            rounds = [{name: timeit.timeit(call, number=2000) for name, call in calls.items()} for _ in range(40)]
        print(kind, *(f"{name} {min(times[name] for times in rounds) / 2000 * 1e6:.1f} us" for name in calls), sep=", ")


if __name__ == "__main__":
    main()
