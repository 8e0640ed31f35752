"""What happens to a program late, once its compiled code is trusted. Those of one statement stand beside it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Change:
    apply: str
    """Source that runs once, between two calls."""
    undo: str = ""
    """Source that takes it back, where that is possible."""
    is_brief: bool = False
    """Always taken back, since calls may raise while it lasts."""


def assignment(target, value, before, is_brief=False):
    return Change(f"{target} = {value}", f"{target} = {before}", is_brief)


def _level(value, is_brief=True):
    return assignment("feed.level", value, None, is_brief)


# Levels are usually 0.55 to 0.95. All lie over 1% from every threshold, so rounding never picks a branch.
LOW, HIGH = _level(0.15, is_brief=False), _level(3.25)
ZERO, NEGATIVE, NAN, INFINITE = _level(0.0), _level(-0.75), _level("math.nan"), _level("math.inf")

EVALUATION = Change("net.eval()", "net.train()")
MORE_ROWS = assignment("feed.rows", 5, 3)
TRANSPOSED = assignment("feed.layout", "lambda x: x.t().contiguous().t()", "torch.clone")
OTHER_GRAD_MODE = Change("feed.grad = not feed.grad", "feed.grad = not feed.grad")
FROZEN = Change("net.weight.requires_grad_(False)", "net.weight.requires_grad_(True)")
GRADIENT_HOOK = Change("handle = net.weight.register_hook(lambda gradient: gradient * 2)", "handle.remove()")
NEW_PARAMETER = Change("net.gain = nn.Parameter(torch.full((4,), 0.25))")
INPUT_GRADIENT = assignment("feed.layout", "lambda x: x.requires_grad_()", "torch.clone")
RESEEDED = Change("torch.manual_seed(7), np.random.seed(7), random.seed(7)")

FOR_ANY_PROGRAM = (RESEEDED, LOW, NEW_PARAMETER, EVALUATION, TRANSPOSED, MORE_ROWS)
FOR_TRAINING = (FROZEN, GRADIENT_HOOK, INPUT_GRADIENT, OTHER_GRAD_MODE)
