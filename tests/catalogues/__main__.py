"""Hold the modules of torch's module_db and the optimizers of its optim_db to eager. Exits with 1 if one differs."""

import argparse
import contextlib
import gc
import io
import os
import re
import sys
import warnings

from catalogues.cases import module_cases, optimizer_cases
from catalogues.comparing import compare, compiled_answers


def run(title, cases, backend):
    """Prints each case that differs or never ran compiled, then the counts. Returns how many differ."""
    differing = ran_compiled = 0
    for case in cases:
        with contextlib.redirect_stderr(io.StringIO()):
            found, compiled = compare(case, backend)
        differing += bool(found)
        ran_compiled += bool(compiled_answers(compiled))
        if found or not compiled_answers(compiled):
            print(f"{case.name}: {found or 'equal, but never ran compiled'}", flush=True)
        gc.collect()
        gc.freeze()
    print(f"{len(cases)} cases of {title}, {differing} differ from eager, {ran_compiled} ran compiled", flush=True)
    return differing


def main():
    parser = argparse.ArgumentParser(prog="python -m catalogues", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases whose names match, such as 'nn.LSTM,'")
    parser.add_argument("--backend", default="aot_eager")
    parser.add_argument("--samples", type=int, default=2, help="for each optimizer, and each module in each mode")
    options = parser.parse_args()
    os.environ.setdefault("TORCHWELD_STRICT", "1")
    warnings.simplefilter("ignore")
    chosen = {
        title: [case for case in cases(options.samples) if re.search(options.pattern, case.name)]
        for title, cases in (("modules", module_cases), ("optimizers", optimizer_cases))
    }
    if not any(chosen.values()):
        parser.error("no case has such a name")
    return bool(sum(run(title, cases, options.backend) for title, cases in chosen.items() if cases))


if __name__ == "__main__":
    sys.exit(main())
