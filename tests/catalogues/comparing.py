import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

import torchweld

CALLS = 10


def compare(case, backend):
    """The first difference from eager, or None, and the compiled program."""
    torch.manual_seed(0)
    reference, call_reference = case.build()
    torch.manual_seed(0)
    candidate, call_candidate = case.build()
    compiled = torchweld.compile(candidate, backend=backend)
    for number in range(CALLS):
        want = _observe(call_reference, reference, number)
        try:
            got = _observe(call_candidate, compiled, number)
        except Exception as error:
            return f"call {number} raises {type(error).__name__}: {error}", compiled
        if found := _difference(got, want):
            return f"call {number}: {found}", compiled
    return None, compiled


def _observe(call, entry, number):
    torch.manual_seed(number)
    seen = {**call(entry, number), "random stream": torch.get_rng_state()}
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(seen)[0]}


def _difference(got, want):
    if unmatched := got.keys() ^ want.keys():
        return f"only one has {min(unmatched)}"
    for place, theirs in want.items():
        ours = got[place]
        if type(ours) is not type(theirs):
            return f"{place} is a {type(ours).__name__}, and in eager a {type(theirs).__name__}"
        if isinstance(theirs, (torch.Tensor, float)):
            try:
                torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)
            except AssertionError as error:
                return f"{place}: {' '.join(str(error).split())}"
        elif ours != theirs:
            return f"{place} is {ours!r}, and in eager {theirs!r}"
    return None


def compiled_answers(compiled):
    (program,) = torchweld.report(compiled).to_dict()["programs"]
    return program["calls"] - program["eager_calls"]
