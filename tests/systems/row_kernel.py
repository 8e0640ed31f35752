"""A Triton kernel that works in place and takes a size as a constexpr."""

import triton
import triton.language as tl


@triton.jit
def _add_ramp(rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = rows + tl.program_id(0) * WIDTH + columns
    tl.store(row, tl.load(row, mask=columns < WIDTH) + columns / WIDTH, mask=columns < WIDTH)


def add_ramp(x):
    """Add a ramp from 0 to 1 to each row, of up to 16 values. Returns the squares."""
    _add_ramp[(x.shape[0],)](x, x.shape[1], BLOCK=16)
    return x * x
