"""End a response's thinking for it when its budget is spent, in either sampler."""

from collections.abc import Callable, Iterator, Sequence

from grpocli.prompts.chat_format import ChatFormat
from grpocli.rollout.sampler import Batch, Draft, Sampling

_TIME_IS_UP = "\n\nMy time is up, so I will answer now."


def closing_ids(chat_format: ChatFormat) -> tuple[int, ...]:
    """What is inserted into a response that is still thinking at its budget."""
    return tuple(chat_format.encode(_TIME_IS_UP + chat_format.thinking.closing))


def with_thinking_budget(batch: Batch, sampling: Sampling, chat_format: ChatFormat) -> Batch:
    if sampling.thinking_budget is None:
        return batch
    return _Budgeted(batch, sampling.thinking_budget, sampling.closing_ids, chat_format)


class _Budgeted:
    """The batch hands a draft back at the budget, and gets it again with the closing if it needs one."""

    def __init__(self, batch: Batch, budget: int, closing_ids: Sequence[int], chat_format: ChatFormat) -> None:
        self.usage = batch.usage
        self._batch, self._budget = batch, budget
        self._closing_ids, self._chat_format = closing_ids, chat_format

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
            text = self._chat_format.decode(draft.tokens)
            if not any(end in text for end in self._chat_format.thinking.ends):
                draft.insert(self._closing_ids)
            self._batch.add([draft])

    def close(self) -> None:
        self._batch.close()
