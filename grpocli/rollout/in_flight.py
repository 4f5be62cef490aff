"""What is in flight between two steps, and its form in a checkpoint."""

import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from grpocli.cluster.replicas import Replicas
from grpocli.records import Arrays, Prompt
from grpocli.rollout.buffer import PendingGroup
from grpocli.trajectory import Reply, Status, Trajectory

log = logging.getLogger(__name__)

GROUPS, PROMPT_DIGESTS = "in_flight/groups", "in_flight/prompt_digests"
_HINT_SHARES = "in_flight/hint_shares"
# Each of a trajectory's lists, with its name and type in a checkpoint.
_STORED = {
    "token_ids": ("in_flight/token_ids", np.int32),
    "logprobs": ("in_flight/logprobs", np.float32),
    "policy_versions": ("in_flight/weight_steps", np.int32),
    "loss_mask": ("in_flight/loss_mask", np.bool_),
}


@dataclass(frozen=True)
class InFlight:
    """The groups that a step leaves to later ones, oldest first, and this replica's trajectories of them."""

    groups: tuple[PendingGroup, ...] = ()
    trajectories: list[Trajectory] = field(default_factory=list)

    def to_arrays(self, replicas: Replicas, prompt_of: Callable[[PendingGroup], Prompt]) -> Arrays:
        """Collective: only rank 0's result is whole."""
        if not self.groups:
            return {}
        held = replicas.send([(replicas.ours, each) for each in self.trajectories], lambda _: 0)
        rows = [(*each.key, each.length, each.status is Status.DONE, each.truncated) for _, each in held]
        arrays = {
            "in_flight/replicas": np.array([replicas.count], np.int64),
            GROUPS: np.array([(each.key, each.first_step, each.replica) for each in self.groups], np.int64),
            _HINT_SHARES: np.array([each.hint_share for each in self.groups], np.float64),
            PROMPT_DIGESTS: np.array([_digest(prompt_of(group)) for group in self.groups], np.uint64),
            "in_flight/responses": np.array(rows, np.int64),
            "in_flight/response_replicas": np.array([replica for replica, _ in held], np.int64),
        }
        for name, (stored, dtype) in _STORED.items():
            arrays[stored] = np.concatenate([np.zeros(0, dtype), *(getattr(each, name) for _, each in held)]).astype(
                dtype
            )
        if any(each.replies for _, each in held):
            replies = json.dumps([each.replies for _, each in held])
            arrays["in_flight/replies"] = np.frombuffer(replies.encode(), np.uint8)
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Arrays, replicas: Replicas, prompt_of: Callable[[PendingGroup], Prompt]) -> "InFlight":
        """A response whose prompt is no longer the one that it was begun under starts again."""
        if GROUPS not in arrays:
            return cls()
        shares = arrays.get(_HINT_SHARES, np.zeros(len(arrays[GROUPS]))).tolist()
        rows = zip(arrays[GROUPS].tolist(), shares, strict=True)
        groups = {key: PendingGroup(key, first_step, replica, share) for (key, first_step, replica), share in rows}
        prompts = {key: prompt_of(group) for key, group in groups.items()}
        places = arrays.get("in_flight/response_replicas")  # without these, each response is with its group
        if arrays["in_flight/replicas"][0] != replicas.count:
            groups, places = {key: each._replace(replica=key % replicas.count) for key, each in groups.items()}, None
        replies = json.loads(arrays["in_flight/replies"].tobytes()) if "in_flight/replies" in arrays else None
        digests = zip(groups, arrays[PROMPT_DIGESTS].tolist(), strict=True) if PROMPT_DIGESTS in arrays else ()
        if changed := {key for key, digest in digests if digest != _digest(prompts[key])}:
            log.info(f"{len(changed)} carried group(s) are sampled again, since their prompts may have changed.")
        ours, end = [], 0
        for index, (key, sample, length, is_done, truncated) in enumerate(arrays["in_flight/responses"].tolist()):
            end += length
            if replicas.ours != (groups[key].replica if places is None else places[index]):
                continue
            ours.append(trajectory := Trajectory(prompts[key], sample))
            if key not in changed:
                trajectory.status, trajectory.stopped = Status.DONE if is_done else Status.RUNNING, not truncated
                for name, (stored, _) in _STORED.items():
                    getattr(trajectory, name).extend(arrays[stored][end - length : end].tolist())
                trajectory.sampled = sum(trajectory.loss_mask)
                trajectory.replies = tuple(Reply(*each) for each in replies[index]) if replies else ()
        return cls(tuple(groups.values()), ours)


def _digest(prompt: Prompt) -> int:
    return int.from_bytes(hashlib.blake2b(prompt.input.key, digest_size=8).digest())
