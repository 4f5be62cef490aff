"""Ask the judge's model through the `openai` client, and keep its credentials out of every message."""

import asyncio
import base64
import json
import logging
import math
import os
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import torch.distributed as dist

try:
    import openai
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError('the judge needs openai: run pip install ".[judge]" in the checkout') from missing

log = logging.getLogger("grpocli.judge")

Messages = list[dict[str, str]]

PATIENCE = 300.0  # seconds for which a failing call is tried again, unless JUDGE_RETRIES is set
_RETRIES_IN_A_ROUND = 6  # the client's own, which back off over about 20 seconds
_SECONDS_BETWEEN_ROUNDS = 5.0
_ABOUT_THE_REQUEST = (400, 413, 422)
_TEMPORARY = (408, 409, 429)  # and every 5xx
_HARMLESS = [{"role": "system", "content": "Reply with one word."}, {"role": "user", "content": "Say YES."}]
_QUOTED_CHARACTERS = 250


class JudgeError(Exception):
    """The endpoint cannot be used. The message holds no credentials."""


class Refused(JudgeError):
    """The endpoint gave no reply to one request, such as one that is too long for its context."""


class TemperatureRefused(Refused):
    """A refusal that mentions the temperature."""


class Reply(NamedTuple):
    """The text of the model's reply, and why it ended."""

    text: str
    finish_reason: str | None


@dataclass(frozen=True)
class Settings:
    """What the JUDGE_ variables say."""

    model: str
    seconds: float  # for one attempt
    retries: int | None
    concurrency: int  # calls at once, over all ranks
    url: str = field(repr=False)  # without its user and password
    authorization: str | None = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def from_environment(cls) -> "Settings":
        url, model, key = (os.environ.get(f"JUDGE_{name}", "").strip() for name in ("URL", "MODEL", "API_KEY"))
        if not (url and model):
            raise LookupError("set JUDGE_URL, such as http://localhost:8000/v1, and JUDGE_MODEL")
        if not (key.isascii() and key.isprintable()):
            raise ValueError("JUDGE_API_KEY holds a line break or another character that a header cannot carry")
        url, user, password = _split_credentials(url)
        authorization, secrets = f"Bearer {key}" if key else None, [key]
        if user or password:
            token = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
            authorization = f"Basic {token}"
            secrets += [token, password or user, unquote(password or user)]
        retries = _number("JUDGE_RETRIES", int, lowest=0)
        seconds = _number("JUDGE_SECONDS", float, lowest=0.001) or 60.0
        concurrency = _number("JUDGE_CONCURRENCY", int, lowest=1) or 64
        return cls(model, seconds, retries, concurrency, url, authorization, tuple(filter(None, secrets)))

    def quote(self, text: str) -> str:
        """The start of a server's text, on one line. Some servers repeat the credentials that they refuse."""
        spellings = {each for secret in self.secrets for each in _spellings(secret)}
        for spelling in sorted(spellings, key=len, reverse=True):
            text = text.replace(spelling, "***")
        return " ".join(text.split())[:_QUOTED_CHARACTERS]


def _spellings(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    return {secret, repr(secret)[1:-1], in_json, in_json.replace("/", "\\/")}


def _split_credentials(url: str) -> tuple[str, str, str]:
    """The URL without them, its user and its password."""
    try:
        parts = urlsplit(url)
        # A / or ? in a password ends the host early, and the rest of the password would be sent and shown as a path.
        is_cut = url.count("@") > parts.netloc.count("@")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not is_cut
    except ValueError:  # its message may quote a part of the password
        is_valid = False
    if not is_valid:
        raise ValueError("JUDGE_URL is not of the form http://host:port/v1; percent-encode a password in it")
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), parts.username or "", parts.password or ""


def _number(variable: str, kind: type, lowest: float) -> Any:
    """None if the variable is not set."""
    text = os.environ.get(variable, "").strip()
    if not text:
        return None
    try:
        number = kind(text)
    except ValueError:
        number = math.nan
    if not lowest <= number < math.inf:
        raise ValueError(f"{variable} is {text!r}: give a {'whole ' * (kind is int)}number of at least {lowest:g}")
    return number


class Endpoint:
    """A chat model behind an OpenAI-style API, for use on one event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = openai.AsyncOpenAI(
            base_url=settings.url,
            api_key="unused",  # or the client would take OPENAI_API_KEY, which is not meant for this server
            timeout=settings.seconds,
            max_retries=_RETRIES_IN_A_ROUND if settings.retries is None else settings.retries,
        )
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        self._slots = asyncio.Semaphore(max(1, settings.concurrency // ranks))
        self._takes_temperature = True
        self._has_replied = False
        self._warned_of: set[str] = set()

    async def ask(self, messages: Messages) -> Reply:
        """Raises Refused where the fault lies with these messages, and JudgeError where it would meet any."""
        async with self._slots:
            try:
                return await self._ask_greedily(messages)
            except Refused:
                if not self._has_replied:
                    await self._check_that_it_replies()
                raise

    def warn_once(self, finding: str, example: str) -> None:
        if finding not in self._warned_of:
            self._warned_of.add(finding)
            log.warning(f"{finding} For example: {self._settings.quote(example)}")

    async def _check_that_it_replies(self) -> None:
        try:
            await self._ask_greedily(_HARMLESS)
        except Refused as refusal:
            raise JudgeError(f"JUDGE_MODEL at JUDGE_URL refuses even a short request: {refusal}") from None

    async def _ask_greedily(self, messages: Messages) -> Reply:
        """At temperature 0, unless the model takes none, as some reasoning models do."""
        if self._takes_temperature:
            with suppress(TemperatureRefused):
                return await self._ask_patiently(messages, temperature=0)
        reply = await self._ask_patiently(messages)
        self._takes_temperature = False  # only now: the refusal might have quoted a problem about temperatures
        return reply

    async def _ask_patiently(self, messages: Messages, **options: Any) -> Reply:
        """The client counts its retries, which a short Retry-After uses up in seconds, so it gets several rounds."""
        settings = self._settings
        deadline = monotonic() + (PATIENCE if settings.retries is None else 0)
        while True:
            try:
                response = await self._client.chat.completions.with_raw_response.create(
                    model=settings.model,
                    messages=messages,
                    extra_headers={"Authorization": settings.authorization or openai.omit},
                    **options,
                )
            except openai.APIStatusError as error:
                status, detail = error.status_code, f"status {error.status_code}: {error.response.text}"
            except openai.APIConnectionError as error:
                status, detail = None, f"no reply: {error} {error.__cause__ or ''}"
            else:
                return self._read(response.text)
            # Raised out here, these do not carry the client's error, whose text may hold the credentials.
            failure = settings.quote(detail)
            if status in _ABOUT_THE_REQUEST:
                raise TemperatureRefused(failure) if "temperature" in detail.lower() else Refused(failure)
            is_temporary = status is None or status in _TEMPORARY or status >= 500
            if not is_temporary or monotonic() >= deadline:
                raise JudgeError(f"JUDGE_URL failed with {failure}")
            self.warn_once(f"The judge is failing, and is tried again for {PATIENCE / 60:g} minutes.", failure)
            await asyncio.sleep(_SECONDS_BETWEEN_ROUNDS)

    def _read(self, body: str) -> Reply:
        try:
            choice = json.loads(body)["choices"][0]
            content = choice["message"].get("content") or ""
            if isinstance(content, list):  # parts, of which some may be thinking
                content = "".join(part["text"] for part in content if part["type"] == "text")
            reply = Reply(str(content), choice.get("finish_reason"))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Refused(self._settings.quote(f"a reply that is no chat completion: {body}")) from None
        self._has_replied = True
        return reply
