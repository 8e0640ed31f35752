"""State and random streams that a trial run would move, and that must move once a call."""

from generator.changes import EVALUATION, RESEEDED, Change
from generator.statements.statement import Statement

STATE = (
    Statement("module counter", "$net.steps += 1", setup="net.steps = 0", state="net.steps"),
    Statement(
        "table by counter",
        "$net.turn += 1\n$v = $u + [3, 1, 4, 1, 5][$net.turn % 5]",
        setup="net.turn = 0",
        state="net.turn",
        changes=(Change("net.turn = -7"),),
    ),
    Statement("dict counter", "tally['calls'] += 1", setup="tally = {'calls': 0}", state="tally"),
    Statement("kept tensor", "kept['last'] = $u.detach() * 2", setup="kept = {'last': None}", state="kept"),
    Statement(
        "function attribute",
        "counted.calls += 1",
        setup="def counted():\n    pass\ncounted.calls = 0",
        state="counted.calls",
    ),
    Statement(
        "thread-local",
        "local.calls += 1",
        setup="import threading\nlocal = threading.local()\nlocal.calls = 0",
        state="local.calls",
    ),
    Statement(
        "slots",
        "slotted.calls += 1",
        setup="class Slotted:\n    __slots__ = ('calls',)\nslotted = Slotted()\nslotted.calls = 0",
        state="slotted.calls",
    ),
    Statement(
        "closure",
        "tick()",
        setup="""
        def ticker():
            ticks = 0
            def tick():
                nonlocal ticks
                ticks += 1
            return tick, lambda: ticks
        tick, ticks_so_far = ticker()
        """,
        state="ticks_so_far()",
    ),
    Statement(
        "default argument",
        "remember()",
        setup="def remember(seen=[0]):\n    seen[0] += 1",
        state="remember.__defaults__",
    ),
    Statement(
        "iterator",
        "$v = $u + next(numbers) % 2",
        setup="import itertools\nnumbers = itertools.count()",
        state="repr(numbers)",
    ),
    Statement(
        "generator function",
        "$v = $u + next(signs)",
        setup="def alternate():\n    while True:\n        yield from (1, -1, 2)\nsigns = alternate()",
    ),
    Statement("array", "histogram[0] += 1", setup="histogram = np.zeros(2)", state="histogram.tolist()"),
    Statement(
        "gradient written",
        "$net.nudged.grad.add_(1)",
        setup="net.nudged = nn.Parameter(torch.ones(2))\nnet.nudged.grad = torch.zeros(2)",
        changes=(Change("net.nudged.grad = torch.ones(2)"),),
    ),
    Statement(
        "gradient replaced",
        "$net.halved.grad = $net.halved.grad * 0.5 + 1",
        setup="net.halved = nn.Parameter(torch.ones(2))\nnet.halved.grad = torch.zeros(2)",
        changes=(Change("net.halved.grad = torch.ones(2)"),),
    ),
    Statement(
        "set up on first use",
        "if $net.lazy is None:\n    $net.lazy = torch.randn(4)\n$v = $u + $net.lazy",
        setup="net.lazy = None",
        state="net.lazy",
        changes=(Change("net.lazy = None"),),
    ),
    Statement(
        "batch norm",
        "$v = $u + $net.norm(x.cumsum(0)).tanh()",
        setup="net.norm = nn.BatchNorm1d(4, eps=0.1)",
        changes=(EVALUATION,),
    ),
)

DRAWS = (
    Statement("torch draw", "$v = $u + torch.rand_like(x)", changes=(RESEEDED,)),
    Statement("dropout", "$v = nn.functional.dropout($u, 0.5, $net.training)", changes=(EVALUATION,)),
    Statement("Python draw", "$v = $u + random.random()", changes=(RESEEDED,)),
    Statement("Python Gaussian", "$v = $u + random.gauss(0, 1)", changes=(RESEEDED,)),
    Statement("Python choice", "$v = $u * random.choice([0.5, 2.0])", changes=(RESEEDED,)),
    Statement("NumPy draw", "$v = $u + float(np.random.rand())", changes=(RESEEDED,)),
    Statement(
        "own Random",
        "$v = $u * $net.dice.randint(1, 9) / 4",
        setup="net.dice = random.Random(5)",
        state="hash(net.dice.getstate())",
        changes=(Change("net.dice.seed(6)"), Change("net.dice = random.Random(6)")),
    ),
    Statement(
        "own torch generator",
        "$v = $u + torch.randn(4, generator=$net.noise)",
        setup="net.noise = torch.Generator().manual_seed(5)",
        state="hash(net.noise.get_state().numpy().tobytes())",
        changes=(Change("net.noise = torch.Generator().manual_seed(6)"),),
    ),
    Statement(
        "own NumPy generator",
        "$v = $u + float($net.rng.normal())",
        setup="net.rng = np.random.default_rng(5)",
        state="net.rng.bit_generator.state",
        changes=(Change("net.rng = np.random.default_rng(6)"),),
    ),
    Statement(
        "own RandomState",
        "$v = $u + torch.from_numpy($net.legacy.rand(4)).float()",
        setup="net.legacy = np.random.RandomState(5)",
        state="net.legacy.get_state()[2]",
        changes=(Change("net.legacy.seed(6)"),),
    ),
    Statement(
        "shuffle",
        "random.shuffle(order)\n$v = $u + order[0]",
        setup="order = [0.5, 1.5]",
        state="order",
    ),
    Statement(
        "SciPy draw",
        "$v = $u + float(scipy.stats.uniform.rvs())",
        setup="import scipy.stats",
        changes=(RESEEDED,),
        is_costly=True,
    ),
)
