"""Read and check everything that a run needs but the weights, so that bad input fails in seconds."""

import logging
from dataclasses import dataclass
from typing import Any

from grpocli.config.checks import check
from grpocli.config.config import Config
from grpocli.config.values import stop_strings
from grpocli.errors import UserError
from grpocli.model import metadata
from grpocli.model.adapters import add_lora, add_saved_adapter, coverage_note, read_adapter_config
from grpocli.model.reward_model import check_reward_model
from grpocli.model.source import locate
from grpocli.prompts.loading import load_benchmarks, load_training
from grpocli.prompts.problems import Problems
from grpocli.prompts.templates import STOP_STRINGS, PromptEncoder
from grpocli.reward.extraction import FORMATS
from grpocli.reward.process import StepSource, arithmetic_source, function_source, names_a_model
from grpocli.reward.scorer import Scorer
from grpocli.rollout.dry_run import DRY_RUN_STEPS

log = logging.getLogger(__name__)

_PERFECT_RESPONSES = 32
_FORMAT_HINTS = {"boxed": "boxed", "answer_tags": "<answer>", "hashes": "####", "answer_line": "Answer:"}


@dataclass(frozen=True)
class Inputs:
    vocabulary: metadata.Vocabulary
    vocabulary_size: int
    problems: Problems | None  # None when there is no training data to read
    benchmarks: dict[str, Problems]
    scorer: Scorer
    step_source: StepSource | None  # None also for a reward model, which loads with the others
    stop_strings: tuple[str, ...]
    context: int  # the longest sequence that this run can meet
    total_steps: int


def load_inputs(config: Config, grader_workers: int) -> Inputs:
    trusted = config.model.trust_remote_code
    scorer = Scorer(config.reward, config.rollout.generate_max_length, grader_workers)
    step_source = _step_source(config.reward.process_reward, trusted)
    model_config, context = check_models(config)
    name = config.model.tokenizer
    tokenizer = metadata.load_tokenizer("tokenizer" if name else "pretrain", name or config.model.pretrain, trusted)
    size = model_config.get_text_config().vocab_size
    if name and len(tokenizer) > size:
        raise UserError(f"--tokenizer has {len(tokenizer)} tokens and the model only {size}. Use the model's own.")
    encoder = PromptEncoder(config.data, tokenizer, chosen="prompt_template" in config.given)
    needs = {"needs_answer": scorer.uses_built_in, "keeps_columns": bool(config.reward.reward_fn or step_source)}
    problems, total_steps, longest = None, 0, 0
    if config.mode.dry_run:
        total_steps, longest = DRY_RUN_STEPS, config.mode.dry_run_prompt_len + config.mode.dry_run_response_len
        if longest > context:
            raise UserError(f"The dry run's {longest} tokens exceed the context of {context}. Lower --dry_run_*_len.")
    elif not config.mode.eval_only:
        room = _room_for_prompts(context, config.rollout.generate_max_length, "generate_max_length")
        problems = load_training(config.data, encoder, room=room, **needs)
        total_steps = _check_training(config, problems, context)
        longest = min(config.data.prompt_max_length, room) + config.rollout.generate_max_length
    benchmarks = load_benchmarks(config.evaluation, encoder, **needs) if config.evaluates else {}
    for benchmark, rows in benchmarks.items():
        longest = max(longest, _check_benchmark(config, benchmark, rows, problems, context))
    if scorer.uses_built_in and (examples := problems or next(iter(benchmarks.values()), None)):
        _check_perfect_responses(config, examples, scorer)
    stops = stop_strings(config.rollout.stop) + STOP_STRINGS.get(config.data.prompt_template, ())
    vocabulary = metadata.Vocabulary.of(config.model.pretrain, model_config, tokenizer)
    return Inputs(vocabulary, size, problems, benchmarks, scorer, step_source, stops, longest, total_steps)


def _step_source(source: str | None, trusted: bool) -> StepSource | None:
    if source is None:
        return None
    if names_a_model(source):
        check_reward_model(source, trusted)
        return None
    return arithmetic_source if source == "arithmetic" else function_source(source)


def model_names(config: Config) -> dict[str, str]:
    """By flag, each model whose weights this run loads."""
    model, trains = config.model, not config.mode.eval_only
    reward_model = config.reward.process_reward
    names = {
        "pretrain": model.pretrain,
        "ref_pretrain": trains and config.objective.has_reference and model.ref_pretrain,
        "critic_pretrain": trains and config.objective.has_critic and model.critic_pretrain,
        "process_reward": trains and names_a_model(reward_model) and reward_model,
    }
    return {flag: name for flag, name in names.items() if name}


def with_adapter_settings(config: Config) -> Config:
    """Where --pretrain is an adapter, the LoRA flags are that adapter's."""
    folder = locate("pretrain", config.model.pretrain).adapter
    if folder is None:
        return config
    adapter, values = read_adapter_config(folder), config.values()
    settings = {"lora_rank": adapter.r, "lora_alpha": adapter.lora_alpha}
    for flag in sorted(config.given & settings.keys()):
        if values[flag] != settings[flag]:
            raise UserError(
                f"--pretrain is an adapter with --{flag} {settings[flag]}, not {values[flag]}."
                f" Remove --{flag} to continue it, or start from the merged model."
            )
    if "target_modules" in config.given:
        log.info("No effect: --target_modules (the adapter in --pretrain has its own).")
    config = config.with_values(**settings)
    check(config)
    return config


def _skeleton(flag: str, name: str, trusted: bool) -> Any:
    skeleton = metadata.skeleton(flag, metadata.load_config(flag, name, trusted), trusted)
    if adapter := locate(flag, name).adapter:
        add_saved_adapter(skeleton, adapter)
    return skeleton


def check_models(config: Config) -> tuple[Any, int]:
    """The policy's config, and the context that every model in the run allows."""
    model, trusted = config.model, config.model.trust_remote_code
    skeleton = _skeleton("pretrain", model.pretrain, trusted)
    policy, shapes = skeleton.config, [each.shape for each in skeleton.parameters()]
    if model.gradient_checkpointing and not skeleton.supports_gradient_checkpointing:
        raise UserError(f"A {policy.model_type} model has no gradient checkpointing. Remove --gradient_checkpointing.")
    if model.lora_rank and locate("pretrain", model.pretrain).adapter is None:
        add_lora(skeleton, model)
        if note := coverage_note(skeleton, model):
            log.info(note)
    context = metadata.context_length(policy)
    for flag in sorted(model_names(config).keys() & {"ref_pretrain", "critic_pretrain"}):
        other = _skeleton(flag, getattr(model, flag), trusted)
        if other.config.get_text_config().vocab_size < policy.get_text_config().vocab_size:
            raise UserError(f"--{flag} has a smaller vocabulary than --pretrain. Choose a model with the same one.")
        is_overwritten = flag == "ref_pretrain" and config.objective.ref_update_steps
        if is_overwritten and shapes != [each.shape for each in other.parameters()]:
            raise UserError("--ref_update_steps copies the policy into --ref_pretrain. Choose one of its shape.")
        context = min(context, metadata.context_length(other.config))
    if (config.sampler.max_model_len or 0) > context:
        raise UserError(f"--max_model_len {config.sampler.max_model_len} exceeds the model's {context}. Lower it.")
    return policy, config.sampler.max_model_len or context


def _room_for_prompts(context: int, response_length: int, flag: str) -> int:
    if response_length >= context:
        raise UserError(
            f"--{flag} {response_length} leaves no room for a prompt in a context of {context} tokens."
            f" Lower --{flag}, or raise --max_model_len if you set it."
        )
    return context - response_length


def _check_training(config: Config, problems: Problems, context: int) -> int:
    """The number of steps."""
    limit, batch = config.rollout.generate_max_length, config.rollout.rollout_batch_size
    if problems.longest + limit > context:
        raise UserError(
            f"The longest prompt has {problems.longest} tokens, and with --generate_max_length {limit} that is"
            f" {problems.longest + limit}, over the context of {context}. Lower --generate_max_length, or drop long"
            f" prompts with --prompt_max_length {context - limit}."
        )
    if len(problems) < batch:
        raise UserError(f"--rollout_batch_size {batch} exceeds the {len(problems)} usable prompts. Lower it.")
    total = config.total_steps(len(problems))
    if total < (config.optimiser.max_steps or 0):
        log.warning(f"The data runs out after {total} steps, before --max_steps. Raise --num_prompt_epoch for more.")
    return total


def _check_benchmark(config: Config, name: str, rows: Problems, training: Problems | None, context: int) -> int:
    """The longest sequence that it can make."""
    limit = config.evaluation.eval_generate_max_length
    room = _room_for_prompts(context, limit, "eval_generate_max_length")
    if rows.longest >= context:
        raise UserError(
            f"Benchmark {name} has a prompt of {rows.longest} tokens, which fills the context of {context}."
            " Raise --max_model_len, choose a model with a longer context, or leave it out with --test_split."
        )
    if rows.longest > room:
        log.warning(
            f"Benchmark {name}: the context leaves its longest prompt {context - rows.longest} tokens to answer."
        )
    if training and (overlap := len(rows.question_digests & training.question_digests)):
        log.warning(f"Benchmark {name} overlaps the training data: {overlap} of its {len(rows)} questions are in both.")
    return min(context, rows.longest + limit)


def _check_perfect_responses(config: Config, problems: Problems, scorer: Scorer) -> None:
    """A response that states the gold in the chosen format must score, and the prompt should ask for that format."""
    answer_format = config.reward.answer_format
    prompts = [problems.prompt(index, index) for index in range(min(len(problems), _PERFECT_RESPONSES))]
    failed = []
    for prompt in prompts:
        reasoning = "Let me see.\n</think>\n" if prompt.text.rstrip().endswith("<think>") else "Let me see.\n"
        response = reasoning + FORMATS[answer_format][1] % prompt.answers[0]
        if not scorer.grader.grade(response, prompt.answers).correct:
            failed.append(prompt.answers[0])
    if failed:
        message = (
            f"Under --answer_format {answer_format}, a perfect response scores 0 on {len(failed)} of the first"
            f" {len(prompts)} rows, such as {failed[0]!r}. Choose another --answer_format."
        )
        if len(failed) == len(prompts):
            raise UserError(message)
        log.warning(message)
    asked = [name for name, hint in _FORMAT_HINTS.items() if all(hint in prompt.text for prompt in prompts)]
    if asked and answer_format not in (*asked, "last_number"):
        log.warning(f"The prompts suggest --answer_format {asked[0]}, but responses are graded as {answer_format}.")
