"""Lay sequences out in one row in which every shared prefix stands once.

That one rule computes a group's prompt once, a system prompt once per pack, and identical responses once.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from grpocli.records import TokenIds

Slots = NDArray[np.int64]  # indices into the row


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of the row that continues one sequence: its last `length` slots, which attend to all of `path`."""

    path: Slots
    length: int


@dataclass(frozen=True, eq=False)
class Layout:
    """Several sequences packed into one row."""

    token_ids: TokenIds
    positions: Slots
    segments: list[Segment]  # in row order
    paths: list[Slots]  # where each given sequence's tokens lie


def common_prefix(first: TokenIds, second: TokenIds) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def lay_out(sequences: Sequence[TokenIds]) -> Layout:
    # In sorted order, the longest prefix that a sequence shares with any earlier one is with its predecessor.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    tokens, positions, segments, paths = [], [], [], {}
    previous = sequences[0][:0]
    path = np.arange(0)
    size = 0
    for index in order:
        sequence = sequences[index]
        shared = common_prefix(previous, sequence)
        fresh = len(sequence) - shared
        paths[index] = path = np.concatenate([path[:shared], np.arange(size, size + fresh)])
        if fresh:
            tokens.append(sequence[shared:])
            positions.append(np.arange(shared, len(sequence)))
            segments.append(Segment(path, fresh))
        previous = sequence
        size = size + fresh
    return Layout(np.concatenate(tokens), np.concatenate(positions), segments, [paths[i] for i in sorted(paths)])
