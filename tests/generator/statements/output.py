"""Output and appends, which a compiler would like to leave until its graph has run."""

from generator.changes import HIGH, INFINITE, LOW, NAN, Change, assignment
from generator.statements.statement import Statement

STATEMENTS = (
    Statement("print", "print('rows', $u.shape[0], level)"),
    Statement("print a count", "print((x > 0.123).sum())"),
    Statement("print a number", "print(f'mean {$u.mean().item():.3f}')"),
    Statement("print an integer", "print('n=%d' % $s)", changes=(NAN, INFINITE)),
    Statement(
        "print that is caught",
        "try:\n    print('n=%d' % $s)\nexcept ValueError:\n    $v = $u * 0",
        changes=(NAN,),
    ),
    Statement("print a set", "seen = {1}\nprint(seen)\nseen.add(2)"),
    Statement(
        "print an object",
        "print(stats)\nstats.total.add_(1)",
        setup="""
        import dataclasses
        @dataclasses.dataclass
        class Stats:
            total: object
        stats = Stats(torch.zeros(()))
        """,
        state="stats.total",
    ),
    Statement("print before a write", "scratch = level * 2\nprint(scratch)\nscratch.add_(1)"),
    Statement(
        "print redirected",
        "with contextlib.redirect_stdout(aside):\n    print('aside', level)\nprint('ahead')",
        setup="import io\naside = io.StringIO()",
        state="aside.getvalue()[-40:], aside.tell()",
    ),
    Statement(
        "print options",
        "torch.set_printoptions(precision=1)\nprint(level + 0.01)\ntorch.set_printoptions(precision=4)",
    ),
    Statement(
        "print before an error",
        "print('before')\nif $s > 2:\n    raise ValueError('after the print')\nprint('after')",
        changes=(HIGH,),
    ),
    Statement(
        "write to a file",
        "try:\n    sink.file.write('line')\nexcept ValueError:\n    $v = $u + 1",
        setup="import io\nsink = types.SimpleNamespace(file=io.StringIO())",
        state="sink.file.closed or sink.file.tell()",
        changes=(Change("sink.file.close()", "sink.file = io.StringIO()"), Change("sink.file = io.StringIO()")),
    ),
    Statement(
        "log",
        "log.info('level %.2f', level)\nlog.debug('rows %d', x.shape[0])",
        changes=(Change("log.setLevel('DEBUG')", "log.setLevel('INFO')"), Change("log.setLevel('ERROR')")),
    ),
    Statement("log at another level", "log.setLevel('DEBUG')\nlog.debug('detail')\nlog.setLevel('INFO')"),
    Statement(
        "log an exception",
        "try:\n    raise KeyError('missing')\nexcept KeyError:\n    log.exception('failed')",
    ),
    Statement(
        "warn",
        "warnings.warn('drifting', ProgramWarning)",
        changes=(
            Change(
                "warnings.simplefilter('error', ProgramWarning)",
                "warnings.simplefilter('always', ProgramWarning)",
                is_brief=True,
            ),
        ),
    ),
    Statement(
        "warn that is caught",
        "try:\n    warnings.warn('caught', ProgramWarning)\nexcept ProgramWarning:\n    $v = $u + 1",
        changes=(
            Change("warnings.simplefilter('error', ProgramWarning)", "warnings.simplefilter('always', ProgramWarning)"),
        ),
    ),
    Statement(
        "warn that is silenced",
        """
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            warnings.warn('silenced', ProgramWarning)
        """,
    ),
    Statement("warn when low", "if $s < 0.3:\n    warnings.warn('low', ProgramWarning)", changes=(LOW,)),
    Statement(
        "append",
        "history.append($u.detach().mean())",
        setup="history = []",
        state="len(history), history[-1:]",
        changes=(Change("history.clear()"),),
    ),
    Statement(
        "append that an alias reads",
        "written.append(1)\n$v = $u + len(reader.items) % 2",
        setup="written = []\nreader = types.SimpleNamespace(items=[])",
        state="len(written)",
        changes=(assignment("reader.items", "written", "[]", is_brief=True),),
    ),
    Statement(
        "window",
        "window.append(level * 2)\n$v = $u + window[0]",
        setup="import collections\nwindow = collections.deque([torch.ones(())] * 2, maxlen=2)",
        state="list(window)",
    ),
    Statement(
        "progress bar",
        "bar.update(1)\n$v = $u * (2 if bar.n > 15 else 1)",
        setup="""
        import io, tqdm
        class Bar(tqdm.tqdm):
            monitor_interval = 0
        bar = cleanup.enter_context(Bar(file=io.StringIO()))
        """,
        state="bar.n",
    ),
)
