"""Divide an update's samples into packs that fit a token budget, the same number on every rank."""

import heapq
import math
from collections.abc import Iterator, Mapping
from itertools import groupby

import numpy as np

from grpocli.model.layout import common_prefix
from grpocli.records import Prompt, TokenIds
from grpocli.trajectory import TrajectoryMetadata

_Sample = tuple[Prompt, TrajectoryMetadata]
_Bundle = tuple[int, list[int]]  # a token count, and the samples that make it up

# A group is split, for balance, only where repeating its prompt adds under one token in this many.
_RESPONSE_TOKENS_PER_PROMPT_TOKEN = 8


def plan_packs(samples: Mapping[int, _Sample], budget: int, ranks: int, *, shared: bool) -> list[list[list[int]]]:
    """The keys of `samples` as [rank][pack]. A pack may be empty; a sample over the budget gets its own.

    With `shared`, a pack costs its distinct tokens; otherwise it costs a padded batch.
    """
    packs = _balanced(samples, budget, ranks) if shared else list(_padded_batches(samples, budget, ranks))
    # ZeRO-2 reduces after every backward, so packs that run side by side should cost alike.
    ordered = [keys for _, keys in sorted(packs, key=lambda pack: -pack[0])]
    ordered += [[] for _ in range(-len(ordered) % ranks)]
    return [ordered[rank::ranks] for rank in range(ranks)]


def _length(sample: _Sample) -> int:
    """The tokens that are fed to the model. The last one predicts nothing, so it is left out."""
    return len(sample[0].token_ids) + sample[1].length - 1


def _opening(sample: _Sample) -> TokenIds:
    return np.concatenate([sample[0].token_ids, sample[1].opening[:-1]])


def _balanced(samples: Mapping[int, _Sample], budget: int, ranks: int) -> list[_Bundle]:
    bundles = list(_bundles(samples, budget))
    if len(bundles) < ranks:
        bundles = list(_bundles(samples, math.ceil(sum(cost for cost, _ in bundles) / ranks)))
    bundles.sort(key=lambda bundle: -bundle[0])
    count = ranks * math.ceil(sum(min(cost, budget) for cost, _ in bundles) / (budget * ranks))
    while (packs := _spread(bundles, count, budget)) is None:
        count += ranks
    return packs


def _spread(bundles: list[_Bundle], count: int, budget: int) -> list[_Bundle] | None:
    """Give each bundle, largest first, to the lightest of `count` packs; None if one overflows."""
    packs: list[_Bundle] = [(0, []) for _ in range(count)]
    for cost, keys in bundles:
        load, held = packs[0]
        if held and load + cost > budget:
            return None
        heapq.heapreplace(packs, (load + cost, held + keys))
    return [pack for pack in packs if pack[1]]


def _bundles(samples: Mapping[int, _Sample], budget: int) -> Iterator[_Bundle]:
    """Runs of responses to one prompt that should stay in one pack."""
    order = sorted(samples, key=lambda key: (samples[key][0].input.key, _opening(samples[key]).tobytes()))
    for _, group in groupby(order, key=lambda key: samples[key][0].input.key):
        cost = 0
        keys = list[int]()
        for key in group:
            sample = samples[key]
            shared = common_prefix(_opening(samples[keys[-1]]), _opening(sample)) if keys else 0
            added = _length(sample) - shared
            is_cheap_to_split = cost > _RESPONSE_TOKENS_PER_PROMPT_TOKEN * len(sample[0].token_ids)
            if keys and added and (cost + added > budget or is_cheap_to_split):
                yield cost, keys
                cost = 0
                keys = []
                added = _length(sample)
            cost += added
            keys.append(key)
        yield cost, keys


def _padded_batches(samples: Mapping[int, _Sample], budget: int, ranks: int) -> Iterator[_Bundle]:
    order = sorted(samples, key=lambda key: -_length(samples[key]))
    most_rows = math.ceil(len(order) / ranks)
    while order:
        width = _length(samples[order[0]])
        rows = max(1, min(most_rows, budget // width))
        yield width * len(order[:rows]), order[:rows]
        order = order[rows:]
