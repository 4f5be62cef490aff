"""Check the arguments that the model gives a function against its type hints, and convert them to those types."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from grpocli.tools.dialects import literal

_LENIENT = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


class Parameters:
    """One function's parameters. One without a hint takes anything."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._signature = inspect.signature(function)
        hints = typing.get_type_hints(function, include_extras=True) if inspect.isroutine(function) else {}
        # Each is checked as a tuple of one, since pydantic takes no configuration for a model or a dataclass itself.
        self._adapters: dict[str, TypeAdapter[Any]] = {
            name: TypeAdapter(tuple[hints[name]], config=_LENIENT)  # type: ignore[valid-type]
            for name, parameter in self._signature.parameters.items()
            if name in hints and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        """Raises TypeError, with a message for the model, if they do not fit."""
        bound = self._signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            is_default_none = value is None and self._signature.parameters[name].default is None
            if name in self._adapters and not is_default_none:
                bound.arguments[name] = self._converted(name, value)
        return bound

    def _converted(self, name: str, value: Any) -> Any:
        try:
            return self._adapters[name].validate_python((value,))[0]
        except ValidationError as error:
            faults = dict.fromkeys(each["msg"] for each in error.errors())
        if isinstance(value, str):  # Llama quotes every argument, also a list.
            with suppress(ValueError):
                return self._adapters[name].validate_python((literal(value),))[0]
        raise TypeError(f"The argument {name} does not fit. {'. '.join(faults)}.")
