"""differentiate: `backward()` is computed inside the graph, so a whole training step is one graph.

```python
net = torch.nn.Linear(4, 4)
optimizer = torch.optim.Adam(net.parameters())
def program(x):
    optimizer.zero_grad()
    loss = net(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss
```
is traced as if its fourth line were:
```python
for weight, gradient in zip(weights, torch.autograd.grad(loss, weights)):
    weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
```
"""
