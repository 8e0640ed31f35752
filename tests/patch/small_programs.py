"""One small program for each form, and some that have none. The tests patch a copy of this file."""

import ctypes
import ctypes.util
import importlib.metadata
import io
import logging
import threading
import warnings

import numpy as np
import scipy.ndimage
import scipy.optimize
import scipy.special
import torch
from torch import nn

log = logging.getLogger(__name__)
lock = threading.Lock()
journal = io.StringIO()
libc = ctypes.CDLL(ctypes.util.find_library("c"))
libc.memmove.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]


def body(x):
    return (x * 2).sin() + x.cos()


def validates(x):
    if x.dim() == 2 and (x > 50).any():  # Zürich: no value is so large
        raise ValueError('the "values" are\ntoo large')
    assert torch.isfinite(x).all(), f"bad input of shape {x.shape}"
    return body(x)


def assumes(x):
    y = body(x) if not x.sum() > 100 else -x
    return y + 1 if bool(x.max() < 70) else y


def reads_a_truth(x):
    is_small = (x.abs() < 50).all().item()
    return body(x) if is_small else -x


def compares_a_number(x):
    count = (x < 50).sum().item()
    return body(x) if count > 3 and count - 1 else -x


def loops_over_a_count(x):
    for _ in range(int((x[0] < 50).sum())):
        x = body(x)
    return x


def compares(x):
    if torch.equal(x, x.clamp(max=50)) and (x + 0).allclose(x.clamp(min=-50), atol=1e-3):
        return body(x)
    return -x


def talks(x):
    y = x * 1
    print("half way", y.add_(1).shape)
    log.warning("rows: %d", len(x))
    warnings.warn("old", stacklevel=1)
    return body(y)


def locks(x):
    with lock:
        return body(x)


def probes(x):
    return body(x) * (2 if importlib.metadata.distribution("numpy") is not None else 3)


def flips(x):
    y = body(x)
    if x.sum() > 0:  # noqa: SIM108
        # double it
        y = y * 2
    else:
        y = y - 1  # lower it
    return body(y)


def halves(x):
    x = x * 30
    while x.abs().max() > 1:
        x = x / 2
    return body(x)


def looks_up(x):
    return body(x) * torch.arange(8.0)[(x > 0).sum() % 8]


def calls_scipy(x):
    return body(torch.from_numpy(scipy.special.erf(body(x).numpy())))


def matches(x):
    rows, columns = scipy.optimize.linear_sum_assignment(body(x).numpy())
    return body(x)[torch.as_tensor(rows), torch.as_tensor(columns)]


def enlarges(x):
    return body(torch.from_numpy(scipy.ndimage.zoom(body(x).numpy(), 2, order=1)))


def calls_c(x):
    y = body(x)
    out = torch.empty(4)
    libc.memmove(out.data_ptr(), y.data_ptr(), 16)  # the first row
    return body(y) + out


def calls_c_in_steps(x):
    y, out = body(x), torch.empty(4)
    source = ctypes.c_void_p(y.data_ptr())
    # the first row
    libc.memmove(
        out.data_ptr(),
        source,
        16,
    )
    return body(y) + out


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(4, 4)

    def forward(self, x):
        return body(self.cell(x)[0])


def writes(x):
    journal.write("a record\n")
    return body(x)


def draws(x):
    return body(x) + torch.from_numpy(np.random.rand(4))


def goes_both_ways(x):
    if x.sum() > 0:
        return body(x)
    return -x


def chooses(x):
    scale = x[0] if x.sum() > 0 else x[1] - 1
    return body(x) * scale


def selects(x):
    return body(x)[(x > 0).sum() % 3]


def lists(x):
    return body(x) * x[0].tolist()[1]


def dampens(x):
    y = body(x)
    if x.sum() > 0:
        y = y / 2
    return body(y)


def flips_in_place(x):
    y = kept = body(x)
    if x.sum() > 0:
        y = y / 2
    y.add_(1)
    return kept + y
