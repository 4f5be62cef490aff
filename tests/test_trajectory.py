"""A trajectory's ids, mask and policy versions against a naive list, through turns, pauses and checkpoints."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_prompt

from grpocli.cluster.replicas import Replicas
from grpocli.records import Reason, Score
from grpocli.rollout.buffer import PendingGroup
from grpocli.rollout.in_flight import InFlight
from grpocli.trajectory import Trajectory, TrajectoryMetadata

PROMPT = make_prompt(7, [1, 2, 3])
ALONE = Replicas(SimpleNamespace(rank=0, size=1, exchange=list), 1)
TOKENS = st.lists(st.integers(0, 200_000), max_size=4)
EVENTS = st.one_of(
    st.tuples(st.just("sample"), TOKENS),
    st.tuples(st.just("insert"), TOKENS),
    st.tuples(st.just("pause"), st.integers(0, 3)),
    st.tuples(st.just("checkpoint"), st.none()),
)


@given(st.lists(EVENTS, max_size=20))
def test_random_turns_pauses_and_resumes_match_a_naive_list(events):
    trajectory, version = Trajectory(PROMPT, sample=2), 0
    naive = []  # for each token: its id, whether it was sampled, and the version
    for kind, value in [("sample", [5]), *events]:
        if kind == "sample":
            for token in value:
                trajectory.append(token, -0.5, version)
            naive += [(token, True, version) for token in value]
        elif kind == "insert":
            trajectory.insert(value)
            naive += [(token, False, naive[-1][2]) for token in value]
        elif kind == "pause":  # the sampler had run `value` tokens past the quota
            places = [place for place, (_, is_sampled, _) in enumerate(naive) if is_sampled]
            quota = max(1, len(places) - value)
            naive = naive[: places[quota]] if quota < len(places) else naive
            trajectory.rewind(quota)
            trajectory, version = trajectory.copy(PROMPT), version + 1
        else:
            arrays = InFlight((PendingGroup(7, 1, 0),), [trajectory]).to_arrays(ALONE, lambda _: PROMPT)
            (trajectory,) = InFlight.from_arrays(arrays, ALONE, lambda _: PROMPT).trajectories
        assert list(zip(trajectory.token_ids, trajectory.loss_mask, trajectory.policy_versions, strict=True)) == naive
        assert trajectory.nan_count == 0
    assert (trajectory.key, trajectory.context.tolist()) == ((7, 2), [1, 2, 3, *(token for token, *_ in naive)])
    metadata = TrajectoryMetadata.of(trajectory, Score(Reason.WRONG, None, 0, 0))
    assert (metadata.sampled, metadata.nan_count) == (sum(is_sampled for _, is_sampled, _ in naive), 0)


def test_a_copy_leaves_the_original_as_it_was():
    original = Trajectory.made_up(PROMPT.token_ids, np.array([4, 5]))
    original.copy(PROMPT).append(6, 0.0, 1)
    assert (original.token_ids.tolist(), original.sampled) == ([4, 5], 2)
