"""Level the replicas' caches for one step, by lending carried responses one by one.

A carried prefix is computed again anyway, so a loan costs only the sending. A group's responses are alike in length, so
spreading them also keeps the caches level as they grow. Each is back with its group before it is graded or saved.
"""

from collections.abc import Callable, Iterable
from itertools import chain

from grpocli.records import Prompt
from grpocli.rollout import balance
from grpocli.rollout.backlog import Ticket
from grpocli.rollout.generation import Key, Replicas
from grpocli.rollout.share import Carried


class Loans:
    """Its methods are collectives."""

    def __init__(self, replicas: Replicas, tickets: Iterable[Ticket]) -> None:
        self._replicas = replicas
        self._homes = {ticket.key: ticket.replica for ticket in tickets}
        self._has_lent = False
        self.borrowed: frozenset[int] = frozenset()  # the groups of other replicas that have responses here

    def lend(self, ours: Carried, prompt_at: Callable[[int], Prompt], slots: int | None) -> Carried:
        """What this replica is to hold in place of `ours`."""
        replicas = self._replicas
        if replicas.count == 1 or not self._homes or not balance.is_uneven(replicas.gather(ours.load), slots):
            return ours
        offered = {}
        staying = []
        for key, completion in ours.unfinished.items():
            # A response that is shorter than its prompt gains more by sharing that with its group.
            if completion.length < len(prompt_at(key[0]).token_ids):
                staying.append(completion.length)
            else:
                offered[key] = completion.length
        offers, loads = zip(*replicas.gather((offered, (len(staying), sum(staying)))), strict=True)
        hosts = balance.deal_singly(dict(chain(*(offer.items() for offer in offers))), loads, slots)
        held = self._send(ours, lambda key: hosts.get(key, replicas.ours))
        self._has_lent = True
        self.borrowed = frozenset(key for key, _ in held.unfinished if self._homes[key] != replicas.ours)
        return held

    def send_home(self, held: Carried) -> Carried:
        """Those of every replica's `held` that belong here."""
        if not self._has_lent:
            return held
        return self._send(held, lambda key: self._homes.get(key[0], self._replicas.ours))

    def _send(self, responses: Carried, replica_for: Callable[[Key], int]) -> Carried:
        parcels = [Carried() for _ in range(self._replicas.count)]
        for key, completion in responses.finished.items():
            parcels[replica_for(key)].finished[key] = completion
        for key, completion in responses.unfinished.items():
            parcels[replica_for(key)].unfinished[key] = completion
        received = Carried()
        for parcel in self._replicas.exchange(parcels):
            received.finished.update(parcel.finished)
            received.unfinished.update(parcel.unfinished)
        return received
