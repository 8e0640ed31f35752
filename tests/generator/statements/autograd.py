"""Backwards and optimizers inside the call, and what a caller may do with results that carry gradients.

An empty ``print`` stands where ``torch.compile`` needs a graph break to agree with eager.
"""

from functools import partial

from generator.changes import HIGH, NAN, Change
from generator.statements.statement import Statement

Training = partial(Statement, training=True)
Joined = partial(Training, needs_functionalization=True)

STATEMENTS = (
    Training(
        "backward inside",
        "(x * $net.probe).sin().sum().backward()",
        setup="""
        net.probe = nn.Parameter(torch.ones(4))
        every_call.append(lambda: net.probe.grad is None or net.probe.grad.mul_(0.5))
        """,
        changes=(Change("net.probe.grad = None"), Change("net.probe.register_hook(lambda gradient: gradient * 2)")),
    ),
    Training(
        "step by hand",
        """
        $net.fitted.grad = None
        ($u.detach() * $net.fitted).sin().mean().backward()
        with torch.no_grad():
            $net.fitted -= 0.1 * $net.fitted.grad
        """,
        setup="net.fitted = nn.Parameter(torch.ones(4))",
        changes=(Change("net.fitted.register_hook(lambda gradient: gradient * 2)"),),
    ),
    Training(
        "optimizer step",
        "optimizer.zero_grad()\n(x * $net.trained).sin().mean().backward()\noptimizer.step()",
        setup="""
        net.trained = nn.Parameter(torch.ones(4))
        optimizer = torch.optim.SGD([net.trained], 0.1, momentum=0.5)
        """,
        state="list(optimizer.state.values())",
        changes=(Change("optimizer.param_groups[0]['lr'] = 0.01"),),
        is_costly=True,
    ),
    Training(
        "clipped step",
        """
        if torch.isfinite(nn.utils.clip_grad_norm_([$net.clipped], 1.0)):
            clipper.step()
        clipper.zero_grad()
        """,
        setup="""
        net.clipped = nn.Parameter(torch.ones(4))
        clipper = torch.optim.SGD([net.clipped], 0.1)
        every_call.append(lambda: setattr(net.clipped, 'grad', torch.full((4,), feed.level or 0.25)))
        """,
        changes=(NAN, HIGH),
        is_costly=True,
    ),
    Joined(
        "gradient penalty",
        """
        point = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad((point * $net.critic).tanh().sum(), point, create_graph=True)
        penalizer.zero_grad()
        (slope - 1).square().mean().backward()
        penalizer.step()
        """,
        setup="net.critic = nn.Parameter(torch.ones(4))\npenalizer = torch.optim.SGD([net.critic], 0.05)",
        is_costly=True,
    ),
    Joined(
        "separate backward",
        "print(end='')\nside_loss = (x * $net.side).sin().mean()\nprint(end='')",
        setup="net.side = nn.Parameter(torch.ones(4))\nevery_call.append(lambda: setattr(net.side, 'grad', None))",
        returns="side_loss",
        afterwards="side_loss.backward()",
    ),
    Joined(
        "retained gradient",
        "features = ($u * $net.gain).tanh()\nprint(end='')\n$v = features * 2",
        returns="features",
        afterwards="features.retain_grad()",
    ),
    Joined(
        "hook on a result",
        "tapped = ($u * $net.gain).sin()\nprint(end='')\n$v = tapped * 2",
        setup="tap = types.SimpleNamespace(is_on=False)",
        returns="tapped",
        afterwards="if tap.is_on:\n    tapped.register_hook(lambda gradient: gradient * 3)",
        changes=(Change("tap.is_on = True", "tap.is_on = False"),),
    ),
    Joined(
        "double backward",
        "curved = (x * $net.gain).sin().sum()\nprint(end='')",
        setup="order_of = types.SimpleNamespace(derivative=1)",
        returns="curved",
        afterwards="""
        if order_of.derivative == 2:
            torch.autograd.grad(curved, net.gain, create_graph=True)[0].square().sum().backward(retain_graph=True)
        """,
        changes=(Change("order_of.derivative = 2", "order_of.derivative = 1"),),
    ),
    Training(
        "hook inside", "$v = $u * $net.gain\nif $v.requires_grad:\n    $v.register_hook(lambda gradient: -gradient)"
    ),
    Training(
        "checkpoint",
        "$v = torch.utils.checkpoint.checkpoint(lambda t: t.sin() * 2, $u, use_reentrant=False)",
        setup="import torch.utils.checkpoint",
    ),
)
