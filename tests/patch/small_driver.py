"""Calls the small programs. Usage: small_driver.py (before | weld | after) NAME..."""

import contextlib
import io
import json
import sys
import warnings

import small_programs
import torch


def build(name):
    torch.manual_seed(0)
    found = getattr(small_programs, name)
    return found() if isinstance(found, type) else found


def compiled(name, backend):
    return torch.compile(build(name), fullgraph=True, backend=backend)


def inputs(name, seed):
    generator = torch.Generator().manual_seed(seed)
    count = 40 if name == "flips" else 4
    return [torch.rand(3, 4, generator=generator) * (-1) ** call for call in range(count)]


def outcome(function, x):
    """What a call gives or raises, and what it prints, logs and warns."""
    with contextlib.redirect_stdout(io.StringIO()) as said, contextlib.redirect_stderr(said):
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", UserWarning)
            try:
                result = {"values": function(x).flatten().tolist()}
            except Exception as error:
                result = {"error": type(error).__name__, "message": str(error)}
        return {**result, "said": said.getvalue() + "".join(str(w.message) for w in warned if w.filename == small_programs.__file__)}


def outcomes(name, function):
    """New values that keep the assumptions, and then one call that breaks them."""
    return [outcome(function, x) for x in [*inputs(name, 1)[:4], torch.full((3, 4), 60.0)]]


if __name__ == "__main__":
    stage, *names = sys.argv[1:]
    found = {}
    for name in names:
        if stage == "weld":
            function = compiled(name, "eager")
            for x in inputs(name, 0):
                function(x)
        elif stage == "before":
            found[name] = {"eager": outcomes(name, build(name))}
        else:
            found[name] = {"eager": outcomes(name, build(name)), "compiled": outcomes(name, compiled(name, "aot_eager"))}
    print(json.dumps(found))
