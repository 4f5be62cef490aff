"""Read and check everything that a run needs but the weights, so that bad input fails in seconds."""

import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grpocli.answers.extraction import FORMATS
from grpocli.config.config import Config
from grpocli.config.sections import EvalConfig, ModeConfig, ModelConfig, RewardConfig
from grpocli.config.values import stop_strings
from grpocli.errors import UserError
from grpocli.model import metadata
from grpocli.model.reward_model import check_reward_model
from grpocli.objective.plugins import enter_plugins
from grpocli.prompts.loading import VALIDATION, hold_out_validation, load_benchmarks, load_training
from grpocli.prompts.problems import Problems
from grpocli.prompts.templates import STOP_STRINGS, PromptEncoder
from grpocli.reward.process import PluginSource, StepSource, arithmetic_source, function_source, names_a_model
from grpocli.reward.scorer import Scorer
from grpocli.rollout.dry_run import DRY_RUN_STEPS
from grpocli.rollout.evaluation import best_metric
from grpocli.rollout.thinking import CLOSING
from grpocli.startup.models import check_models, check_teachers_tokenizer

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
    template_text: str = ""
    prompt_format: str = ""  # a prompt as rendered, around the word {question}
    objective_sources: dict[str, bytes] = field(default_factory=dict)  # the text of its plug-ins, by flag
    closing_ids: tuple[int, ...] = ()  # what --thinking_budget inserts


class _Data(NamedTuple):
    problems: Problems | None
    benchmarks: dict[str, Problems]
    total_steps: int
    longest_sequence: int


def load_inputs(config: Config, grader_workers: int) -> Inputs:
    mode, data, rollout = config.mode, config.data, config.rollout
    objective_sources = {} if mode.eval_only else enter_plugins(config.objective)
    scorer = Scorer(config.reward, rollout.generate_max_length, grader_workers)
    step_source = _step_source(config.reward, config.model.trust_remote_code)
    model_config, context = check_models(config)
    vocabulary_size = model_config.get_text_config().vocab_size
    tokenizer = _load_tokenizer(config.model, vocabulary_size)
    closing_ids = tuple(tokenizer(CLOSING, add_special_tokens=False).input_ids) if rollout.thinking_budget else ()
    context -= len(closing_ids)
    if config.objective.teacher and not mode.eval_only:
        check_teachers_tokenizer(config.objective.teacher, tokenizer, config.model.trust_remote_code)
    encoder = PromptEncoder(data, tokenizer, chosen="prompt_template" in config.given)
    # A teacher needs no gold answers, though they are graded where there are some.
    needs_golds = scorer.needs_golds and not (config.objective.teacher and not config.reward.reward_fn)
    needs = {"needs_answer": needs_golds, "keeps_columns": bool(config.reward.reward_fn or step_source)}
    problems, benchmarks, total_steps, longest = _load_data(config, encoder, context, needs)

    _check_plugins(scorer, step_source, problems, benchmarks)
    if problems and benchmarks:
        _check_evaluation_in_training(config, benchmarks)
    examples = problems or next(iter(benchmarks.values()), None)
    if scorer.uses_built_in and examples:
        _check_perfect_responses(config.reward.answer_format, examples, scorer)
    if problems and problems.without_gold and scorer.uses_built_in and config.objective.outcome_weight:
        log.warning(f"{problems.without_gold:,} training rows have no gold answer, so only the teacher teaches there.")
    if examples and rollout.thinking_budget:
        _check_thinking(examples.prompt(0, 0).text, tokenizer)

    scorer.trainer_state.max_steps = max(1, total_steps)
    scorer.trainer_state.num_train_epochs = data.num_prompt_epoch
    template_stops = STOP_STRINGS.get(data.prompt_template, ())
    return Inputs(
        vocabulary=metadata.Vocabulary.of(config.model.pretrain, model_config, tokenizer),
        vocabulary_size=vocabulary_size,
        problems=problems,
        benchmarks=benchmarks,
        scorer=scorer,
        step_source=step_source,
        stop_strings=stop_strings(rollout.stop) + template_stops,
        context=longest + len(closing_ids),
        closing_ids=closing_ids,
        objective_sources=objective_sources,
        total_steps=total_steps,
        template_text=encoder.template_text + "".join(template_stops),
        prompt_format=_prompt_format(examples),
    )


def _load_data(config: Config, encoder: PromptEncoder, context: int, needs: dict[str, bool]) -> _Data:
    mode, data, rollout = config.mode, config.data, config.rollout
    benchmarks = {}
    if config.evaluates and config.evaluation.eval_data:
        benchmarks = load_benchmarks(config.evaluation, encoder, **needs)
    problems, total_steps, longest = None, 0, 0
    if mode.dry_run:
        total_steps = DRY_RUN_STEPS
        longest = _dry_run_length(mode, context)
    elif data.val_size or not mode.eval_only:
        room = _room_for_prompts(context, rollout.generate_max_length, "generate_max_length")
        loaded = load_training(data, encoder, room=room, **needs)
        if data.val_size:
            benchmarks |= _validation(config, loaded, benchmarks)
        if not mode.eval_only:
            problems = loaded
            total_steps = _check_training(config, problems, context)
            longest = min(data.prompt_max_length, room) + rollout.generate_max_length

    for name, rows in benchmarks.items():
        longest = max(longest, _check_benchmark(config.evaluation, name, rows, problems, context))
    return _Data(problems, benchmarks, total_steps, longest)


def _check_thinking(prompt: str, tokenizer: Any) -> None:
    if prompt.rstrip().endswith("</think>"):
        raise UserError("The prompts end with </think>, so responses do not think. Remove --thinking_budget.")
    if "<think>" not in prompt and "</think>" not in tokenizer.get_vocab():
        log.warning("Neither the prompts nor the tokenizer know <think>, so --thinking_budget may interrupt answers.")


def _prompt_format(problems: Problems | None) -> str:
    """From a real row, since its kind decides between the template and the chat template."""
    return problems.rendered_with("{question}") if problems else ""


def _step_source(config: RewardConfig, trusted: bool) -> StepSource | None:
    source = config.process_reward
    if source is None:
        return None
    if names_a_model(source):
        check_reward_model(source, trusted)
        return None
    return arithmetic_source if source == "arithmetic" else function_source(source, config.reward_inputs)


def _load_tokenizer(model: ModelConfig, vocabulary_size: int) -> Any:
    flag = "tokenizer" if model.tokenizer else "pretrain"
    tokenizer = metadata.load_tokenizer(flag, model.tokenizer or model.pretrain, model.trust_remote_code)
    if model.tokenizer and len(tokenizer) > vocabulary_size:
        raise UserError(
            f"--tokenizer has {len(tokenizer)} tokens and the model only {vocabulary_size}. Use the model's own."
        )
    return tokenizer


def _dry_run_length(mode: ModeConfig, context: int) -> int:
    length = mode.dry_run_prompt_len + mode.dry_run_response_len
    if length > context:
        raise UserError(f"The dry run's {length} tokens exceed the context of {context}. Lower --dry_run_*_len.")
    return length


def _room_for_prompts(context: int, response_length: int, flag: str) -> int:
    if response_length >= context:
        raise UserError(
            f"--{flag} {response_length} leaves no room for a prompt in a context of {context} tokens."
            f" Lower --{flag}, or raise --max_model_len if you set it."
        )
    return context - response_length


def _validation(config: Config, training: Problems, benchmarks: dict[str, Problems]) -> dict[str, Problems]:
    if VALIDATION in benchmarks:
        raise UserError(f"--eval_data already has a benchmark {VALIDATION}. Remove --val_size, or use --test_split.")
    held_out = hold_out_validation(training, config.data.val_size or 0, config.evaluation.max_eval)
    return {VALIDATION: held_out} if config.evaluates else {}


def _check_plugins(
    scorer: Scorer, step_source: StepSource | None, training: Problems | None, benchmarks: dict[str, Problems]
) -> None:
    if training and isinstance(step_source, PluginSource):
        step_source.plugin.check_columns([*training.column_names, "steps"], "the training data")
    for plugin, _ in scorer.plugins:
        if training:
            plugin.check_columns(training.column_names, "the training data")
        for name, rows in benchmarks.items():
            plugin.check_columns(rows.column_names, f"the benchmark {name}, which evaluation grades with it too,")


def _check_evaluation_in_training(config: Config, benchmarks: dict[str, Problems]) -> None:
    training_limit, limit = config.rollout.generate_max_length, config.evaluation.eval_generate_max_length
    if limit < training_limit:
        log.warning(
            f"Evaluation cuts responses at {limit:,} tokens, and training at {training_limit:,}."
            " Raise --eval_generate_max_length, or watch eval/<benchmark>/frac_truncated."
        )
    if config.output.save_best:
        best_metric(config.output.save_best, benchmarks, config.evaluation.eval_n)


def _check_training(config: Config, problems: Problems, context: int) -> int:
    """The number of steps that they give."""
    limit, batch = config.rollout.generate_max_length, config.rollout.rollout_batch_size
    if problems.longest + limit > context:
        raise UserError(
            f"The longest prompt has {problems.longest} tokens, and with --generate_max_length {limit} that is"
            f" {problems.longest + limit}, over the context of {context}. Lower --generate_max_length, or drop long"
            f" prompts with --prompt_max_length {context - limit}."
        )
    if len(problems) < batch:
        raise UserError(f"--rollout_batch_size {batch} exceeds the {len(problems)} usable prompts. Lower it.")
    empty = sorted(set(range(len(problems.sources))) - set(problems.source_numbers))
    if config.data.data_weights and empty:
        raise UserError(f"--data_weights gives a share to {problems.sources[empty[0]]}, which has no usable rows left.")
    total_steps = config.total_steps(len(problems))
    if total_steps < (config.optimiser.max_steps or 0):
        log.warning(
            f"The data runs out after {total_steps} steps, before --max_steps. Raise --num_prompt_epoch for more."
        )
    return total_steps


def _check_benchmark(config: EvalConfig, name: str, rows: Problems, training: Problems | None, context: int) -> int:
    """The longest sequence that it can make."""
    limit = config.eval_generate_max_length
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


def _check_perfect_responses(answer_format: str, problems: Problems, scorer: Scorer) -> None:
    """A response that states the gold in the chosen format must score, and the prompt should ask for that format."""
    prompts = [problems.prompt(index, index) for index in range(min(len(problems), _PERFECT_RESPONSES))]
    prompts = [prompt for prompt in prompts if prompt.answers]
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
    if prompts and asked and answer_format not in (*asked, "last_number"):
        log.warning(f"The prompts suggest --answer_format {asked[0]}, but responses are graded as {answer_format}.")
