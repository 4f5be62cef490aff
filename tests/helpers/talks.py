"""Play a response of several turns through the real environment, with a script in place of a model."""

import sys
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from datetime import datetime

from reciters import byte_tokenizer, real_template
from tiny import make_prompt

from grpocli.config.resolve import resolve
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.chat_template import ChatTemplate
from grpocli.prompts.markers import ControlTokens, find_thinking, find_turn_ends
from grpocli.prompts.templates import Template
from grpocli.rollout.conversation import Conversation
from grpocli.sandbox.capacity import Host
from grpocli.tools.partners import load_partners
from grpocli.trajectory import Trajectory


def chat_format_of(template, **variables):
    tokenizer = byte_tokenizer(real_template(template))
    chat, controls = ChatTemplate(tokenizer, datetime(2025, 1, 1), variables), ControlTokens(tokenizer)
    thinking = find_thinking(controls, chat, "")
    stops = find_turn_ends(controls, chat, "", thinking) | {tokenizer.eos_token_id}
    return ChatFormat(tokenizer, frozenset(stops), (), thinking, Template("chat", None, True), chat)


class Talk:
    """One response. `say` adds a turn, as the sampler would, and then whatever answers it."""

    def __init__(self, chat_format, sandbox=None, **flags):
        self._config = resolve({"pretrain": "a/model", "prompt_data": "rows.jsonl"} | flags)
        self._sandbox = sandbox
        self.partners = load_partners(self._config, chat_format, Host.measure(1).capacity())
        self.chat_format, self.reader = self.partners.turn_format.chat_format, self.partners.turn_format.reader
        columns = self.partners.env.with_question({}, 4) if self.partners.env else {}
        self.trajectory = Trajectory(replace(make_prompt(0, answers=("7",)), columns=columns))
        self._conversation = Conversation(self._config, self.partners, sandbox)

    def say(self, text, *, is_cut_off=False):
        """Returns the text that is inserted after it, or None if the response has ended."""
        for token in self.chat_format.encode(text):
            self.trajectory.append(token, 0.0, 0)
        self.trajectory.stopped = not is_cut_off
        following = self._conversation.step(self.trajectory, sys.maxsize)
        if isinstance(following, Future):
            assert self._conversation.wait(following, 60)
            following = following.result()
        self.trajectory.replies += (following.reply,) if following.reply else ()
        if following.token_ids is None:
            return None
        self.trajectory.insert(following.token_ids)
        return self.chat_format.spell(list(following.token_ids))

    def carry_over(self):
        """As between two steps of training."""
        self._conversation.forget(self.trajectory)

    @property
    def results(self):
        return [text for reply in self.trajectory.replies for text in reply.texts]

    def close(self):
        with closing(self.partners), closing(self._conversation):
            self.carry_over()
