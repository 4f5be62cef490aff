"""Dealing groups to replicas, and lending their responses."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from replay import PROMPT, Problems, Rank

from grpocli.records import Completion
from grpocli.rollout.backlog import Ticket
from grpocli.rollout.balance import deal, deal_afresh, deal_singly, is_uneven, slots_per_replica
from grpocli.rollout.generation import Replicas
from grpocli.rollout.loans import Loans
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


@given(OPEN_LENGTHS, st.integers(1, 7))
def test_single_responses_level_the_caches_within_the_slots(groups, replicas):
    lengths = {(key, sample): length for key, group in enumerate(groups) for sample, length in enumerate(group)}
    slots = slots_per_replica(len(groups), SIZE, replicas)
    hosts = deal_singly(lengths, [(0, 0)] * replicas, slots)
    held = [[length for key, length in lengths.items() if hosts[key] == replica] for replica in range(replicas)]
    assert max(map(len, held)) <= slots
    assert max(map(sum, held)) <= sum(lengths.values()) / replicas + 2 * max(lengths.values(), default=0)


def test_a_replica_with_more_responses_than_slots_is_uneven():
    assert [is_uneven([(held, 900), (4, 800)], slots=12) for held in (12, 13)] == [False, True]


@pytest.mark.parametrize("ranks_each", [1, 2])
def test_long_responses_are_lent_to_every_rank_of_a_replica_and_come_back(ranks_each):
    def responses(lengths):
        return {key: Completion(np.zeros(n, np.int32), np.zeros(n), False) for key, n in lengths.items()}

    def lengths(carried):
        return tuple({key: each.length for key, each in part.items()} for part in vars(carried).values())

    shorter_than_its_prompt = {(0, 3): len(PROMPT) - 1}
    shares = [
        Carried(responses({(0, 0): 5}), responses({(0, 1): 90_000, (0, 2): 50_000} | shorter_than_its_prompt)),
        Carried(responses({(1, 0): 7, (1, 1): 8, (1, 2): 9}), responses({(1, 3): 500})),
    ]
    barrier, board = threading.Barrier(2 * ranks_each, timeout=20), [None] * 2 * ranks_each

    def lend_and_return(rank):
        replicas = Replicas(Rank(rank, barrier, board, None), ranks_each)
        loans = Loans(replicas, [Ticket(0, 1, 0), Ticket(1, 1, 1)])
        held = loans.lend(shares[replicas.ours], partial(Problems(1).prompt, 0), slots=8)
        return lengths(held)[1], loans.borrowed, lengths(loans.send_home(held))

    with ThreadPoolExecutor(len(board)) as pool:
        results = list(pool.map(lend_and_return, range(len(board))))
    expected = [
        ({(0, 2): 50_000, (1, 3): 500} | shorter_than_its_prompt, {1}, lengths(shares[0])),
        ({(0, 1): 90_000}, {0}, lengths(shares[1])),
    ]
    assert results == [each for each in expected for _ in range(ranks_each)]
