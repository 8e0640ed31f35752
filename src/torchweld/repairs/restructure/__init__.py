"""restructure: a loop or a branch that a tensor steers becomes an operator that holds all its paths.

- `while` on a tensor's value, or a `for` over a range that such a value breaks out of, becomes `torch.while_loop`,
  which also carries Python numbers. So does a `while True` that returns, and the loop of one of torch's rejection
  samplers. An `if` inside it that assigns variables becomes `torch.cond`.
- An `if`, an early `return` or a conditional expression on a tensor becomes `torch.cond`, once its
  [assumption](assume.md) has been given up.
- A table indexed by a scalar tensor becomes a gather.
- A size held in a scalar tensor becomes arithmetic on sizes, or a symbol. An integer buffer that enters it is assumed
  to keep its value.
- `is_inference()`, outside inference mode, becomes its answer, which the guards hold.
- Functions of `math` and `divmod` on a tensor's value become tensor operators in float64, with the domain tested.

```python
def program(x):
    y = x * 30
    while y.abs().max() > 1:
        y = y / 2
    return y
```
has its loop traced as:
```python
(y,) = torch.while_loop(lambda y: y.abs().max() > 1, lambda y: (y / 2,), (y,))
```

**Right when** no path can tell a copy from the original, and all earlier assumptions hold. So `cond` and `while_loop`
start only once the status of those has been read. In the half of an `and` or `or` that Python would skip, indices and
divisors are made harmless. An operator whose paths test or draw something runs even if nothing uses its results.

**Declines** the first three, which copy where eager would alias, when such a tensor is later changed in place or is an
argument, or when on some path two of the call's results would share memory. `cond` and `while_loop` decline under
autograd when a path uses a parameter, or ignores the only value that leads to one, since its gradient would be zeros
where eager's is `None`. They decline when a half that Python may skip has any other unsafe operator, or any effect.
`cond` declines when a path draws random numbers, and inside a loop also when a gradient would pass through it.

## Translations

Some calls that Dynamo refuses, or gets wrong, are said in operators that it can trace.

- **A COO or CSR matrix times a dense one**, also after `t()`, `coalesce()` or `sparse_coo_tensor`, becomes a gather and
  a sum by rows. The matrix is taken apart on every call, and the graph tests the indices of one that the call makes. It
  declines any other use of the matrix, half precision, and one from outside that requires a gradient.
- **`pack_padded_sequence`, an `RNN`, `GRU` or `LSTM`, and `pad_packed_sequence`** become the cells, unrolled over the
  padded batch under a mask. The graph tests the lengths. It declines any other use of the sequence, hooks, dropout
  between layers, over 64 cells, and a fifth padded length.
- **Attention over jagged tensors on the CPU** becomes dense attention, with the padding zeroed and masked. The graph
  tests the offsets. It declines dropout, causal attention, shared heads and empty sequences.
- **An `autograd.Function` with a `jvp` rule** is traced without it, as no variant runs while a level of forward AD is
  open.
- **A Function under `torch.func`, or with a `vjp` rule**, becomes one node, whose rules the backend traces. They may
  name only operators, constants and functions like themselves, and each name is tested on every call. It declines rules
  that draw, read any other state or are decorated, and a constant that keeps changing.
- **`Variable(x)` and `torch.FloatTensor(sizes)`** become `detach` and `empty`. `x.requires_grad = False` is left out
  where the guards hold that it is false already.
- **`isinstance(tensor, cls)`** traces an `__instancecheck__` in Python, such as jaxtyping's. A union of such classes is
  left to Python.
- **A `nested_compile_region`** that does not trace by itself has its calls traced in line, as eager runs them.
- **`x[:, [i, j]]` with changing integers** gets an index tensor, as in eager, and so needs no variant for each value.
"""
