"""hoist: code that needs none of the graph's tensors runs before it, on every call, and its result is an input.

It answers `inspect`, package probes, mask builders, `os.getenv`, your own `lru_cache` functions, and draws from
`random`, NumPy or the program's own generators. A lock is held round the graph. A context variable that is set and
reset within the call is followed while tracing. A shuffle of the call's own list of up to 128 integers, or a `sample`
of so many, makes an input of each, so that one variant serves every order.

```python
import random
def program(x):
    return x.relu() * random.gauss(1, 0.1)
```
runs as:
```python
graph(x, random.gauss(1, 0.1))
```

**Right when** the code has no effect but draws, reads nothing that the call writes ahead of it, and draws from no
stream that the graph has drawn from before. A [pure run](../repairs.md#pure-runs) enforces the first two on every call.

**Declines** a call whose result is dropped, which is there for its effect, and a lock in a call that defers something
or writes to a tensor from before the call. A branch on a drawn number is a guard, with a variant for each side. More
than two such branches in a call, as in LayerDrop, are restructured or fenced. One that 48 redraws never flip does
not count. A drawn list is fenced at its fifth length.
"""
