"""The README.md of each saved model: where it came from, how well it does, and how to prompt it."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from grpocli.config.runs import StoredRun, command_line, flags_to_repeat
from grpocli.records import Metrics
from grpocli.report.console import accuracies
from grpocli.report.page import evaluation_table
from grpocli.report.plan import Plan
from grpocli.storage.attempts import read_metrics
from grpocli.storage.files import write_text
from grpocli.storage.folder import ClaimedFolder

_METHOD = (
    "Source",
    "Rollout",
    "Schedule",
    "Updates",
    "Advantage",
    "Loss",
    "Learning rate",
    "Reward",
    "Correct",
    "Evaluation",
    "Tools",
    "Turns",
)
_USAGE = """from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
prompt = {prompt!r}.replace("{{question}}", question)
has_bos = prompt.startswith(tokenizer.bos_token or "\\0")
inputs = tokenizer(prompt, add_special_tokens=not has_bos, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens={limit}, tokenizer=tokenizer)  # stop strings need the tokenizer
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :]))"""


class ModelCards:
    """Writes each saved model's card. A model is saved before it is evaluated, so its card comes afterwards."""

    def __init__(self, claim: ClaimedFolder, plan: Plan, prompt_format: str, stop_strings: Sequence[str]) -> None:
        self._run = StoredRun(claim.path, claim.record)
        self._plan, self._prompt_format, self._stop_strings = plan, prompt_format, stop_strings

    def log(self, metrics: Metrics, samples: Sequence[dict[str, Any]]) -> None:
        self._write_cards(reported_step=int(metrics["step"]))

    def close(self) -> None:
        self._write_cards(reported_step=None)

    def _write_cards(self, reported_step: int | None) -> None:
        for step, folder in self._run.model_folders():
            if step == reported_step or not (folder / "README.md").exists():
                history, _ = read_metrics(self._run.path)
                write_text(folder / "README.md", "\n\n".join(self._paragraphs(step, history)) + "\n")

    def _paragraphs(self, step: int, history: Sequence[Metrics]) -> Iterator[str]:
        flags = self._run.flags
        base = flags["pretrain"]
        is_on_hub = not os.path.exists(os.path.expanduser(base))
        lineage = f"base_model: {json.dumps(base)}\n" if is_on_hub else ""
        yield f"---\n{lineage}library_name: transformers\npipeline_tag: text-generation\ntags: [grpo-train]\n---"
        method_name = "supervised fine-tuning" if flags["preset"] == "sft" else "reinforcement learning"
        yield f"# {_code(Path(base).name)} after {method_name}"
        yield (
            f"Step {step} of {self._run.record['total_steps']} of a grpo-train run. The base model is {_code(base)},"
            f" and the data {_code(flags['prompt_data'])}; their licences apply."
        )
        yield "## Results"
        evaluated = [metrics for metrics in history if metrics["step"] in (0, step) and accuracies(metrics)]
        if not evaluated or evaluated[-1]["step"] != step:
            yield "This step was not evaluated."
        for metrics in reversed(evaluated):
            yield f"At step {metrics['step']}:"
            header, *rows = evaluation_table(metrics)
            yield "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
        yield "## Prompt format"
        yield _block(self._prompt_format, "text")
        stops = ", ".join(_code(json.dumps(string)) for string in self._stop_strings) or "none"
        yield f"Answer format: {_code(flags['answer_format'])}. Stop strings: {stops}."
        yield _block(_USAGE.format(prompt=self._prompt_format, limit=flags["generate_max_length"]), "python")
        yield "## Method"
        method = [("Preset", flags["preset"] or "none"), *(row for row in self._plan if row[0] in _METHOD)]
        yield _block("\n".join(f"{topic:<15}{text}" for topic, text in method), "text")
        yield _block(command_line(flags_to_repeat(self._run)), "bash")
        yield ", ".join(f"{name} {version}" for name, version in self._run.record["versions"].items())


def _ticks(text: str, fewest: int) -> str:
    """More than any run of them inside, so that the text cannot close its own quotation."""
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    ticks = _ticks(text, 1)
    line = " ".join(text.splitlines())
    return f"{ticks} {line} {ticks}" if "`" in text else f"`{line}`"


def _block(text: str, language: str) -> str:
    return f"{_ticks(text, 3)}{language}\n{text}\n{_ticks(text, 3)}"
