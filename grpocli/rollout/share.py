"""One replica's share of the backlog during a step: its drafts, its finished responses and their grading."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from grpocli.records import Completion, Group, Prompt
from grpocli.reward.submission import Submission
from grpocli.rollout.backlog import Part
from grpocli.rollout.balance import Load
from grpocli.rollout.generation import Key, ResponseGenerator
from grpocli.rollout.sampler import Draft, Sampling

# Tokens drawn past the quotas depend on the hardware, so they are dropped unless that costs more than this share.
_MOST_DROPPED = 0.2


@dataclass(frozen=True)
class Carried:
    """The responses that a replica keeps from one step to the next."""

    finished: dict[Key, Completion] = field(default_factory=dict)
    unfinished: dict[Key, Completion] = field(default_factory=dict)

    @property
    def load(self) -> Load:
        return len(self.unfinished), sum(each.length for each in self.unfinished.values())


class Report(NamedTuple):
    """What a replica tells the others after a round."""

    open_responses: int
    open_tokens: int  # that those have so far
    finished_parts: list[Part]  # since its last report
    is_asked_to_stop: bool


class Share:
    def __init__(self, generator: ResponseGenerator, sampling: Sampling, slots: int | None) -> None:
        self._generator, self._sampling = generator, sampling
        self.batch = generator.sampler.open_batch(sampling, slots)
        self._open: list[Draft] = []  # as the schedule sees them: one that ended past its quota is still open
        self._open_in_group: Counter[int] = Counter()
        self._held_in_group: Counter[int] = Counter()
        self._newly_finished: list[int] = []  # the groups with nothing left open here
        self._borrowed: frozenset[int] = frozenset()
        self._finished: dict[Key, Completion] = {}
        self._submissions: dict[Key, Submission] = {}
        self._sampled = 0  # tokens, less those of the open drafts
        self.ran_ahead = False

    def take_up(self, carried: Carried, prompt_at: Callable[[int], Prompt], borrowed: frozenset[int]) -> None:
        """Another replica grades the `borrowed` groups."""
        self._borrowed = borrowed
        self._finished = dict(carried.finished)
        self._held_in_group.update(key for key, _ in carried.finished)
        prompts = {key: prompt_at(key) for key in {key for key, _ in carried.unfinished}}
        drafts = []
        for (key, sample), completion in sorted(carried.unfinished.items()):
            drafts.append(draft := self._draft(prompts[key], sample))
            draft.take_up(completion)
            draft.quota = completion.live_tokens
            self._sampled -= completion.live_tokens
        self._add(drafts)
        self._newly_finished = list({key for key, _ in carried.finished} - prompts.keys())

    def start(self, prompts: Sequence[Prompt]) -> None:
        self._add([self._draft(prompt, sample) for prompt in prompts for sample in range(self._sampling.n)])

    def advance(self, tokens: int, on_finish: Callable[[], None]) -> None:
        """Give every open response that many more tokens, or its end."""
        for draft in self._open:
            draft.quota += tokens
        for draft in self.batch.advance(self._generator.beat_and_ask):
            if self._generator.grades(draft.prompt_index) and draft.prompt_index not in self._borrowed:
                self._submissions[_key(draft)] = self._generator.submit(draft.prompt, draft.completion(), training=True)
                self._start_if_whole(draft.prompt)
            on_finish()
        still_open = []
        for draft in self._open:
            if draft.done and draft.length <= draft.quota:
                self._close(draft)
            else:
                still_open.append(draft)
        self._open = still_open

    def report(self) -> Report:
        parts = [(key, self._held_in_group[key]) for key in self._newly_finished]
        self._newly_finished = []
        return Report(len(self._open), sum(draft.quota for draft in self._open), parts, self._generator.stop())

    def return_finished(self, send_home: Callable[[Carried], Carried]) -> None:
        """A collective. Give back the borrowed responses that have ended, and take in those that were lent."""
        borrowed = [key for key in self._finished if key[0] in self._borrowed]
        self._finished |= send_home(Carried({key: self._finished.pop(key) for key in borrowed})).finished

    def grade(self, prompts: Mapping[int, Prompt]) -> list[Group]:
        """A collective, over whole groups of any replica. They leave the share."""
        samples = range(self._sampling.n)
        ours = {}
        for key in ((key, sample) for key in prompts if (key, 0) in self._finished for sample in samples):
            completion = self._finished.pop(key)
            if key in self._submissions:
                ours[key] = self._submissions.pop(key)
            elif self._generator.grades(key[0]):  # it ended in an earlier step, or on loan
                ours[key] = self._generator.submit(prompts[key[0]], completion, training=True)
        responses = self._generator.grade(ours, training=True)
        return [Group(prompt, tuple(responses[key, sample] for sample in samples)) for key, prompt in prompts.items()]

    @property
    def sampled_tokens(self) -> int:
        return self._sampled + sum(draft.length for draft in self._open)

    def pause(self) -> Carried:
        ahead = sum(draft.length - draft.quota for draft in self._open)
        self.ran_ahead = ahead > _MOST_DROPPED * self.sampled_tokens
        carried = Carried(dict(self._finished))
        for draft in self._open:
            if not self.ran_ahead:
                draft.cut(draft.quota)
            (carried.finished if draft.done else carried.unfinished)[_key(draft)] = draft.completion()
        return carried

    def close(self) -> None:
        self.batch.close()
        for submission in self._submissions.values():  # a later step grades these afresh, as a resumed run would
            submission.cancel()

    def _draft(self, prompt: Prompt, sample: int) -> Draft:
        # Start-up has checked that every training prompt leaves room for the whole limit.
        return Draft(prompt.key, sample, prompt, self._sampling.max_tokens, quota=0)

    def _add(self, drafts: list[Draft]) -> None:
        self._open += drafts
        self._open_in_group.update(draft.prompt_index for draft in drafts)
        self._held_in_group.update(draft.prompt_index for draft in drafts)
        self.batch.add(drafts)

    def _start_if_whole(self, prompt: Prompt) -> None:
        """Start the rewards that take whole groups. Some of the group may have ended in an earlier step."""
        keys = [(prompt.key, sample) for sample in range(self._sampling.n)]
        if all(key in self._submissions or key in self._finished for key in keys):
            for key in keys:
                if key not in self._submissions:
                    self._submissions[key] = self._generator.submit(prompt, self._finished[key], training=True)
            self._generator.start_if_whole(self._submissions, prompt.key, self._sampling.n)

    def _close(self, draft: Draft) -> None:
        submission = self._submissions.get(_key(draft))
        self._finished[_key(draft)] = submission.completion if submission else draft.completion()
        self._sampled += draft.length
        self._open_in_group[draft.prompt_index] -= 1
        if not self._open_in_group[draft.prompt_index]:
            self._newly_finished.append(draft.prompt_index)


def _key(draft: Draft) -> Key:
    return draft.prompt_index, draft.sample
