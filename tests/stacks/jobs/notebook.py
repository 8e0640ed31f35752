"""Cells that are run again after an edit, in IPython's own shell."""

from both_ways import BACKEND, both_ways
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

HELPER = """
import inspect
def helper(x):
    width = len(inspect.getsource(helper))
    return x.{operator}() * width if x.isfinite().all() else x
"""
MODEL = """
class Model(torch.nn.Linear):
    def forward(self, x):
        return helper(super().forward(x)) + {offset} * scale
model = compile(Model(4, 4))
"""
USE = "results += [model(torch.randn(2, 4)).detach() for _ in range(5)]"
CELLS = [
    "import torch; results, scale = [], 1.0",
    HELPER.format(operator="sin"),
    MODEL.format(offset=1),
    USE,
    HELPER.format(operator="cos"),
    USE,
    "scale = 3.0",
    USE,
    MODEL.format(offset=2),
    USE,
]


def work(compiled):
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), ipython_dir="ipython")
    options = f"backend={BACKEND!r}"
    for cell in [f"compile = lambda model: {f'torch.compile(model, {options})' if compiled else 'model'}", *CELLS]:
        shell.run_cell(cell).raise_error()
    return shell.user_ns["results"]


both_ways(work)
