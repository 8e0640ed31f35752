"""Code that needs none of the graph's tensors, and so looks as if it could run before the graph."""

from generator.changes import EVALUATION, LOW, MORE_ROWS, Change, assignment
from generator.statements.statement import Statement

STATEMENTS = (
    Statement(
        "checksum",
        "$v = $u + zlib.crc32(names.current) % 7",
        setup="import zlib\nnames = types.SimpleNamespace(current=b'a')",
        changes=(assignment("names.current", "b'other'", "b'a'"),),
    ),
    Statement(
        "swapped callable",
        "$v = $u + picker.pick(b'a') % 7",
        setup="""
        import zlib
        picker, picked = types.SimpleNamespace(pick=zlib.crc32), []
        def counting_pick(name):
            picked.append(name)
            return len(picked)
        """,
        state="picked",
        changes=(
            assignment("picker.pick", "counting_pick", "zlib.crc32", is_brief=True),
            assignment("picker.pick", "zlib.adler32", "zlib.crc32"),
        ),
    ),
    Statement(
        "reads a class counter",
        "Schedule.step += 1\n$v = $u * 0.5 ** bisect.bisect_right([9, 17], schedule.step)",
        setup="import bisect\nclass Schedule:\n    step = 0\nschedule = Schedule()",
        state="Schedule.step",
    ),
    Statement(
        "reads a written item",
        "phase['name'] = b'inside'\n$v = $u + zlib.crc32(phase['name']) % 5\nphase['name'] = phase['rest']",
        setup="import zlib\nphase = {'name': b'inside', 'rest': b'inside'}",
        state="phase",
        changes=(assignment("phase['rest']", "b'out'", "b'inside'"),),
    ),
    Statement(
        "reads a written array",
        "weights[0] = weights[1]\n$v = $u + statistics.fmean(weights)",
        setup="import array, statistics\nweights = array.array('d', [1, 1])",
        state="list(weights)",
        changes=(assignment("weights[1]", 3, 1),),
    ),
    Statement(
        "heap",
        "heapq.heappush(heap, 3)\n$v = $u + heapq.heappop(heap)",
        setup="import heapq\nheap = [3, 3]",
        state="heap",
        changes=(Change("heap[:] = [1, 2]"),),
    ),
    Statement(
        "sorted insert", "bisect.insort(ranks, x.shape[0])", setup="import bisect\nranks = []", state="len(ranks)"
    ),
    Statement(
        "hash", "digest.update(b'sample')", setup="import hashlib\ndigest = hashlib.md5()", state="digest.hexdigest()"
    ),
    Statement("bytearray", "marks.append(1)", setup="marks = bytearray()", state="bytes(marks)"),
    Statement(
        "cached draw",
        "$v = $u + offsets(x.shape[0])",
        setup="""
        import functools
        @functools.lru_cache(None)
        def offsets(rows):
            return torch.randn(rows, 1)
        """,
        state="offsets.cache_info().currsize",
        changes=(MORE_ROWS, Change("offsets.cache_clear()")),
    ),
    Statement(
        "signature",
        "$v = $u * len(inspect.signature(probed.function).parameters)",
        setup="import inspect\nprobed = types.SimpleNamespace(function=lambda p: p)",
        changes=(Change("probed.function = lambda p, q: p"),),
    ),
    Statement(
        "pattern",
        "$v = $u + len(re.findall('a+', text.value))",
        setup="import re\ntext = types.SimpleNamespace(value='a b a')",
        changes=(assignment("text.value", "'b'", "'a b a'"), assignment("text.value", None, "'a b a'", is_brief=True)),
    ),
    Statement(
        "raises on the path not taken",
        "if $s > 0.3:\n    $v = $u + json.loads(document.text)",
        setup="import json\ndocument = types.SimpleNamespace(text='1')",
        changes=(Change("feed.level, document.text = 0.15, '{'", "feed.level, document.text = None, '1'"),),
    ),
    Statement(
        "drops gradients",
        "if $s > 0.3:\n    $v = $u + $net.stale.weight.grad.sum()\n$net.stale.zero_grad()",
        setup="""
        net.stale = nn.Linear(4, 1, bias=False)
        every_call.append(lambda: setattr(net.stale.weight, 'grad', torch.full((1, 4), 0.25)))
        """,
        changes=(LOW,),
    ),
    Statement(
        "drops gradients in training",
        "if $net.training:\n    dropper.zero_grad()",
        setup="""
        net.dropped = nn.Parameter(torch.ones(2))
        dropper = torch.optim.SGD([net.dropped], lr=0.1)
        every_call.append(lambda: setattr(net.dropped, 'grad', torch.ones(2)))
        """,
        changes=(EVALUATION,),
    ),
    Statement(
        "freezes for a while",
        "$net.thawed.requires_grad_(False)\n$v = $u + $net.thawed\n$net.thawed.requires_grad_(True)",
        setup="net.thawed = nn.Parameter(torch.ones(4))",
        changes=(Change("net.thawed.requires_grad_(False)"),),
        training=True,
    ),
    Statement(
        "registers a hook",
        """
        hook = $net.tapped.register_forward_hook(lambda module, args, output: output * 2)
        $v = $net.tapped($u)
        hook.remove()
        """,
        setup="net.tapped = nn.Tanh()",
        state="len(net.tapped._forward_hooks)",
    ),
    Statement(
        "sets the default dtype",
        """
        torch.set_default_dtype(torch.float64)
        wide = torch.ones(2)
        torch.set_default_dtype(torch.float32)
        """,
        returns="wide",
    ),
    Statement(
        "sets a global flag",
        "sys.setswitchinterval(0.004)",
        setup="""
        cleanup.callback(sys.setswitchinterval, sys.getswitchinterval())
        every_call.append(lambda: sys.setswitchinterval(0.006))
        """,
        state="sys.getswitchinterval()",
        changes=(LOW,),
    ),
    Statement("seeds", "torch.manual_seed(3)\n$v = $u + torch.rand(4)"),
    Statement(
        "lock",
        "with lock:\n    guarded['calls'] += 2",
        setup="import threading\nlock, guarded = threading.Lock(), {'calls': 0}",
        state="guarded, lock.locked()",
    ),
    Statement(
        "context variable",
        "token = depth.set(depth.get() + 1)\n$v = $u * depth.get()\ndepth.reset(token)",
        setup="import contextvars\ndepth = contextvars.ContextVar('depth', default=0)",
        state="depth.get()",
        changes=(Change("depth.set(2)", "depth.set(0)"),),
    ),
)
