"""The text of --help, --help_all and --help_on. It is plain: boxed help cuts long flag names short."""

import shutil
import textwrap
from collections.abc import Iterable

from grpocli.config import oat, reference
from grpocli.config.config import FLAGS
from grpocli.config.flag import Flag
from grpocli.config.other_trainers import our_flag_for
from grpocli.errors import UserError

_OPENING = """\
Train a language model on verifiable maths rewards with Dr. GRPO, GRPO, GSPO or DAPO.

Examples:
  grpo-train --demo
  grpo-train --pretrain Qwen/Qwen3-1.7B --prompt_data my.csv --preset drgrpo --run_dir runs/first
  grpo-train --compare 'runs/*'"""
_CLOSING = """\
  --help_on WORD             The flags of a topic, or those that hold a word, such as memory.
  --help_all                 Every flag.
  --install-completion       Complete flags with Tab in this shell."""
# Each has a shorter text here than in the reference.
_EVERYDAY = {
    "Model and data": {
        "pretrain": "Hub id or folder of the model.",
        "prompt_data": "File, folder or hub id of the problems.",
        "input_key": "Question column; detected if unset.",
        "output_key": "Answer column; detected if unset.",
        "lora_rank": "Train LoRA adapters of this rank, and not all weights.",
    },
    "Method": {
        "preset": "A paper's settings: drgrpo, grpo, dapo and more; or sft.",
        "fast": "Reach an accuracy sooner, by keeping the sampler full.",
        "hints": "Begin responses with part of the row's worked solution.",
        "learning_rate": "AdamW's learning rate; 1e-6 under most presets.",
        "rollout_batch_size": "Prompts in a step (128).",
        "num_samples": "Responses to each prompt; 8 under most presets.",
        "generate_max_length": "Most tokens in a response (512).",
        "num_prompt_epoch": "Passes over the problems (1).",
        "max_steps": "Stop after this many steps, if the epochs last so long.",
        "seed": "Seeds the data order and the samples (42).",
    },
    "Rewards and tools": {
        "reward_fn": "Your own reward, as file.py:name. Repeatable.",
        "tool": "python, or your own function as file.py:name. Repeatable.",
        "env": "A Gym-style environment, as file.py:Class.",
    },
    "Evaluation": {
        "eval_data": "Benchmarks, named as for --prompt_data.",
        "val_size": "Hold out this many problems to evaluate on.",
        "eval_steps": "Evaluate every N steps (20).",
        "eval_only": "Evaluate --pretrain, or a run's folder, and exit.",
    },
    "Running": {
        "run_dir": "The run's folder. The same command resumes in it.",
        "gpus": "GPUs on each node; all if unset.",
        "print_plan": "Check the flags and the data, show the plan, and exit.",
        "use_wb": "Log to Weights & Biases.",
        "compare": "Tabulate and plot finished runs.",
    },
}


def everyday() -> str:
    lines = [_OPENING]
    for topic, texts in _EVERYDAY.items():
        lines += ["", f"{topic}:"]
        for name, text in texts.items():
            hint = "NAME" if FLAGS[name].choices else FLAGS[name].value_hint
            lines.append(f"  {f'--{name} {hint}':<27}{text}")
    return "\n".join([*lines, "", "More:", _CLOSING])


def everything() -> str:
    sections = [_section(*each) for each in reference.topics()]
    unused = [f"  {flags}\n      {reason[0].upper()}{reason[1:]}." for flags, reason in oat.unused_flags().items()]
    return "\n".join([_OPENING, "", reference.SYNTAX, *sections, "", f"{reference.OATS_UNUSED}:", *unused])


def on_word(word: str) -> str:
    sought, sections = word.lstrip("-").replace("-", "_").casefold(), []
    for topic, flags in reference.topics():
        if found := [flag for flag in flags if sought in f"{topic} {reference.usage(flag)} {flag.help}".casefold()]:
            sections.append(_section(topic, found))
    if text := "\n".join([our_flag_for(word) or "", *sections]).strip():
        return text
    raise UserError(f"No flag holds {word!r}. The topics are: {', '.join(each for each, _ in reference.topics())}.")


def _section(topic: str, flags: Iterable[Flag]) -> str:
    lines, width = ["", f"{topic}:"], min(120, shutil.get_terminal_size().columns)
    for flag in flags:
        default = reference.default_text(flag)
        text = flag.help + (f" [default: {default}]" if default else "")
        indent = " " * 6
        lines += [
            f"  {reference.usage(flag)}",
            *textwrap.wrap(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False),
        ]
    return "\n".join(lines)
