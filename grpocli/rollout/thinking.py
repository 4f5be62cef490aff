"""End a response's thinking for it when its budget is spent, in either sampler."""

from collections.abc import Callable, Iterator, Sequence

from grpocli.model.metadata import Vocabulary
from grpocli.rollout.sampler import Batch, Draft, Sampling

CLOSING = "\n\nMy time is up, so I will answer now.\n</think>\n\n"


def with_thinking_budget(batch: Batch, sampling: Sampling, vocabulary: Vocabulary) -> Batch:
    if sampling.thinking_budget is None:
        return batch
    return _Budgeted(batch, sampling.thinking_budget, sampling.closing_ids, vocabulary)


class _Budgeted:
    """The batch hands a draft back at the budget, and gets it again with the closing if it needs one."""

    def __init__(self, batch: Batch, budget: int, closing_ids: Sequence[int], vocabulary: Vocabulary) -> None:
        self.usage = batch.usage
        self._batch, self._budget = batch, budget
        self._closing_ids, self._vocabulary = closing_ids, vocabulary

    def add(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            if draft.length < self._budget:
                draft.pause_at = self._budget
        self._batch.add(drafts)

    def advance(self, stop: Callable[[], bool]) -> Iterator[Draft]:
        for draft in self._batch.advance(stop):
            draft.pause_at = draft.limit
            if draft.done:
                yield draft
                continue
            if "</think>" not in self._vocabulary.decode(draft.tokens):
                draft.insert(self._closing_ids)
            self._batch.add([draft])

    def close(self) -> None:
        self._batch.close()
