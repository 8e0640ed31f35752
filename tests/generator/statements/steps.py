"""Training steps whose history ends inside the call, so that one graph can hold them."""

from functools import partial

from generator.changes import LOW, NAN, Change
from generator.statements.statement import Statement

Step = partial(Statement, training=False, is_costly=True)

STATEMENTS = (
    Step(
        "accumulated gradient",
        """
        with torch.enable_grad():
            ($u.detach() * $net.summed).sin().mean().backward()
        $v = $u + $net.summed.grad
        """,
        setup="net.summed = nn.Parameter(torch.ones(4))",
        state="net.summed.grad",
        changes=(
            Change("net.summed.grad = None"),
            Change("handle = net.summed.register_hook(torch.neg)", "handle.remove()"),
            Change("net.summed.register_post_accumulate_grad_hook(lambda weight: weight.grad.mul_(0.5).grad)"),
        ),
    ),
    Step(
        "whole step",
        """
        stepper.zero_grad()
        with torch.enable_grad():
            ($u.detach() * $net.stepped - 1).square().mean().backward()
        if $s > 0.3:
            stepper.step()
        $v = $u * $net.stepped.detach()
        """,
        setup="net.stepped = nn.Parameter(torch.ones(4))\nstepper = torch.optim.Adam([net.stepped], 0.01, eps=1e-3)",
        state="(net.stepped.grad, list(stepper.state.values()))",
        changes=(LOW, NAN, Change("stepper.param_groups[0]['lr'] = 0.02"), Change("stepper.state.clear()")),
    ),
    Step(
        "update by hand",
        """
        with torch.enable_grad():
            ($u.detach() * $net.moved).cos().mean().backward()
        with torch.no_grad():
            for moved in [$net.moved]:
                moved -= 0.1 * moved.grad
                moved.grad = None
        """,
        setup="net.moved = nn.Parameter(torch.ones(4))",
        state="(net.moved.detach(), net.moved.grad)",
        changes=(Change("net.moved.grad = torch.ones(4)"),),
    ),
)
