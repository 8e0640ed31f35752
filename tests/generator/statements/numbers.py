"""Branches and loops on a tensor's value, and Python's arithmetic on such numbers."""

from generator.changes import HIGH, INFINITE, LOW, NAN, NEGATIVE, ZERO
from generator.statements.statement import Statement

BRANCHES = (
    Statement("item below", "$v = $u.sin() if $s.item() < 0.3 else $u.cos()", changes=(LOW, NAN)),
    Statement("float above", "if float($s) > 0.3:\n    $v = $u + 1", changes=(LOW, NAN)),
    Statement("int of tenths", "$v = $u.sin() if int($s * 10) < 3 else $u.cos()", changes=(LOW, NAN, INFINITE)),
    Statement("tensor above", "$v = $u.sin() if $s > 0.3 else $u * 0.5", changes=(LOW, NAN)),
    Statement("between", "if 0.3 < $s.item() < 2:\n    $v = $u * 0.5", changes=(LOW, HIGH, NAN)),
    Statement("truth of a float", "if $s.item():\n    $v = $u * 0.5", changes=(ZERO,)),
    Statement("equal to zero", "if $s.item() == 0:\n    $v = $u + 2", changes=(ZERO,)),
    Statement("tolist", "if $s.reshape(1).tolist()[0] < 0.3:\n    $v = -$u", changes=(LOW,)),
    Statement("not finite", "if not math.isfinite($s.item()):\n    $v = $u * 0", changes=(NAN, INFINITE)),
    Statement("raise", "if $s > 2:\n    raise ValueError('too large')", changes=(HIGH,)),
    Statement("assert", "assert $s.item() > 0, 'not positive'", changes=(NEGATIVE, ZERO, NAN)),
    Statement("early return", "if $s.item() < 0.3:\n    return {'out': $u.cos() * 2 + 1, 'b': b}", changes=(LOW,)),
    Statement(
        "plateau",
        """
        current = float($s)
        if current < plateau.best * 0.9:
            plateau.best, plateau.waited = current, 0
        else:
            plateau.waited += 1
        """,
        setup="plateau = types.SimpleNamespace(best=0.5, waited=0)",
        state="vars(plateau)",
        changes=(LOW,),
    ),
    Statement("range of int", "for _ in range(int($s * 2)):\n    $v = $v.sin()", changes=(LOW, HIGH, NAN)),
    Statement("index by int", "$v = $u * (0.5, 1.5, 2.5)[int($s * 2)]", changes=(LOW, HIGH, NEGATIVE)),
    Statement("guarded index", "if $s < 2:\n    $v = $u + x[($s * 2).long()]", changes=(HIGH, NAN)),
    Statement("slice by int", "$v = $u + x[: int($s * 2) + 1].sum(0)", changes=(LOW, HIGH)),
    Statement("mask", "$v = $u + x[x > 0.123].sum().tanh()"),
    Statement("count", "$v = $u * int((x[0] > 0.123).sum()) / 4"),
    Statement(
        "guarded loop",
        """
        rest = $s * 3
        if not rest.isfinite():
            raise ValueError('not finite')
        while rest > 1.5:
            rest = rest / 2
        $v = $u * rest
        """,
        changes=(INFINITE, LOW, HIGH),
        is_costly=True,
    ),
    Statement(
        "loop that breaks",
        """
        for turn in range(3):
            if $s.item() * (turn + 1) > 0.4:
                break
            $v = $v.sin()
        """,
        changes=(LOW, NAN),
    ),
)

ARITHMETIC = (
    Statement("reciprocal", "$v = $u * (1 / $s.item())", changes=(ZERO,)),
    Statement(
        "caught division",
        """
        try:
            share = 1 / $s.item()
        except ZeroDivisionError:
            share = 0.0
        $v = $u * share
        """,
        changes=(ZERO,),
    ),
    Statement("floor division", "$v = $u + 3 // int($s * 2)", changes=(LOW, NEGATIVE)),
    Statement("remainder", "$v = $u + $s.item() % 0.5", changes=(NEGATIVE, INFINITE)),
    Statement("max of floats", "$v = $u * max(0.3, $s.item())", changes=(NAN, LOW)),
    Statement("min of floats", "$v = $u * min($s.item(), 2.0)", changes=(NAN, HIGH)),
    Statement("min with an int", "capped = torch.tensor(min(2, $s.item()))", returns="capped", changes=(HIGH, NAN)),
    Statement("returned number", "number = max(0, $s.item())", returns="number", changes=(NEGATIVE, NAN)),
    Statement("int of a float", "$v = $u + int($s.item())", changes=(NAN, INFINITE, HIGH)),
    Statement("round", "$v = $u + round($s.item())", changes=(NAN, LOW)),
    Statement("ceiling", "$v = $u + math.ceil($s.item())", changes=(INFINITE, NEGATIVE)),
    Statement("square root", "$v = $u * math.sqrt($s.item())", changes=(NEGATIVE,)),
    Statement("logarithm", "$v = $u + math.log($s)", changes=(ZERO, NEGATIVE)),
    Statement("overflow", "$v = $u + 1 / math.exp($s.item() * 300)", changes=(HIGH,)),
    Statement("negative power", "$v = $u * $s.item() ** -1", changes=(ZERO,)),
    Statement(
        "running total",
        "meter.total += $s.item()",
        setup="meter = types.SimpleNamespace(total=0.0)",
        state="meter.total",
        changes=(NAN,),
    ),
)
