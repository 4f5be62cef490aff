"""Loads numpy and sympy, and makes their randomness and Python's a function of one seed."""

import importlib
import os
import random
from typing import Any

true_urandom = os.urandom

_PRELOADED = "cmath decimal fractions heapq itertools statistics numpy.linalg numpy.random".split()
_entropy = random.Random(0)


def load() -> None:
    # Generators that are given no seed, such as `default_rng()` and those that sympy makes on import, ask the system.
    seed_from = random.Random.seed

    def seed_from_entropy(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed_from(self, _entropy.getrandbits(128) if a is None else a, version)

    random.Random.seed = seed_from_entropy  # type: ignore[method-assign]
    vars(random).update(_urandom=_entropy.randbytes, seed=vars(random)["_inst"].seed)
    vars(os).update(urandom=_entropy.randbytes)
    for name in _PRELOADED:
        importlib.import_module(name)
    import sympy

    # sympy imports much of itself on first use, which each session would pay for again.
    x = sympy.Symbol("x")
    str(sympy.solve(x**2 - 2, x))
    sympy.simplify(sympy.sin(x) ** 2 + sympy.cos(x) ** 2)
    sympy.integrate(x * sympy.exp(x), x)


def seed(value: int) -> None:
    import numpy
    import sympy.core.random

    _entropy.seed(f"entropy {value}")
    random.seed(value)
    numpy.random.seed(value % 2**32)
    sympy.core.random.seed(value)
