"""Turn a question into the prompt's text and tokens."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from grpocli.config.sections import DataConfig
from grpocli.config.values import chat_variables
from grpocli.errors import UserError, first_line
from grpocli.prompts import demo
from grpocli.prompts.textfiles import read_text
from grpocli.records import TokenIds

Messages = list[dict[str, str]]
Question = str | Messages

# oat's (github.com/sail-sg/oat), byte for byte, and the demo's.
TEMPLATES = {
    "qwen_math": (
        "<|im_start|>system\nPlease reason step by step, and put your final answer within "
        "\\boxed{}.<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    ),
    "r1": (
        "A conversation between User and Assistant. The User asks a question, and the Assistant solves it. "
        "The Assistant first thinks about the reasoning process in the mind and then provides the User with "
        "the answer. The reasoning process is enclosed within <think> </think> and answer is enclosed within "
        "<answer> </answer> tags, respectively, i.e., <think> reasoning process here </think> <answer> "
        "answer here </answer>.\nUser: {question}\nAssistant: <think>"
    ),
    "r1_distill_qwen": (
        "<｜begin▁of▁sentence｜><｜User｜>{question} Please reason step by step, and put your final answer "
        "within \\boxed{}.\n<｜Assistant｜><think>\n"
    ),
    "qwen3": (
        "<|im_start|>user\nQuestion: {question}\nPlease reason step by step, and put your final answer within "
        "\\boxed{}.<|im_end|>\n<|im_start|>assistant\n"
    ),
    "no": "{question}",
    "demo": demo.TEMPLATE,
}
STOP_STRINGS = {"r1": ("</answer>",)}
_SLOT = "{question}"
_TOKEN_SLACK = 4  # for a prefix space, and merges that break where the question meets the template


def question_text(question: Question) -> str:
    return question if isinstance(question, str) else "\n\n".join(message["content"] for message in question)


def _load_template(name: str) -> str:
    if name in TEMPLATES:
        return TEMPLATES[name]
    path = Path(name).expanduser()
    if not os.path.isfile(path):  # unlike Path's, it takes a name of any length
        advice = " Put the template itself in a file." if _SLOT in name else ""
        raise UserError(
            f"--prompt_template {name[:80]!r} is no file, and not one of chat, {', '.join(TEMPLATES)}.{advice}"
        )
    if _SLOT not in (text := read_text(path)):
        raise UserError(f"The template file {name} lacks {_SLOT}. Put it where the question belongs.")
    return text


class PromptEncoder:
    """`chosen` says that the user picked the template; otherwise rows of chat messages use the tokenizer's own."""

    def __init__(self, config: DataConfig, tokenizer: Any, *, chosen: bool) -> None:
        self._tokenizer, self._system_prompt = tokenizer, config.system_prompt
        self.config = config
        self._variables = chat_variables(config)
        self.template = None if config.prompt_template == "chat" else _load_template(config.prompt_template)
        self._chat_for_messages = not chosen and bool(tokenizer.chat_template)
        if self.template is None and not tokenizer.chat_template:
            raise UserError("This tokenizer has no chat template. Choose another --prompt_template.")
        if self.template is not None and (config.system_prompt or self._variables):
            raise UserError("--system_prompt and --chat_template_kwargs need --prompt_template chat.")
        self._bos = tokenizer.bos_token_id
        self._adds_bos = self._bos is not None and tokenizer("1").input_ids[:1] == [self._bos]

    @property
    def template_text(self) -> str:
        """All that may wrap a question."""
        may_chat = self.template is None or self._chat_for_messages
        return (self.template or "") + (str(self._tokenizer.chat_template) if may_chat else "")

    def uses_chat(self, question: Question) -> bool:
        return self.template is None or (self._chat_for_messages and not isinstance(question, str))

    def messages(self, question: Question) -> Messages:
        messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
        if self._system_prompt is None:
            return messages
        others = [message for message in messages if message["role"] != "system"]
        return [{"role": "system", "content": self._system_prompt}, *others]

    def render(self, question: Question) -> str:
        continues = not isinstance(question, str) and question[-1]["role"] == "assistant"
        if self.template is not None and not self.uses_chat(question):
            asked, opening = question, ""
            if continues and not isinstance(question, str):
                asked, opening = question[:-1], question[-1]["content"]
            # Not str.format: templates and questions are full of LaTeX braces.
            return self.template.replace(_SLOT, question_text(asked)) + opening
        ending = {"continue_final_message": True} if continues else {"add_generation_prompt": True}
        try:
            return self._tokenizer.apply_chat_template(
                self.messages(question), tokenize=False, **ending | self._variables
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"The chat template refused a prompt ({first_line(error)})."
                " Check --system_prompt, --chat_template_kwargs and the messages' roles."
            ) from error

    def encode(self, text: str) -> TokenIds:
        """Exactly one BOS if the tokenizer adds one, whatever the template holds."""
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if self._adds_bos:
            start = next((index for index, token in enumerate(ids) if token != self._bos), len(ids))
            ids = [self._bos, *ids[start:]]
        return np.array(ids, dtype=np.int32)

    def length_bound(self, question: Question, limit: int) -> int:
        """At least the prompt's length in tokens, and exactly that if it exceeds `limit`.

        A character of ASCII makes at most one token, which spares tokenising most rows of a large data set.
        """
        text = question_text(question)
        if text.isascii():
            if self.uses_chat(question):
                bound = self._chat_overhead * (1 if isinstance(question, str) else len(question)) + len(text)
            else:
                bound = self._overhead + len(text) * (self.template or "").count(_SLOT)
            if bound <= limit:
                return bound
        return len(self.encode(self.render(question)))

    @cached_property
    def _overhead(self) -> int:
        return len(self.encode(self.render("?"))) + _TOKEN_SLACK

    @cached_property
    def _chat_overhead(self) -> int:
        return len(self.encode(self.render([{"role": "user", "content": "?"}]))) + _TOKEN_SLACK
