"""Calls the small programs. Usage: small_driver.py (before | weld | after) NAME..."""

import io
import json
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout

import small_programs
import torch


def build(name):
    torch.manual_seed(0)
    found = getattr(small_programs, name)
    return found() if isinstance(found, type) else found


def compiled(name, backend):
    return torch.compile(build(name), fullgraph=True, backend=backend)


def inputs(name, seed):
    """Sums of both signs. One program has to learn a shape rule, and later meets sizes that it has not seen."""
    rows = [3 + 5 * seed + call for call in range(4)] if name == "enlarges" else [3] * 4
    generator = torch.Generator().manual_seed(seed)
    return [torch.rand(rows[call], 4, generator=generator) * (-1) ** call for call in range(4)]


def outcome(function, x):
    """What a call gives or raises, and what it prints, logs and warns."""
    said = io.StringIO()
    with redirect_stdout(said), redirect_stderr(said), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", UserWarning)
        try:
            result = {"values": function(x).flatten().tolist()}
        except Exception as error:
            result = {"error": type(error).__name__, "message": str(error)}
    theirs = [str(warning.message) for warning in warned if warning.filename == small_programs.__file__]
    return {**result, "said": said.getvalue() + "".join(theirs)}


def outcomes(name, function):
    """New values that keep the assumptions, and then one call that breaks them."""
    return [outcome(function, x) for x in [*inputs(name, 1), torch.full((3, 4), 60.0)]]


if __name__ == "__main__":
    stage, *names = sys.argv[1:]
    found = {}
    for name in names:
        if stage == "weld":
            function = compiled(name, "eager")
            for x in inputs(name, 0):
                function(x)
        elif stage == "before":
            found[name] = {
                "eager": outcomes(name, build(name)),
                "compiled": outcome(compiled(name, "eager"), inputs(name, 0)[0]),
            }
        else:
            found[name] = {
                "eager": outcomes(name, build(name)),
                "compiled": outcomes(name, compiled(name, "aot_eager")),
            }
    print(json.dumps({**found, "imports torchweld": "torchweld" in sys.modules}))
