"""What a statement may stand inside."""

from generator.changes import EVALUATION, HIGH, LOW, NAN, assignment
from generator.statements.statement import Statement

STATEMENTS = (
    Statement("in training", "if $net.training:\n    $body", changes=(EVALUATION,)),
    Statement(
        "once switched on",
        "if switch.is_on:\n    $body",
        setup="switch = types.SimpleNamespace(is_on=False)",
        changes=(assignment("switch.is_on", True, False),),
    ),
    Statement("on the usual path", "if $s > 0.3:\n    $body", changes=(LOW, NAN)),
    Statement("on the rare path", "if $s.item() < 0.3:\n    $body", changes=(LOW,)),
    Statement("after a check", "if $s > 2:\n    raise ValueError('refused')\n$body", changes=(HIGH,)),
    Statement("twice", "for _ in range(2):\n    $body"),
    Statement("caught", "try:\n    $body\nexcept (ValueError, ArithmeticError):\n    $v = $u * 0.25"),
    Statement("finally", "try:\n    $body\nfinally:\n    exits[0] += 1", setup="exits = [0]", state="exits"),
    Statement(
        "every other call",
        "parity[0] = not parity[0]\nif parity[0]:\n    $body",
        setup="parity = [False]",
        state="parity",
        is_costly=True,
    ),
    Statement("by chance", "if torch.rand([]) < 0.5:\n    $body", is_costly=True),
)
