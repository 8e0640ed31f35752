"""fence: what no other repair removes runs as plain Python, between compiled regions.

That is the line itself, and in each function above it the line that leads there. The statements between those lines,
and everything else that those lines call, become regions that are compiled and checked by themselves. Layers of the
same structure share their compiled code, and each is checked once. A region of fewer than three operators runs eager.

```python
factors = (n % 2 for n in range(100))
def program(x):
    y = x.sin().cos() * 2
    factor = next(factors)
    return y.sin().cos() * factor
```
runs as:
```python
result = second_graph(first_graph(x), next(factors))
```

**Right when** Python runs once and in order, which it always does. These are always fenced:

- collectives, iterators from outside the call, and functions under `torch.compiler.disable`;
- `backward()`, which Dynamo would trace only for the leaves among the graph's inputs;
- an `autograd.Function` or a hook on an activation whose backward reads state from outside, or what the call changes
  later, since Dynamo would fix it at forward time. Functions, classes, modules and the globals of installed packages
  count as fixed;
- under `torch.func`, an `autograd.Function` that restructure declines, since Dynamo would skip its rules;
- a second draw from a Dirichlet or a Beta, which the compiler may merge with the first;
- a checkpoint whose block changes a tensor, as BatchNorm does, since eager repeats that in backward; and a reentrant
  one with no argument that requires a gradient;
- a change to a `deque` with a `maxlen` that the call also reads, and `move_to_end` on an `OrderedDict` from outside,
  which Dynamo cannot repeat after the graph. On torch 2.5, any read of a `deque` from outside;
- a line that sets the default dtype, the precision of products, deterministic algorithms or an attention kernel, since
  the backend would drop it. With `fullgraph=True` only the first of these raises;
- a change to `requires_grad` of a tensor from outside, and a view made under `no_grad` that the call hands out;
- a `reshape` on a size from data, if its result or its operand is then changed. For `contiguous` it is assumed to copy;
- inside a region, a line that takes a tensor's address, or that writes Python state under a checkpoint; and a test in a
  loop that compares a changing variable with three values, as quantizer dropout does with its drawn depth.

When a region has used up its variants, the line whose guard keeps failing is fenced, for the calls that fit none of
them. That happens at most twice in a program. After that such calls run eager, and the report names the guard.

**Declines** with `fullgraph=True`, which raises instead.
"""
