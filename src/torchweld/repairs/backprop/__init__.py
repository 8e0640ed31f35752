"""backprop: `backward()` is computed inside the graph, so a whole training step is one graph.

```python
weight = torch.nn.Parameter(torch.ones(4))
def program(x):
    with torch.enable_grad():
        (x * weight).sin().sum().backward()
    return weight.grad * 2
```
is traced as if its fourth line were:
```python
(gradient,) = torch.autograd.grad((x * weight).sin().sum(), [weight])
weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
```

The optimizer is traced as the Python that it is, with `zero_grad`, closures, clipping and `GradScaler`. A rate or a
beta that changes is an input of the graph. A scheduler's own `step()` is fenced, since it only counts in Python.

**Right when** autograd would do nothing but compute and accumulate these gradients. So every call tests that each
tensor which the backward reaches is a leaf, that no hook waits for its gradient, and that there is no process group,
anomaly detection or saved-tensor hook. A leaf that the backward does not reach keeps its `.grad`, also `None`.

A returned loss requires a gradient, as in eager, and a second backward from it raises eager's error.

**Declines** a backward that passes a checkpoint, a hook, `retain_grad`, a seal, or a restructured branch or loop. It
declines `backward(create_graph=True)`, sparse gradients, weights that are tensor subclasses, and a call with a result
that can still be differentiated. It also declines more than 256 weights or 64 MiB of them: such a step gains little,
and its check would hold several copies of its state. The line is then fenced, and the forward, its backward and the
optimizer's step are compiled apart. It needs torch 2.13.
"""
