"""``stored_plan.toml`` is what release 90acfed wrote for this program. An edit here makes that plan stale."""

import zlib


def program(x, flags):
    y = (x * 2).sin() + zlib.crc32(b"key") % 3
    flags.append(1)
    return (y * 2).sin() + y.cos()
