"""Keep passwords, keys and tokens out of all that a run prints or stores."""

import os
import re
from collections.abc import Mapping
from typing import Any

REDACTED = "REDACTED"

# Not every name that ends in "token" or "key" holds a secret: eos_token and input_key do not.
_SECRET_NAME = (
    r"(?:[\w-]*[_-])?(?:secret|password|passwd|passphrase|credentials?|authorization"
    r"|(?:api|access|secret|private|account|subscription)[_-]?key"
    r"|(?:hf|hub|api|auth|access|session|bearer|refresh|security|sas|github)[_-]?token)"
    r"|token"
)
# Each has the text that stays as its first group, and the secret as its second.
_PLACES = [
    re.compile(rf"""(["'](?:{_SECRET_NAME})\\?["']\s*:\s*\\?["'])((?:[^"'\\]|\\[^"'])+)""", re.IGNORECASE),  # in JSON
    re.compile(r"(://[^/\s:@]*:)([^/\s]+)(?=@)"),  # a URL's password
    re.compile(r"(://)([^/\s:@]{16,})(?=@)"),  # a token in place of a URL's user
    re.compile(rf"""([?&](?:{_SECRET_NAME}|key|sig)=)([^&\s"']+)""", re.IGNORECASE),  # in a URL's query
]
_SHORTEST_SECRET = 8  # shorter text would also be found where it means something else

_seen: set[str] = set()


def redact(text: str) -> str:
    """Hide what stands in a secret's place, and any secret that the flags or the environment hold."""
    for secret in sorted(_seen | _in_environment(), key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return _hide_places(text)


def remember_secrets(flags: Mapping[str, Any]) -> None:
    """From now on `redact` hides the secrets in these flags wherever they appear."""
    _seen.update(*map(_in_places, map(str, flags.values())))


def redacted_flags(values: Mapping[str, Any]) -> dict[str, Any]:
    """Flags as they may be stored."""
    return {name: _redacted_value(value) for name, value in values.items()}


def _redacted_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_redacted_value(each) for each in value]
    return _hide_places(value) if isinstance(value, str) else value


def _hide_places(text: str) -> str:
    for place in _PLACES:
        text = place.sub(rf"\1{REDACTED}", text)
    return text


def _in_places(text: str) -> set[str]:
    return {found[2] for place in _PLACES for found in place.finditer(text) if len(found[2]) >= _SHORTEST_SECRET}


def _in_environment() -> set[str]:
    secrets = set()
    for name, value in os.environ.items():
        if re.fullmatch(_SECRET_NAME, name, re.IGNORECASE) and len(value.strip()) >= _SHORTEST_SECRET:
            secrets.add(value.strip())
        elif "://" in value:
            secrets |= _in_places(value)
    return secrets
