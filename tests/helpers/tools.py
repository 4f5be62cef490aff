"""Tools and environments as users write them."""

import asyncio
import itertools
import os
import random
import signal
import time


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def echo(text: str) -> str:
    """Say it again.

    Args:
        text: What to say.
    """
    await asyncio.sleep(0)
    if text == "fail":
        raise ValueError("told to")
    if text == "hang":
        await asyncio.sleep(1000)
    return text


def nap() -> str:
    """Sleep for a random time."""
    time.sleep(random.SystemRandom().random() / 50)
    _die_if_asked()
    return "z"


def undocumented(a):
    return a


def _die_if_asked():
    """In the middle of a call, once the file that KILL_AFTER names exists."""
    if os.path.exists(os.environ.get("KILL_AFTER", "")):
        os.kill(os.getpid(), signal.SIGKILL)


class Counting:
    """Its state is a running total, and like GEM's it draws from the global generator."""

    def __init__(self, answer="0"):
        self.total = int(answer)

    def reset(self, seed=None):
        random.seed(seed)
        return f"{self.total}+{random.randrange(100)}=", {}

    def step(self, action):
        _die_if_asked()
        self.total += action.count("7") + random.randrange(3)
        return str(self.total), self.total % 3 / 2, self.total % 4 == 3, False, {}


class Unseeded(Counting):
    def reset(self, seed=None):
        return str(random.SystemRandom().random()), {}


class Broken(Counting):
    def step(self, action):
        return "only a text"


def count_turns(turns, **_):
    return [float(len(each)) for each in turns]


class Strict:
    """Like GEM's games, it fines an action that it cannot read."""

    def reset(self, seed=None):
        return "1+1=", {}

    def step(self, action):
        return "", 1.0 if "7" in action else -0.1, True, False, {}


class Parrot:
    """Its observation is the action that it got."""

    def reset(self, seed):
        return "Qxqx", {}

    def step(self, action):
        return f"Heard {action!r}.", -1.0, False, False, {}


class Alarmed:
    """Like math-verify it sets an alarm, and only after it has changed its state."""

    def reset(self, seed):
        self.steps = 0
        return "Count.", {}

    def step(self, action):
        self.steps += 1
        if self.steps > 1:
            alarmed()
        return str(self.steps), 0.0, False, False, {}


def alarmed() -> str:
    """Use an alarm, and hide what goes wrong."""
    try:
        signal.signal(signal.SIGVTALRM, signal.getsignal(signal.SIGVTALRM))
    except ValueError:
        return "hidden"
    return "timed"


_tickets = itertools.count()


def ticket() -> int:
    """Give the next number."""
    return next(_tickets)


def tally() -> str:
    """Note the call in the file that TALLY names."""
    with open(os.environ["TALLY"], "a") as file:
        file.write(".")
    _die_if_asked()
    return "z"
