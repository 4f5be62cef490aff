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
_NAME_IN_A_QUERY = r"key|sig|signature|app_?(?:id|key)"
# Each has the text that stays as its first group, and the secret as its second.
_IN_URLS = [
    re.compile(r"(://[^/\s:@]*:)([^/\s]+)(?=@)"),  # a password
    re.compile(r"(://)([^/\s:@]{16,})(?=@)"),  # a token in place of the user
    re.compile(rf"""([?&](?:{_SECRET_NAME}|{_NAME_IN_A_QUERY})=)([^&\s"'\\]+)""", re.IGNORECASE),
]
_PLACES = [
    re.compile(rf"""(["'](?:{_SECRET_NAME})\\?["']\s*:\s*\\?["'])((?:[^"'\\]|\\[^"'])+)""", re.IGNORECASE),  # in JSON
    *_IN_URLS,
]
_SHORTEST_SECRET = 8  # shorter text would also be found where it means something else
# It opens with 16 or more letters and digits in one word, as keys do, and as paths and the names of weights do not.
_KEY = r"(?=[\w+-]{0,64}\d)(?=[\w+-]{0,64}[a-zA-Z])[\w+-]{16}(?:[\w.~+/-]*[\w=])?"
_VARIABLE_OF_A_SERVICE = re.compile(r"\w+_(?:KEY|TOKEN|PAT)", re.IGNORECASE)  # as SERPER_KEY
_VARIABLE_OF_A_PASSWORD = re.compile(r"\w+(?:_PASS|_PWD|_PW|_AUTH|_COOKIE)", re.IGNORECASE)  # as DB_PASS
# How errors quote a key that only the user's code holds: "Bearer …", "api_key='…'", "Incorrect API key provided: …".
_QUOTED_KEY = re.compile(
    rf"""((?:bearer|basic|key|token|secret|password)(?:\ provided|\ is)?[\s:="']{{1,4}}){_KEY}
    |\b(?=sk-|hf_|ghp_|tvly-|AIza){_KEY}""",
    re.IGNORECASE | re.VERBOSE,
)
# A value of any shape that an error labels as a secret: "password=…", "Bearer …", or a header such as "Cookie: …".
_LABELLED = re.compile(
    rf"""(\b(?:password|passwd|passphrase|pwd|secret|api[_-]?key)=["']?)(?!None\b)(?:(?<=["'])[^"'\n]+|[^\s"'&;,)]+)
    |((?<![\w-])(?:bearer\ |(?:{_SECRET_NAME})(?:=|:\ )["']?))
        (?=[^\s"']{{0,64}}\d)[\w.~+/!@#$%^*=-]{{{_SHORTEST_SECRET},}}
    |(\bcookie["']?:\ ?["']?)[\w.-]+=[^\s"';]*(?:;\ [\w.-]+=[^\s"';]*)*""",
    re.IGNORECASE | re.VERBOSE,
)
_WORD = re.compile(r"[\w+-]+")
_JSON_WEB_TOKEN = re.compile(r"\beyJ[\w-]+\.[\w-]+\.[\w-]*")
_UNBROKEN = re.compile(r"[A-Za-z0-9]{16,}")
_PART_OF_A_NAME = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SHORTEST_MEAN_PART = 3  # Qwen3ForCausalLM has 3.2 characters to a part, and random text has about 2.
_MOST_NUMBERS = 2  # in a name, as in Wav2Vec2Model

_seen: set[str] = set()


def redact(text: str) -> str:
    """Hide what stands in a secret's place, and any secret that the flags or the environment hold."""
    return _hide_places(_hide_known(text))


def redact_error(text: str) -> str:
    """For what users' code raises, which may quote a key that the code itself holds."""
    return _LABELLED.sub(rf"\1\2\3{REDACTED}", _QUOTED_KEY.sub(rf"\1{REDACTED}", redact(text)))


def redact_exception(text: str) -> str:
    """As `redact_error`, and also hides random words that have no label. That includes hashes, which look the same."""
    text = _JSON_WEB_TOKEN.sub(REDACTED, redact_error(text))
    return _WORD.sub(lambda word: REDACTED if any(map(_is_random, _UNBROKEN.findall(word[0]))) else word[0], text)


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


def _is_random(letters_and_digits: str) -> bool:
    if re.fullmatch(r"\d+(?:[eE]\d*)?j?", letters_and_digits):  # a number, or a float's digits and exponent
        return False
    parts = _PART_OF_A_NAME.findall(letters_and_digits)
    numbers = sum(map(str.isdigit, parts))
    if numbers > _MOST_NUMBERS or (numbers and re.fullmatch(r"[0-9a-f]+|[0-9A-F]+", letters_and_digits)):
        return True
    return len(letters_and_digits) < _SHORTEST_MEAN_PART * len(parts)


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
        if _holds_a_secret(name, value.strip()):
            secrets.add(value.strip())
        elif "://" in value:
            secrets |= _in_places(value)
    return secrets


def _holds_a_secret(name: str, value: str) -> bool:
    if len(value) < _SHORTEST_SECRET:
        return False
    if re.fullmatch(rf"{_SECRET_NAME}|\w+PASSWORD", name, re.IGNORECASE):  # as PGPASSWORD
        return True
    if _VARIABLE_OF_A_PASSWORD.fullmatch(name):  # A plain word or a path is more likely a setting.
        return not value.isalpha() and not value.startswith("/")
    return bool(_VARIABLE_OF_A_SERVICE.fullmatch(name) and re.fullmatch(_KEY, value))
