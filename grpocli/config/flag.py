"""One flag: how it is declared, and how its text becomes a value."""

import math
from dataclasses import dataclass, field
from enum import Enum
from itertools import takewhile
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from grpocli.errors import UserError

_NOTHING = (None, "None", "none", "")


class OnResume(Enum):
    """Whether a flag may differ from the checkpoint's."""

    FREE = "free"  # the experiment stays the same
    FORK = "fork"  # another experiment, so only in another run folder
    FIXED = "fixed"  # the checkpoint would be misread


def is_plugin(value: str) -> bool:
    return ":" in value


def flag(default: Any, help: str, **details: Any) -> Any:
    """Declare a section's field as a flag; `details` are the optional fields of `Flag`."""
    return field(default=default, metadata={"help": help, **details})


@dataclass(frozen=True)
class Flag:
    """One flag's type, default, help and bounds."""

    name: str
    section: str
    annotation: Any
    default: Any
    help: str
    topic: str
    on_resume: OnResume
    alias: str | None = None
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    takes_plugin: bool = False  # file.py:name, beside its choices
    accumulates: bool = False  # its text is a list with commas, to which repeating the flag adds

    @property
    def optional(self) -> bool:
        return get_origin(self.annotation) in (Union, UnionType) and NoneType in get_args(self.annotation)

    @property
    def kind(self) -> Any:
        return get_args(self.annotation)[0] if self.optional else self.annotation

    @property
    def choices(self) -> tuple[Any, ...]:
        return get_args(self.kind) if get_origin(self.kind) is Literal else ()

    @property
    def repeatable(self) -> bool:
        return get_origin(self.kind) is tuple

    @property
    def value_hint(self) -> str:
        if self.kind is bool:
            return ""
        return "|".join(self._spelt_choices) or {int: "N", float: "X"}.get(self.kind, "TEXT")

    @property
    def _spelt_choices(self) -> list[str]:
        return [*map(str, self.choices), *(["file.py:name"] if self.takes_plugin else [])]

    def parse(self, value: Any) -> Any:
        """The checked value for command-line text, or for a value given from Python."""
        if self.repeatable:
            values = tuple(value) if isinstance(value, list | tuple) else (value,)
            if any(map(callable, values)):
                raise UserError(f"--{self.name} takes names and not functions. Write it as file.py:function_name.")
            return values
        if self.accumulates and isinstance(value, list | tuple):
            value = ",".join(reversed(list(takewhile(lambda each: each not in _NOTHING, reversed(value)))))
        if self.optional and value in _NOTHING:
            return None
        if self.takes_plugin and is_plugin(str(value)):
            return str(value)
        if self.choices:
            for choice in self.choices:
                if str(choice) == str(value):
                    return choice
            raise UserError(f"--{self.name} is {value!r}; choose one of {', '.join(self._spelt_choices)}.")
        if self.kind is bool:
            if str(value).lower() not in ("true", "false"):
                raise UserError(f"--{self.name} is a switch; give True or False, not {value!r}.")
            return str(value).lower() == "true"
        return self._parse_number(str(value)) if self.kind in (int, float) else str(value)

    def _parse_number(self, text: str) -> float:
        try:
            number: float = self.kind(text)
        except ValueError:
            wanted = "a whole number" if self.kind is int else "a number"
            raise UserError(f"--{self.name} needs {wanted}, not {text!r}.") from None
        requirements = {
            "finite": self.kind is int or math.isfinite(number),
            f"at least {self.at_least}": self.at_least is None or number >= self.at_least,
            f"above {self.above}": self.above is None or number > self.above,
            f"at most {self.at_most}": self.at_most is None or number <= self.at_most,
            f"below {self.below}": self.below is None or number < self.below,
        }
        for requirement, met in requirements.items():
            if not met:
                raise UserError(f"--{self.name} must be {requirement}, not {text}.")
        return number
