"""Dealing groups to replicas, and moving them between steps."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from replay import Rank

from grpocli.records import Completion
from grpocli.rollout.backlog import Ticket
from grpocli.rollout.balance import deal, deal_afresh, slots_per_replica
from grpocli.rollout.generation import Replicas
from grpocli.rollout.in_flight import InFlight
from grpocli.rollout.share import Carried

SIZE = 4
OPEN_LENGTHS = st.lists(st.lists(st.integers(1, 30_000), min_size=1, max_size=SIZE), max_size=24)


def test_empty_replicas_take_turns():
    assert deal([(8, 0)] * 5, [(0, 0)] * 3, mean_length=0, slots=None) == [0, 1, 2, 0, 1]


def test_a_new_group_joins_the_smaller_cache_while_that_has_room():
    few_long, many_short = (8, 160_000), (16, 8000)
    assert deal([(8, 0)] * 3, [few_long, many_short], mean_length=7000, slots=32) == [1, 1, 0]


@given(OPEN_LENGTHS, st.integers(1, 7))
def test_no_replica_gets_more_than_its_slots(groups, replicas):
    responses = [(key, length) for key, lengths in enumerate(groups) for length in lengths]
    slots = slots_per_replica(-(-len(responses) // SIZE), SIZE, replicas)
    homes = deal_afresh(responses, replicas, slots)
    assert max(Counter(homes[key] for key, _ in responses).values(), default=0) <= slots
    assert homes == deal_afresh(reversed(responses), replicas, slots)


@pytest.mark.parametrize("ranks_each", [1, 2])
def test_groups_move_whole_to_every_rank_of_their_new_replica(ranks_each):
    def responses(sample, lengths):
        return {(key, sample): Completion(np.zeros(n, np.int32), np.zeros(n), False) for key, n in lengths.items()}

    tickets = tuple(Ticket(key, 1, replica) for key, replica in enumerate([0, 0, 1, 1]))
    shares = [
        Carried(responses(0, {0: 5, 1: 6}), responses(1, {0: 900, 1: 800})),
        Carried(responses(0, {2: 7, 3: 8}) | responses(1, {3: 9}), responses(1, {2: 50})),
    ]
    barrier, board = threading.Barrier(2 * ranks_each, timeout=20), [None] * 2 * ranks_each

    def level(rank):
        replicas = Replicas(Rank(rank, barrier, board, None), ranks_each)
        return InFlight(tickets, shares[replicas.ours]).levelled(replicas, slots=4)

    with ThreadPoolExecutor(len(board)) as pool:
        results = list(pool.map(level, range(len(board))))
    expected = [
        ({(0, 0): 5}, {(0, 1): 900}),
        ({(1, 0): 6, (2, 0): 7, (3, 0): 8, (3, 1): 9}, {(1, 1): 800, (2, 1): 50}),
    ]
    for rank, result in enumerate(results):
        assert [ticket.replica for ticket in result.tickets] == [0, 1, 1, 1]
        held = result.ours.finished, result.ours.unfinished
        assert tuple({key: each.length for key, each in part.items()} for part in held) == expected[rank // ranks_each]
