"""Reward functions to use as they are, or to copy."""

from pathlib import Path

_FOLDER = Path(__file__).parent


def recorded_source(source: bytes) -> bytes:
    """The text that stands for a plug-in's file in a run's digests: its own, unless it is one of these examples.

    An example changes with the package, as the built-in grader does, and that must not stop a run from resuming. Stored
    runs hold digests of its first text, so that text goes on standing for it. The files in recorded/ never change.
    """
    for recorded in (_FOLDER / "recorded").glob("*.txt"):
        if source == (_FOLDER / f"{recorded.stem}.py").read_bytes():
            return recorded.read_bytes()
    return source
