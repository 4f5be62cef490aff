"""Keep passwords, keys and tokens out of all that a run prints or stores."""

import json
import os
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import quote

REDACTED = "REDACTED"

# Not every name that ends in "token" or "key" holds a secret: eos_token and input_key do not.
_SECRET_NAME = (
    r"(?:[\w-]*[_-])?(?:secret|password|passwd|passphrase|credentials?|authorization"
    r"|(?:api|access|secret|private|account|subscription)[_-]?key"
    r"|(?:hf|hub|api|auth|access|session|bearer|refresh|security|sas|github)[_-]?token)"
    r"|token"
)
# Each has the text that stays as its first group, and the secret as its second.
_IN_URLS = [
    re.compile(r"(://[^/\s:@]*:)([^/\s]+)(?=@)"),  # a password
    re.compile(r"(://)([^/\s:@]{16,})(?=@)"),  # a token in place of the user
    re.compile(rf"""([?&](?:{_SECRET_NAME}|key|sig)=)([^&\s"'\\]+)""", re.IGNORECASE),  # in the query
]
_PLACES = [
    re.compile(rf"""(["'](?:{_SECRET_NAME})\\?["']\s*:\s*\\?["'])((?:[^"'\\]|\\[^"'])+)""", re.IGNORECASE),  # in JSON
    *_IN_URLS,
]
_SHORTEST_SECRET = 8  # shorter text would also be found where it means something else
# It opens with 16 or more letters and digits in one word, as keys do, and as paths and the names of weights do not.
_KEY = r"(?=[\w+-]{0,64}\d)(?=[\w+-]{0,64}[a-zA-Z])[\w+-]{16}(?:[\w.~+/-]*[\w=])?"
_VARIABLE_OF_A_SERVICE = re.compile(r"\w+_(?:KEY|TOKEN|PAT)", re.IGNORECASE)  # as SERPER_KEY
# How errors quote a key that only the user's code holds: "Bearer …", "api_key='…'", "Incorrect API key provided: …".
_QUOTED_KEY = re.compile(
    rf"""((?:bearer|basic|key|token|secret|password)(?:\ provided|\ is)?[\s:="']{{1,4}}){_KEY}
    |\b(?=sk-|hf_|ghp_|tvly-|AIza){_KEY}""",
    re.IGNORECASE | re.VERBOSE,
)

_seen: set[str] = set()


def redact(text: str) -> str:
    """Hide what stands in a secret's place, and any secret that the flags or the environment hold."""
    return _hide_places(_hide_known(text))


def redact_error(text: str) -> str:
    """For what users' code raises, which may quote a key that the code itself holds."""
    return _QUOTED_KEY.sub(rf"\1{REDACTED}", redact(text))


def redact_data(text: str) -> str:
    """For what users' code returns. A task may be about made-up passwords, so only real or likely keys are hidden."""

    def hide_if_key(found: re.Match[str]) -> str:
        return found[1] + REDACTED if re.fullmatch(_KEY, found[2]) else found[0]

    text = _hide_known(text)
    for place in _IN_URLS if "://" in text or "?" in text else ():
        text = place.sub(hide_if_key, text)
    return text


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


def _hide_known(text: str) -> str:
    for secret in sorted(_seen | _in_environment(tuple(os.environ.items())), key=len, reverse=True):
        for spelling in {secret, quote(secret, safe=""), json.dumps(secret)[1:-1]}:
            text = text.replace(spelling, REDACTED)
    return text


def _hide_places(text: str) -> str:
    for place in _PLACES:
        text = place.sub(rf"\1{REDACTED}", text)
    return text


def _in_places(text: str) -> set[str]:
    return {found[2] for place in _PLACES for found in place.finditer(text) if len(found[2]) >= _SHORTEST_SECRET}


@lru_cache(1)
def _in_environment(variables: tuple[tuple[str, str], ...]) -> set[str]:
    secrets = set()
    for name, value in variables:
        is_named_so = re.fullmatch(_SECRET_NAME, name, re.IGNORECASE) and len(value.strip()) >= _SHORTEST_SECRET
        if is_named_so or (_VARIABLE_OF_A_SERVICE.fullmatch(name) and re.fullmatch(_KEY, value.strip())):
            secrets.add(value.strip())
        elif "://" in value:
            secrets |= _in_places(value)
    return secrets
