"""The one record of how a model talks, worked out at start-up from its own files."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from grpocli.config.config import Config
from grpocli.config.values import chat_variables, stop_strings
from grpocli.model import metadata
from grpocli.model.tokenizer import use_processors_template
from grpocli.prompts.chat_template import ChatTemplate
from grpocli.prompts.markers import ControlTokens, Thinking, find_thinking, find_turn_ends
from grpocli.prompts.templates import SLOT, Template, choose_template

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChatFormat:
    """How this model's prompts are written and its responses end. The samplers, grading and saving all follow it."""

    tokenizer: Any
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...] = ()
    thinking: Thinking = Thinking()
    template: Template = field(default_factory=lambda: Template("no", SLOT))
    chat: ChatTemplate | None = None  # the tokenizer's own, with the run's date
    tool_note: str = ""  # what a prompt says of the tools, where the template has no place for them

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def decode(self, token_ids: Iterable[int]) -> str:
        """A response's text, without its stop token. Ids that only the padded head has decode to nothing."""
        return self.spell([token for token in map(int, token_ids) if token < self._size and token not in self.stop_ids])

    def spell(self, token_ids: list[int]) -> str:
        """Special tokens stay, since the marker that ends thinking may be one."""
        return self.tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    @cached_property
    def stop_reach(self) -> int:
        """The most tokens that a stop string spans: one a byte, and a few that only pad the head."""
        return max((len(string.encode()) + 8 for string in self.stop_strings), default=0)

    @cached_property
    def may_end_stop_string(self) -> frozenset[int]:
        """The tokens that may hold a stop string's last character, or a byte of it. No other needs decoding."""
        if not self.stop_strings:
            return frozenset()
        endings = {string[-1] for string in self.stop_strings}
        if " " in endings:  # some tokenizers drop the space of a token that is decoded alone
            return frozenset(range(self._size))
        endings |= set() if "".join(endings).isascii() else {"\ufffd"}
        return frozenset(token for token in range(self._size) if not endings.isdisjoint(self.spell([token])))

    def ends_in_stop_string(self, token_ids: Sequence[int]) -> bool:
        tail = self.decode(token_ids[-self.stop_reach :]) if self.stop_strings else ""
        return any(string in tail for string in self.stop_strings)

    @cached_property
    def controls(self) -> ControlTokens:
        return ControlTokens(self.tokenizer)

    def summary(self) -> dict[str, Any]:
        """For the plan and the run's record."""
        known = [token for token in sorted(self.stop_ids) if token < self._size]
        return {
            "template": self.template.name,
            "stop_tokens": [self.spell([token]) for token in known],
            "stop_strings": list(self.stop_strings),
            "thinking_ends": list(self.thinking.ends) if self.thinking.is_known else [],
        }

    @cached_property
    def _size(self) -> int:
        return len(self.tokenizer)


def read_chat_format(config: Config, model_config: Any, tokenizer: Any) -> ChatFormat:
    use_processors_template(tokenizer)
    date = datetime.fromisoformat(config.pins.date) if config.pins.date else datetime.now()
    chat = ChatTemplate(tokenizer, date, chat_variables(config.data)) if tokenizer.chat_template else None
    controls = ControlTokens(tokenizer)
    template = choose_template(config, model_config.model_type, controls, chat)
    text = template.text or ""
    if lacking := controls.lacking_from(text):
        log.warning(
            f"--prompt_template {template.name} holds {', '.join(lacking)}, which this tokenizer lacks, so the model"
            " reads them as plain text. --prompt_template auto fits the model."
        )
    thinking = find_thinking(controls, chat, text)
    stop_ids = metadata.named_stop_ids(config.model.pretrain, model_config, tokenizer)
    stop_ids |= find_turn_ends(controls, chat, text.rpartition(SLOT)[2], thinking)
    stops = stop_strings(config.rollout.stop) + template.stop_strings
    return ChatFormat(tokenizer, frozenset(stop_ids), stops, thinking, template, chat)
