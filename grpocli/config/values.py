"""Readers for the flags whose text has structure."""

import json
import math
import os
from typing import Any

from grpocli.config.sections import DataConfig, ObjectiveConfig
from grpocli.errors import UserError
from grpocli.redaction import REDACTED

# The engine's arguments that a run depends on, and the flag that sets each, if one does.
_OUR_VLLM_ARGUMENTS = {
    "model": "--pretrain",
    "revision": "--revision",
    "tokenizer": "--tokenizer",
    "dtype": "--bf16 or --fp16",
    "seed": "--seed",
    "tensor_parallel_size": "--num_gpus_per_actor",
    "max_model_len": "--max_model_len",
    "gpu_memory_utilization": "--vllm_gpu_ratio",
    "enable_prefix_caching": "--enable_prefix_caching",
    "enable_sleep_mode": "--vllm_sleep",
    "trust_remote_code": "--trust_remote_code",
    "enable_lora": "--lora_rank",
    "max_lora_rank": "--lora_rank",
} | dict.fromkeys(
    """
    distributed_executor_backend data_parallel_size pipeline_parallel_size logprobs_mode generation_config
    override_generation_config tokenizer_revision skip_tokenizer_init runner
    """.split(),
    "",
)


def comma_list(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def source_list(text: str | None) -> list[str]:
    """Data sources; a path that itself holds a comma stays whole."""
    return [text] if text and os.path.exists(text) else comma_list(text or "")


def unescape(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def row_limits(data: DataConfig, sources: int) -> list[int | None]:
    """--max_train as one limit for each source."""
    if data.max_train is None:
        return [None] * sources
    counts = comma_list(data.max_train)
    if len(counts) not in (1, sources) or not all(count.isdecimal() and int(count) > 0 for count in counts):
        raise UserError(
            f"--max_train is {data.max_train!r}; give one positive count, or one for each of the {sources} sources."
        )
    limits: list[int | None] = [int(count) for count in counts]
    return limits * (sources // len(limits))


def source_shares(data: DataConfig) -> list[float] | None:
    """--data_weights, scaled to a sum of 1."""
    if data.data_weights is None:
        return None
    sources = len(source_list(data.prompt_data))
    weights = [_number(text) for text in comma_list(data.data_weights)]
    if len(weights) != sources or not all(weight > 0 for weight in weights) or not math.isfinite(sum(weights)):
        raise UserError(
            f"--data_weights is {data.data_weights!r}; give a positive number for each of the {sources} sources."
        )
    return [weight / sum(weights) for weight in weights]


def correction_band(objective: ObjectiveConfig) -> tuple[float, float]:
    default = "0.99,1.01" if objective.sampler_correction == "geometric_mask" else "0.5,5"
    bounds = [_number(text) for text in (objective.correction_band or default).replace(",", " ").split()]
    if len(bounds) != 2 or not 0 <= bounds[0] < 1 < bounds[1] < math.inf:
        raise UserError(f"--correction_band is {objective.correction_band!r}; give LOW,HIGH around 1, such as 0.5,5.")
    return bounds[0], bounds[1]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def chat_variables(data: DataConfig) -> dict[str, Any]:
    variables = _json("chat_template_kwargs", data.chat_template_kwargs or "{}")
    if not isinstance(variables, dict):
        raise UserError('--chat_template_kwargs needs a JSON object, such as {"enable_thinking": false}.')
    return variables


def check_encoding(name: str | None) -> None:
    try:
        "1".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise UserError(f"--encoding {name}: there is no such encoding. Name one such as cp1252 or gbk.") from None


def vllm_arguments(text: str | None) -> dict[str, Any]:
    arguments = _json("vllm_args", text or "{}")
    if not isinstance(arguments, dict) or not isinstance(arguments.get("hf_overrides", {}), dict):
        raise UserError('--vllm_args needs a JSON object, such as {"max_num_seqs": 512}; so does its hf_overrides.')
    arguments = {name.replace("-", "_"): value for name, value in arguments.items()}
    for name in sorted(arguments.keys() & _OUR_VLLM_ARGUMENTS.keys()):
        fix = f"Use {_OUR_VLLM_ARGUMENTS[name]}" if _OUR_VLLM_ARGUMENTS[name] else "Remove it"
        raise UserError(f"--vllm_args cannot set {name}, which the run must control. {fix}.")
    if "head_dtype" in arguments.get("hf_overrides", {}):
        raise UserError("--vllm_args cannot set head_dtype, which the learner must match. Use --fp32_head.")
    return arguments


def stop_strings(stop: str | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = _json("stop", stop) if stop.startswith('["') else [unescape(stop)]
    if not all(isinstance(string, str) and string for string in strings):
        raise UserError('--stop needs a text or a JSON list of texts, such as ["</answer>", "User:"].')
    return tuple(strings)


def for_source(text: str) -> tuple[str | None, str]:
    """Split `[source=]value`. A = inside the path of a file that exists is left alone."""
    source, equals, value = text.partition("=")
    if not equals or os.path.isfile(os.path.expanduser(text.rpartition(":")[0])):
        return None, text
    if not (source and value):
        raise UserError(f"{text!r} lacks a side of its =. Write a source and its reward, as in code=rewards.py:tests.")
    return source, value


def is_example(spec: str) -> bool:
    """Whether it names one of the rewards that come with the package."""
    return "grpocli.reward.examples." in spec.replace("/", ".")


def weighted(spec: str) -> tuple[str, float]:
    """Split `name[@weight]`. An @ inside the file's path is left alone."""
    name, at, weight = spec.rpartition("@")
    if not at or ":" in weight:
        return spec, 1.0
    number = _number(weight)
    if not math.isfinite(number):
        raise UserError(f"--reward_fn {spec}: the weight after @ must be a number, as in rewards.py:brevity@0.5.")
    return name, number


def _json(name: str, text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_redacted)
    except json.JSONDecodeError as error:
        raise UserError(f"--{name} is not valid JSON ({error}). Put it in single quotes for the shell.") from None


def _without_redacted(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A command that is repeated from a run folder lacks its secrets, which then come from the environment."""
    return {name: value for name, value in pairs if value != REDACTED}
