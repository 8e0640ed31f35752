import os
import random

import numpy as np
import torch

BACKEND = "aot_eager"


def both_ways(work):
    """Save what ``work(compiled=False)`` and ``work(compiled=True)`` return, each with the streams' next draws."""
    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        results.append([work(compiled), torch.rand(1), float(np.random.rand()), random.random()])
    torch.save(results, f"results.{os.environ.get('RANK', '0')}.pt")
