"""Reinforcement learning on verifiable maths rewards with the GRPO family."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

__version__ = "0.1.0"


class _MovedModules:
    """Last on the import path, so only a program that asks for a module under its old name loads `released`."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> Any:
        return import_module("grpocli.released").moved_module(name) if name.startswith("grpocli.") else None


sys.meta_path.append(_MovedModules)


def old_names(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for a module in which something has been renamed."""

    def find(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return import_module("grpocli.released").renamed(module, name)

    return find
