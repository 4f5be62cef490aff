"""Placing responses on replicas."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from replay import PROMPT, Problems, Rank

from grpocli.cluster.replicas import Replicas
from grpocli.rollout import balance
from grpocli.trajectory import Status, Trajectory

SIZE = 4
OPEN_LENGTHS = st.lists(st.lists(st.integers(len(PROMPT), 3000), min_size=1, max_size=SIZE), min_size=1, max_size=24)


def paused(key, sample, length, status=Status.RUNNING):
    trajectory = Trajectory.made_up(PROMPT, np.zeros(length))
    return replace(trajectory, prompt=Problems(1).prompt(0, key), sample=sample, status=status)


def rebalanced(held, slots, ranks_each=1):
    """Each rank's trajectories afterwards, as their lengths by key."""
    ranks = len(held) * ranks_each
    barrier, board = threading.Barrier(ranks, timeout=120), [None] * ranks

    def on_rank(rank):
        replicas = Replicas(Rank(rank, barrier, board, None), ranks_each)
        return {each.key: each.length for each in balance.rebalance(held[replicas.ours], replicas, slots)}

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(on_rank, range(ranks)))


def test_empty_replicas_take_turns():
    assert balance.assign([(8, 0)] * 5, [(0, 0)] * 3, mean_length=0, slots=None) == [0, 1, 2, 0, 1]


def test_a_new_group_joins_the_smaller_cache_while_that_has_room():
    few_long, many_short = (8, 160_000), (16, 8000)
    assert balance.assign([(8, 0)] * 3, [few_long, many_short], mean_length=7000, slots=32) == [1, 1, 0]


@given(OPEN_LENGTHS, st.integers(1, 5))
@settings(max_examples=60)
def test_rebalancing_levels_the_caches_within_the_slots_and_loses_nothing(groups, replicas):
    lengths = {(key, sample): length for key, group in enumerate(groups) for sample, length in enumerate(group)}
    slots = balance.slots_per_replica(len(groups), SIZE, replicas)
    with mock.patch.object(balance, "WORTH_MOVING", 0):
        held = rebalanced([[paused(*key, length) for key, length in lengths.items()]] + [[]] * (replicas - 1), slots)
    assert sorted(item for each in held for item in each.items()) == sorted(lengths.items())
    assert max(map(len, held)) <= slots
    assert max(sum(each.values()) for each in held) <= sum(lengths.values()) / replicas + 2 * max(lengths.values())


def test_nothing_moves_for_a_small_difference_unless_a_replica_is_over_its_slots():
    held = [[paused(key, 0, 200) for key in range(3)], [paused(3, 0, 200)]]
    assert [list(map(len, rebalanced(held, slots))) for slots in (3, 2)] == [[3, 1], [2, 2]]


def test_finished_responses_stay_and_short_ones_keep_together_on_every_rank_of_a_replica():
    first = [paused(0, 0, 5, Status.DONE), paused(0, 1, 90_000), paused(0, 2, 50_000), paused(2, 0, 9), paused(2, 1, 8)]
    expected = [{(0, 0): 5, (0, 1): 90_000}, {(0, 2): 50_000, (1, 0): 500, (2, 0): 9, (2, 1): 8}]
    assert rebalanced([first, [paused(1, 0, 500)]], slots=8, ranks_each=2) == [expected[0]] * 2 + [expected[1]] * 2
