"""Ask the judge's model through the `openai` client, and keep its credentials out of every message."""

import asyncio
import base64
import json
import logging
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import torch.distributed as dist

try:
    import openai
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError('the judge needs openai: run pip install ".[judge]" in the checkout') from missing

log = logging.getLogger("grpocli.judge")

Messages = list[dict[str, str]]
Options = dict[str, int]  # the temperature, and the limit on tokens under one of its two names

PATIENCE = 300.0  # seconds for which a failing call is tried again, unless JUDGE_RETRIES is set
_RETRIES_IN_A_ROUND = 2  # the client's own
_ROUNDS_FOR_ONE_REQUEST = 3  # in which it may fail while the endpoint answers others
_SECONDS_AT_START_UP = 10.0
_SECONDS_BETWEEN_ROUNDS = 5.0
_ABOUT_THE_REQUEST = (400, 413, 422)
_RATE_LIMITED = 429
_TEMPORARY = (408, 409, _RATE_LIMITED)  # and every 5xx
_HARMLESS = [{"role": "system", "content": "Reply with one word."}, {"role": "user", "content": "Say YES."}]
_QUOTED_CHARACTERS = 250


class JudgeError(Exception):
    """The endpoint cannot be used. The message holds no credentials."""


class Refused(JudgeError):
    """The endpoint gave no reply to one request, such as one that is too long for its context."""


class Failure(NamedTuple):
    """A request that got no reply."""

    status: int | None  # None if the server did not answer at all
    detail: str  # may hold the credentials

    @property
    def is_temporary(self) -> bool:
        return self.status is None or self.status in _TEMPORARY or self.status >= 500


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
    max_tokens: int  # in a reply
    url: str = field(repr=False)  # without its user, password and query
    query: dict[str, str] = field(repr=False)
    authorization: str | None = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)

    @classmethod
    def from_environment(cls) -> "Settings":
        url, model, key = (os.environ.get(f"JUDGE_{name}", "").strip() for name in ("URL", "MODEL", "API_KEY"))
        if not (url and model):
            raise LookupError("set JUDGE_URL, such as http://localhost:8000/v1, and JUDGE_MODEL")
        if not (key.isascii() and key.isprintable()):
            raise ValueError("JUDGE_API_KEY holds a line break or another character that a header cannot carry")
        url, query, user, password = _split_url(url)
        authorization = f"Bearer {key}" if key else None
        secrets = [key, *(value for name, value in query.items() if len(value) >= 8 and "version" not in name)]
        if user or password:
            token = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
            authorization = f"Basic {token}"
            secrets += [token, password or user, unquote(password or user)]
        retries = _number("JUDGE_RETRIES", int, lowest=0)
        seconds = _number("JUDGE_SECONDS", float, lowest=0.001) or 60.0
        concurrency = _number("JUDGE_CONCURRENCY", int, lowest=1) or 64
        max_tokens = _number("JUDGE_MAX_TOKENS", int, lowest=1) or 4096
        known = tuple(filter(None, secrets))
        return cls(model, seconds, retries, concurrency, max_tokens, url, query, authorization, known)

    def quote(self, text: str) -> str:
        """The start of a server's text, on one line. Some servers repeat the credentials that they refuse."""
        spellings = {each for secret in self.secrets for each in _spellings(secret)}
        for spelling in sorted(spellings, key=len, reverse=True):
            text = text.replace(spelling, "***")
        return " ".join(text.split())[:_QUOTED_CHARACTERS]


def _spellings(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    return {secret, repr(secret)[1:-1], in_json, in_json.replace("/", "\\/")}


def _split_url(url: str) -> tuple[str, dict[str, str], str, str]:
    """The bare URL, its query, its user and its password."""
    try:
        parts = urlsplit(url)
        # A / or ? in a password ends the host early, and the rest of the password would be sent and shown as a path.
        is_cut = url.count("@") > parts.netloc.count("@")
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not is_cut
    except ValueError:  # its message may quote a part of the password
        is_valid = False
    if not is_valid:
        raise ValueError("JUDGE_URL is not of the form http://host:port/v1; percent-encode a password in it")
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()
    return bare, dict(parse_qsl(parts.query, keep_blank_values=True)), parts.username or "", parts.password or ""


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


class _Client(openai.AsyncOpenAI):
    """Sends none of the headers that the OPENAI_ variables set, which are meant for another server."""

    @property
    def default_headers(self) -> dict[str, Any]:
        return {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": self.user_agent}


class Endpoint:
    """A chat model behind an OpenAI-style API, for use on one event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client = _Client(
            base_url=settings.url,
            default_query=settings.query,
            api_key="unused",  # or the client would take OPENAI_API_KEY
            timeout=settings.seconds,
            max_retries=_RETRIES_IN_A_ROUND if settings.retries is None else settings.retries,
        )
        ranks = dist.get_world_size() if dist.is_initialized() else 1
        self._slots = asyncio.Semaphore(max(1, settings.concurrency // ranks))
        self._options: Options = {"temperature": 0, "max_tokens": settings.max_tokens}
        self._warned_of: set[str] = set()

    async def ask(self, messages: Messages) -> Reply:
        """Raises Refused where the fault lies with these messages, and JudgeError where it would meet any.

        A short request tells the two apart. The client counts its retries, which a short Retry-After uses up in
        seconds, so it gets several rounds of them.
        """
        settings, own_failures = self._settings, 0
        async with self._slots:
            deadline = monotonic() + (PATIENCE if settings.retries is None else 0)
            while isinstance(answer := await self._ask_flexibly(messages), Failure):
                short = answer if answer.status == _RATE_LIMITED else await self.check()
                failure, is_own = (short, False) if isinstance(short, Failure) else (answer, True)
                own_failures += is_own
                quoted = settings.quote(failure.detail)
                if not failure.is_temporary or own_failures == _ROUNDS_FOR_ONE_REQUEST or monotonic() >= deadline:
                    raise Refused(quoted) if is_own else JudgeError(f"JUDGE_URL failed with {quoted}")
                self.warn_once(f"The judge is failing, and is tried again for {PATIENCE / 60:g} minutes.", quoted)
                await asyncio.sleep(_SECONDS_BETWEEN_ROUNDS)
        return answer

    async def check(self) -> Reply | Failure:
        return await self._ask_flexibly(_HARMLESS)

    async def close(self) -> None:
        await self._client.close()

    def warn_once(self, finding: str, example: str) -> None:
        if finding not in self._warned_of:
            self._warned_of.add(finding)
            log.warning(f"{finding} For example: {self._settings.quote(example)}")

    async def _ask_flexibly(self, messages: Messages) -> Reply | Failure:
        """Gives up each option that the server objects to."""
        options = self._options
        while isinstance(answer := await self._ask_once(messages, options), Failure):
            if answer.status not in _ABOUT_THE_REQUEST or (fewer := _conceded(options, answer.detail)) == options:
                return answer
            options = fewer
        # Only a reply shows that an option was at fault, since a refusal may quote a problem about temperatures. And a
        # limit that did not fit beside these messages may fit beside the next.
        if options.keys() - {"temperature"}:
            self._options = options
        return answer

    async def _ask_once(self, messages: Messages, options: Options) -> Reply | Failure:
        """The client's errors are not raised on, since their text may hold the credentials."""
        try:
            response = await self._client.chat.completions.with_raw_response.create(
                model=self._settings.model,
                messages=messages,
                extra_headers={"Authorization": self._settings.authorization or openai.omit},
                **options,
            )
        except openai.APIStatusError as error:
            return Failure(error.status_code, f"status {error.status_code}: {error.response.text}")
        except openai.APIConnectionError as error:
            return Failure(None, f"no reply: {error} {error.__cause__ or ''}")
        return _read(response.text) or Failure(200, f"a reply that is no chat completion: {response.text}")


def check_at_start_up(settings: Settings) -> None:
    """Raises JudgeError for a wrong key, model or path. A server that is not up yet may still be so in time."""

    async def check() -> Reply | Failure:
        endpoint = Endpoint(replace(settings, retries=0, seconds=min(settings.seconds, _SECONDS_AT_START_UP)))
        try:
            return await endpoint.check()
        finally:
            await endpoint.close()

    with ThreadPoolExecutor(1) as thread:  # This one may be running a loop already.
        answer = thread.submit(asyncio.run, check()).result()
    if isinstance(answer, Failure):
        quoted = settings.quote(answer.detail)
        if not answer.is_temporary:
            raise JudgeError(f"check JUDGE_API_KEY, JUDGE_MODEL and JUDGE_URL, which gave {quoted}")
        log.warning(f"The judge does not answer yet ({quoted}). The run needs it by the end of its first rollout.")


def _conceded(options: Options, objection: str) -> Options:
    """These options without the one that a refusal is about, or with the limit under the name that it asks for."""
    objection = objection.lower()
    limit = options.keys() - {"temperature"}
    if "temperature" in options and "temperature" in objection:  # Some reasoning models take none.
        return {name: options[name] for name in limit}
    without_limit = {name: options[name] for name in options.keys() - limit}
    if "context" in objection or "too large" in objection:  # The model's own limit is the tighter one.
        return without_limit
    if "max_tokens" in options and "max_completion_tokens" in objection:
        return without_limit | {"max_completion_tokens": options["max_tokens"]}
    return without_limit if any(name in objection for name in limit) else options


def _read(body: str) -> Reply | None:
    try:
        choice = json.loads(body)["choices"][0]
        content = choice["message"].get("content") or ""
        if isinstance(content, list):  # parts, of which some may be thinking
            content = "".join(part["text"] for part in content if part["type"] == "text")
        return Reply(str(content), choice.get("finish_reason"))
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
