"""Separate the interleaved output of several processes."""

import re
from collections import defaultdict
from functools import lru_cache

_LABEL = (
    r"\[(?:rank ?|default|Rank )\d{1,6}\]:?|\[\d{1,4},\d{1,6}\]<std(?:err|out)>:|\[pod/[\w./-]{1,200}\]"
    r"|\([\w.:=\- ]{0,80}pid=\d{1,9}(?:, ip=[\d.]{7,15})?\)"
)
_LABELS = re.compile(rf"((?:{_LABEL})(?: {{0,3}}(?=[(\[])(?:{_LABEL})){{0,3}})")
_HAS_LABEL = ("[rank", "[default", "[Rank", "pid=", "]<std", "[pod/")
_SLURM_TASK = re.compile(r"\n {0,4}(\d{1,5}): ")
_COMPOSE_SERVICE = re.compile(r"\n([a-z][\w.-]{0,60}) {1,30}\| ")
_RANKS = tuple(
    re.compile(pattern) for pattern in (r"[Rr]ank[ =]?(\d+)", r"default(\d+)", r",(\d+)\]<", r"TP(\d+)", r"DP(\d+)")
)


def by_writer(block: str) -> dict[str, str]:
    """Each process's share of a block, under the label that its lines carry. Unlabelled lines are under ``""``."""
    if " | " in block:
        block = _COMPOSE_SERVICE.sub(lambda match: f"\n({match[1]} pid=0)", block)
    block = _SLURM_TASK.sub(lambda match: f"\n[rank{match[1]}]:", block)
    if not any(sign in block for sign in _HAS_LABEL):
        return {"": block}
    first, *rest = _LABELS.split(block)
    shares: defaultdict[str, list[str]] = defaultdict(list)
    shares[""].append(first)
    for label, text in zip(rest[0::2], rest[1::2], strict=True):
        own, _, unlabelled = text.partition("\n")
        shares[_writer(label)].append(own)
        if unlabelled and not unlabelled.isspace():
            shares[""].append(unlabelled.rstrip(" ").removesuffix("\n"))
    return {label: "\n" + "\n".join(lines) for label, lines in shares.items()}


@lru_cache(maxsize=4096)
def _writer(labels: str) -> str:
    """Where newlines were lost, an empty line's label runs into the next one, so the last of each kind counts."""
    return "".join({label[:3] if label[0] == "[" else "(": label for label in re.findall(_LABEL, labels)}.values())


@lru_cache(maxsize=4096)
def rank_of(label: str) -> int | None:
    return next((int(match[1]) for pattern in _RANKS if (match := pattern.search(label))), None)
