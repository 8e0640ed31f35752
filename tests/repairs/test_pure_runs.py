"""What a pure run lets a piece do, and where it stops one."""

import bisect
import collections
import dataclasses
import functools
import hashlib
import heapq
import importlib.util
import inspect
import io
import itertools
import json
import os
import random
import threading
import time

import numpy as np
import pytest
import torch

from torchweld.purity.functions import is_in_cache
from torchweld.purity.reading import Stale, Stopped
from torchweld.purity.run import PureRun

COUNT = 0


class World:
    """State of every sort, for pieces to try and change."""

    shared = 0

    def __init__(self):
        self.items, self.table, self.names = [3, 1, 2], {"a": [1]}, {"a"}
        self.counts = collections.defaultdict(int)
        self.digest, self.stream, self.lock = hashlib.md5(), io.StringIO(), threading.Lock()
        self.tensor, self.array = torch.ones(3), np.ones(3)
        self.weight = torch.ones(1, requires_grad=True)
        self.numbers, self.dice = itertools.count(), random.Random(1)
        self.calls = self.__private = 0

    def bump(self, *given):
        self.calls += 1
        return self.calls

    counting = property(bump)
    __call__ = __getitem__ = bump

    @functools.cached_property
    def lazy(self):
        return 1

    def private(self):
        return self.__private

    def state(self):
        plain = {name: repr(value) for name, value in vars(self).items()}
        hooks = len(self.weight._backward_hooks or ())
        own = self.digest.hexdigest(), self.stream.getvalue(), self.dice.getstate(), self.weight.grad, hooks
        return plain, own, COUNT, World.shared, torch.is_grad_enabled(), np.geterr()


@dataclasses.dataclass
class Pair:
    first: int
    rest: list = dataclasses.field(default_factory=list)


class Box:
    def __init__(self, value):
        self.value = value
        self.value += 1


def assigns_a_global(world):
    global COUNT
    COUNT += 1


def assigns_on_a_class(world):
    World.shared = 1


def extends_through_an_alias(world):
    alias = world.items
    alias += [1]


def extends_what_its_own_list_holds(world):
    mine = [world.items]
    mine[0] += [1]


def writes_to_a_view(world):
    world.tensor.view(3, 1)[0] = 5


def swallows_the_stop(world):
    try:
        world.items.append(1)
    except BaseException:
        return 1


def takes_a_lock(world):
    with world.lock:
        return 1


def deletes(world):
    del world.table["a"]


def unpacks_an_iterator(world):
    first, second = itertools.islice(world.numbers, 2)
    return first + second


EFFECTS = [
    assigns_a_global,
    assigns_on_a_class,
    extends_through_an_alias,
    extends_what_its_own_list_holds,
    writes_to_a_view,
    swallows_the_stop,
    takes_a_lock,
    deletes,
    unpacks_an_iterator,
    lambda world: world.bump(),
    lambda world: world(),
    lambda world: world[0],
    lambda world: world.counting,
    lambda world: hasattr(world, "counting"),
    lambda world: world.lazy,
    lambda world: sorted([1, 2], key=world.bump),
    lambda world: list(map(world.items.append, [1])),
    lambda world: list(itertools.islice(world, 2)),
    lambda world: functools.partial(world.bump)(),
    lambda world: setattr(world, "calls", 1),
    lambda world: vars(world).update(calls=1),
    lambda world: world.table.get("a").pop(),
    lambda world: world.names.add("b"),
    lambda world: world.counts["new"],
    lambda world: heapq.heappush(world.items, 0),
    lambda world: bisect.insort(world.items, 0),
    lambda world: random.shuffle(world.items),
    lambda world: world.dice.seed(2),
    lambda world: world.digest.update(b"a"),
    lambda world: world.stream.write("a"),
    lambda world: next(world.numbers),
    lambda world: world.tensor.detach().add_(1),
    lambda world: world.tensor.requires_grad_(),
    lambda world: torch.add(world.tensor, 1, out=world.tensor),
    lambda world: torch.nn.functional.hardtanh(world.tensor, 0, 0.5, True),
    lambda world: torch.from_numpy(world.array).zero_(),
    lambda world: world.tensor.numpy().fill(0),
    lambda world: np.add(world.array, 1, world.array),
    lambda world: np.clip(world.array, 0, 0.5, world.array),
    lambda world: np.add.at(world.array, [0], 1),
    lambda world: np.seterr(all="raise"),
    lambda world: world.weight.sum().backward(),
    lambda world: world.weight.register_hook(print),
    lambda world: torch.set_grad_enabled(False),
    lambda world: torch.manual_seed(1),
    lambda world: print("a"),
    lambda world: time.monotonic(),
    lambda world: (n for n in world.items),
]


@pytest.mark.parametrize("piece", EFFECTS)
def test_an_effect_is_stopped_before_it_happens(piece):
    world = World()
    before = world.state()
    with pytest.raises(Stopped) as stopped:
        PureRun([]).result_of(piece, [world])
    assert world.state() == before and "source" not in stopped.value.reason


def builds_things(world):
    found, total = {}, 0
    for position, item in enumerate(sorted(world.items, key=lambda item: -item)):
        found.setdefault(item % 2, []).extend([position])
        found[item] = [0] * item
        total += item
    pair, mask = Pair(total), torch.zeros(3)
    pair.first += Box(2).value
    mask[1:] += world.tensor[1:]
    return found, pair, (mask * 2).add_(1).tolist()


def probes_a_package(world):
    try:
        import no_such_package  # noqa: F401
    except ImportError:
        return False
    return True


PURE = [
    builds_things,
    probes_a_package,
    lambda world: world.private(),
    lambda world: bisect.bisect_right(sorted(world.items), 2),
    lambda world: hashlib.sha1(json.dumps(world.table).encode()).hexdigest(),
    lambda world: list(inspect.signature(world.bump).parameters),
    lambda world: importlib.util.find_spec("no_such_package") is None,
    lambda world: os.environ.get("NO_SUCH_VARIABLE", "1"),
    lambda world: getattr(world, "missing", 4),
    lambda world: np.cumsum(world.array * 2).tolist(),
    lambda world: random.Random(3).random(),
    lambda world: torch.rand(2, generator=torch.Generator().manual_seed(1)).tolist(),
]


@pytest.mark.parametrize("piece", PURE)
def test_pure_code_runs(piece):
    assert PureRun([], streams=()).result_of(piece, [World()]) == piece(World())


def test_draws_of_every_sort_are_taken_back():
    own = random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator()

    def piece(python, numpy, legacy, torchs):
        mine = python.gauss(0, 1), numpy.normal(), legacy.randn(), torch.rand((), generator=torchs).item()
        return (*mine, random.random(), np.random.rand(), torch.rand(()).item())

    take_backs = []
    run = PureRun(take_backs)
    drawn = run.result_of(piece, own)
    for take_back in reversed(take_backs):
        take_back()
    assert drawn == piece(*own) and run.drawn == {"own", "random", "numpy", "torch"}


@pytest.mark.parametrize("draw", [random.random, np.random.rand, functools.partial(torch.rand, 1)])
def test_a_stream_that_was_not_allowed_stops_the_run(draw):
    with pytest.raises(Stopped, match="draws"):
        PureRun([], streams=()).result_of(draw, [])


def test_what_the_call_has_written_is_not_read():
    world = World()
    for stale, piece in [
        (Stale(objects=frozenset([id(world.table["a"])])), lambda world: json.dumps(world.table)),
        (Stale(objects=frozenset([id(World)])), lambda world: world.shared),
        (Stale(global_names=frozenset(["COUNT"])), lambda world: COUNT),
        (Stale(tensors=[world.tensor[1:]]), lambda world: world.tensor.tolist()),
    ]:
        assert PureRun([]).result_of(piece, [world]) == piece(world)
        with pytest.raises(Stopped, match="changed"):
            PureRun([], stale=lambda stale=stale: stale).result_of(piece, [world])


@pytest.mark.parametrize("options", [{"maxsize": None}, {"maxsize": 8}, {"maxsize": 8, "typed": True}])
def test_a_cache_is_asked_without_being_filled(options):
    cached = functools.lru_cache(**options)(lambda *args, **kwargs: {})
    for args, kwargs in [((), {}), ((1,), {}), (("a",), {}), ((1.5,), {}), ((1, 2), {}), ((1,), {"b": 2})]:
        assert not is_in_cache(cached, args, kwargs)
        cached(*args, **kwargs)
        assert is_in_cache(cached, args, kwargs)
