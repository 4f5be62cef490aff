"""The built-in prompt templates, and the choice of one that fits the model."""

import os
from dataclasses import dataclass
from pathlib import Path

from grpocli.config.config import Config
from grpocli.errors import UserError
from grpocli.prompts import demo
from grpocli.prompts.chat_template import ChatTemplate
from grpocli.prompts.instructions import INSTRUCTIONS
from grpocli.prompts.markers import ControlTokens
from grpocli.prompts.textfiles import read_text
from grpocli.reward.rewards import reward_names
from grpocli.task import BUILT_IN

SLOT = "{question}"

# oat's (github.com/sail-sg/oat), byte for byte, then the demo's and one for base models.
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
    **demo.TEMPLATES,
    "plain": "Problem: {question}\n\nSolution:",
}
# A base model goes on to make up the next problem, and would be graded on that.
_STOP_STRINGS = {"r1": ("</answer>",), "plain": ("\nProblem:",)}


@dataclass(frozen=True)
class Template:
    """What wraps a question."""

    name: str
    text: str | None  # holds SLOT; None for the tokenizer's chat template
    chat_for_messages: bool = False  # whether rows of messages get the chat template instead
    takes_instruction: bool = False  # whether a prompt that asks for no answer format gets the instruction
    stop_strings: tuple[str, ...] = ()
    # A template that was chosen for the user and asks for an answer format yields, where a task wants another or none.
    asks_for: str | None = None
    otherwise: "Template | None" = None

    def for_format(self, answer_format: str | None) -> "Template":
        return self.otherwise if self.otherwise and answer_format != self.asks_for else self


_CHAT = Template("chat", None, chat_for_messages=True)
_CHATML = Template(
    "chatml", "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n", takes_instruction=True
)  # for a Qwen model that has no chat template


def choose_template(config: Config, model_type: str, controls: ControlTokens, chat: ChatTemplate | None) -> Template:
    """The one that the user named, or else the one that fits the model."""
    data = config.data
    name, has_chat = data.prompt_template, chat is not None
    is_named = name != "auto" and ("prompt_template" in config.given or name == "chat")
    has_chat_flags = bool(data.system_prompt or (chat.variables if chat else data.chat_template_kwargs))
    if name == "chat" or (has_chat_flags and not is_named):
        if not has_chat:
            fix = "Choose another --prompt_template" if is_named else "Write the prompt in a --prompt_template file"
            raise UserError(f"This tokenizer has no chat template. {fix}.")
        return _CHAT
    if has_chat_flags:
        raise UserError("--system_prompt and --chat_template_kwargs need --prompt_template chat.")
    if is_named:
        return _named(name, data.encoding, chat_for_messages=False)
    fits_qwen_math = _fits_qwen_math(model_type, controls, chat)
    if name in demo.TEMPLATES:
        return _demo(name, fits_qwen_math, chat)
    if name != "auto":  # the default that a stored run began with
        return _named(name, data.encoding, chat_for_messages=has_chat)
    sets_its_own_format = bool(config.reward.env) and has_chat and BUILT_IN not in reward_names(config.reward)
    if fits_qwen_math and not sets_its_own_format:
        answer_format = "boxed" if config.reward.answer_format == "last_number" else config.reward.answer_format
        text = TEMPLATES["qwen_math"].replace(INSTRUCTIONS["boxed"], INSTRUCTIONS[answer_format])
        return Template(
            "qwen_math",
            text,
            chat_for_messages=has_chat,
            takes_instruction=True,
            asks_for=config.reward.answer_format,
            otherwise=_CHAT if has_chat else _CHATML,
        )
    return _CHAT if has_chat else _named("plain", None, chat_for_messages=False)


def _fits_qwen_math(model_type: str, controls: ControlTokens, chat: ChatTemplate | None) -> bool:
    """True of Qwen, and of any model whose own template would write the same prompt, such as SmolLM2."""
    if controls.lacking_from(TEMPLATES["qwen_math"]):
        return False
    if chat is None or (model_type.startswith("qwen") and "<|im_start|>" in chat.after_question):
        return True
    messages = [{"role": "system", "content": INSTRUCTIONS["boxed"]}, {"role": "user", "content": SLOT}]
    return chat.try_render(messages) == TEMPLATES["qwen_math"]


def _demo(name: str, fits_qwen_math: bool, chat: ChatTemplate | None) -> Template:
    """A demo's worked example, in this model's own turns."""
    question, answer = demo.WORKED_EXAMPLES[name]
    if fits_qwen_math:
        return Template(name, TEMPLATES[name], chat_for_messages=chat is not None)
    if chat:
        turns = [("user", question), ("assistant", answer), ("user", SLOT)]
        return Template(name, chat.render([{"role": role, "content": text} for role, text in turns]), True)
    text = f"{TEMPLATES['plain'].replace(SLOT, question)} {answer}\n\n{TEMPLATES['plain']}"
    return Template(name, text, stop_strings=_STOP_STRINGS["plain"])


def _named(name: str, encoding: str | None, *, chat_for_messages: bool) -> Template:
    if name in TEMPLATES:
        takes_instruction = name not in ("no", *demo.TEMPLATES)
        return Template(name, TEMPLATES[name], chat_for_messages, takes_instruction, _STOP_STRINGS.get(name, ()))
    path = Path(name).expanduser()
    if not os.path.isfile(path):  # unlike Path's, it takes a name of any length
        advice = " Put the template itself in a file." if SLOT in name else ""
        raise UserError(
            f"--prompt_template {name[:80]!r} is no file, and not one of auto, chat, {', '.join(TEMPLATES)}.{advice}"
        )
    if SLOT not in (text := read_text(path, encoding)):
        raise UserError(f"The template file {name} lacks {SLOT}. Put it where the question belongs.")
    return Template(name, text)
