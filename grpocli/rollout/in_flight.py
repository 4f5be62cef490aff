"""What is in flight between two steps, and its form in a checkpoint."""

from dataclasses import dataclass, field

import numpy as np

from grpocli.records import Arrays, Completion
from grpocli.rollout.backlog import Ticket
from grpocli.rollout.balance import deal_afresh
from grpocli.rollout.generation import Replicas
from grpocli.rollout.share import Carried

_PER_TOKEN = {"token_ids": np.int32, "logprobs": np.float32, "weight_steps": np.int32}


@dataclass(frozen=True)
class InFlight:
    tickets: tuple[Ticket, ...] = ()  # of all replicas, oldest first
    ours: Carried = field(default_factory=Carried)

    def to_arrays(self, replicas: Replicas) -> Arrays:
        """A collective, whose result is whole on rank 0."""
        if not self.tickets:
            return {}
        world = replicas.world
        leads_replica = world.rank % replicas.ranks_each == 0
        shares = world.exchange([self.ours if leads_replica else Carried()] + [Carried()] * (world.size - 1))
        rows = []
        completions = []
        for share in shares:
            for is_finished, responses in ((True, share.finished), (False, share.unfinished)):
                for (key, sample), completion in responses.items():
                    rows.append((key, sample, completion.length, is_finished, completion.truncated))
                    completions.append(completion)
        arrays = {
            "in_flight/replicas": np.array([replicas.count], np.int64),
            "in_flight/groups": np.array(self.tickets, np.int64),
            "in_flight/responses": np.array(rows, np.int64),
        }
        for name, dtype in _PER_TOKEN.items():
            parts = [getattr(each, name) for each in completions]
            arrays[f"in_flight/{name}"] = np.concatenate([np.zeros(0, dtype), *parts])
        masks = [np.ones(each.length, bool) if each.loss_mask is None else each.loss_mask for each in completions]
        return arrays | {"in_flight/loss_mask": np.concatenate([np.zeros(0, bool), *masks])}

    @classmethod
    def from_arrays(cls, arrays: Arrays, replicas: Replicas, slots: int | None) -> "InFlight":
        if "in_flight/groups" not in arrays:
            return cls()
        tickets = [Ticket(*row) for row in arrays["in_flight/groups"].tolist()]
        rows = arrays["in_flight/responses"].tolist()
        if arrays["in_flight/replicas"][0] != replicas.count:
            unfinished = ((key, length) for key, _, length, is_finished, _ in rows if not is_finished)
            homes = deal_afresh(unfinished, replicas.count, slots)
            tickets = [each._replace(replica=homes.get(each.key, each.key % replicas.count)) for each in tickets]
        our_keys = {ticket.key for ticket in tickets if ticket.replica == replicas.ours}
        ours = Carried()
        start = 0
        for key, sample, length, is_finished, truncated in rows:
            if key in our_keys:
                parts = {
                    name: arrays[f"in_flight/{name}"][start : start + length].copy()
                    for name in (*_PER_TOKEN, "loss_mask")
                }
                responses = ours.finished if is_finished else ours.unfinished
                responses[key, sample] = Completion(truncated=bool(truncated), **parts)
            start += length
        return cls(tuple(tickets), ours)
