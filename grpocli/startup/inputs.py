"""Read and check everything that a run needs but the weights, so that bad input fails in seconds."""

import logging
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.sections import ModeConfig, RewardConfig
from grpocli.errors import UserError
from grpocli.model.reward_model import check_reward_model
from grpocli.model.tokenizer import load_tokenizer
from grpocli.objective.plugins import enter_plugins
from grpocli.prompts.arrow import HubDatasets
from grpocli.prompts.chat_format import ChatFormat, read_chat_format
from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.loading import DataLoader
from grpocli.prompts.problems import Problems
from grpocli.prompts.validation import VALIDATION, held_out_from_model, hold_out
from grpocli.reward.notes import reward_warnings
from grpocli.reward.process import PluginSource, StepSource, arithmetic_source, function_source, names_a_model
from grpocli.reward.scorer import Scorer, reward_names
from grpocli.rollout.conversation import Conversation
from grpocli.rollout.dry_run import DRY_RUN_STEPS
from grpocli.rollout.environments import Environment
from grpocli.rollout.evaluation import best_metric
from grpocli.startup.environment import build_environment
from grpocli.startup.models import check_models, check_teachers_tokenizer
from grpocli.startup.prompt_checks import check_prompts

log = logging.getLogger(__name__)

_LONGEST_EVALUATION = 8192  # in tokens, under --eval_only without a limit


@dataclass(frozen=True)
class Inputs:
    """All that start-up has read and checked."""

    config: Config  # with the values that were worked out from the model and the data
    chat_format: ChatFormat
    vocabulary_size: int
    problems: Problems | None  # None when there is no training data to read
    held_out: Problems | None  # by --val_size
    benchmarks: dict[str, Problems]
    environment: Environment
    scorer: Scorer
    step_source: StepSource | None  # None also for a reward model, which loads with the others
    context: int  # the longest sequence that this run can meet
    total_steps: int
    template_text: str
    prompt_format: str  # a prompt as rendered, around the word {question}
    objective_sources: dict[str, bytes]  # the text of its plug-ins, by flag

    def close(self) -> None:
        self.scorer.close()
        self.environment.close()


def load_inputs(config: Config, grader_workers: int, world: World | None = None) -> Inputs:
    """Given a `world`, a collective."""
    objective_sources = {} if config.mode.eval_only else enter_plugins(config.objective, reward_names(config.reward))
    step_source = _step_source(config.reward, config.model.trust_remote_code)
    model_config, context = check_models(config)
    vocabulary_size = model_config.get_text_config().vocab_size
    config = config.with_pins(date=config.pins.date or (world.on_main(_now) if world else _now()))
    chat_format = read_chat_format(config, model_config, _load_tokenizer(config, vocabulary_size))
    environment, chat_format = build_environment(config, chat_format, grader_workers)
    env = environment.env if isinstance(environment, Conversation) else None
    context -= environment.max_inserted

    scorer = Scorer(
        config.reward, config.rollout.generate_max_length, grader_workers, chat_format.decode, chat_format.thinking.ends
    )
    scorer.has_turns = config.has_turns
    # A teacher needs no gold answers, though they are graded where there are some.
    needs_golds = scorer.needs_golds and not (config.objective.teacher and not config.reward.reward_fn)
    encoder, hub = PromptEncoder(config, chat_format), HubDatasets(config.pins.revisions, world)
    keeps_columns = bool(config.reward.reward_fn or step_source or env)
    loader = DataLoader(config, encoder, needs_golds, keeps_columns, hub, env.with_question if env else None)
    problems, held_out, benchmarks = (None, None, {}) if config.mode.dry_run else _load_data(config, loader, context)
    total_steps = _check_training(config, problems, context) if problems else DRY_RUN_STEPS * config.mode.dry_run
    lengths = [_check_benchmark(config, name, rows, problems, context) for name, rows in benchmarks.items()]
    if problems:
        lengths.append(min(config.data.prompt_max_length + config.rollout.generate_max_length, context))
    longest = _dry_run_length(config.mode, context) if config.mode.dry_run else max(lengths)
    config = config.with_pins(revisions=hub.commits).with_values(
        answer_format=encoder.answer_format, eval_generate_max_length=_evaluation_limit(config, context)
    )

    scorer.use_answer_format(config.reward.answer_format)
    scorer.trainer_state.num_train_epochs = config.data.num_prompt_epoch
    _check_plugins(scorer, step_source, problems, benchmarks)
    if problems:
        prompts = (problems.prompt(index, index) for index in range(len(problems)))
        for warning in reward_warnings(scorer, prompts, config.objective.advantage):
            log.warning(warning)
    if problems and benchmarks:
        _check_evaluation_in_training(config, benchmarks)
    if problems and problems.without_gold and scorer.uses_built_in and config.objective.outcome_weight:
        log.warning(f"{problems.without_gold:,} training rows have no gold answer, so only the teacher teaches there.")
    sets = ({"the training data": problems} if problems else {}) | benchmarks
    check_prompts(config, chat_format, sets, scorer)
    return Inputs(
        config=config,
        chat_format=chat_format,
        vocabulary_size=vocabulary_size,
        problems=problems,
        held_out=held_out,
        benchmarks=benchmarks,
        scorer=scorer,
        step_source=step_source,
        context=longest + environment.max_inserted,
        environment=environment,
        objective_sources=objective_sources,
        total_steps=total_steps,
        template_text=encoder.template_text,
        prompt_format=next((rows.rendered_with("{question}") for rows in sets.values()), ""),
    )


def _now() -> str:
    return datetime.now().isoformat(timespec="seconds")


def _evaluation_limit(config: Config, context: int) -> int:
    return config.evaluation.eval_generate_max_length or min(_LONGEST_EVALUATION, context - 1)


def _load_data(
    config: Config, loader: DataLoader, context: int
) -> tuple[Problems | None, Problems | None, dict[str, Problems]]:
    """The training problems, those held out, and the benchmarks. The first source may decide the answer format."""
    mode, data, limit = config.mode, config.data, config.rollout.generate_max_length

    def load_training() -> Problems:
        return loader.training(_room_for_prompts(context, limit, "generate_max_length"))

    problems, held_out = None if mode.eval_only else load_training(), None
    if data.val_size:
        held_out = hold_out(problems, data.val_size) if problems else held_out_from_model(config, loader, load_training)
    benchmarks = loader.benchmarks() if config.evaluates and config.evaluation.eval_data else {}
    if held_out and VALIDATION in benchmarks:
        raise UserError(f"--eval_data already has a benchmark {VALIDATION}. Remove --val_size, or use --test_split.")
    if held_out and config.evaluates:
        benchmarks[VALIDATION] = held_out.first(config.evaluation.max_eval)
    return problems, held_out, benchmarks


def _step_source(config: RewardConfig, trusted: bool) -> StepSource | None:
    source = config.process_reward
    if source is None:
        return None
    if names_a_model(source):
        check_reward_model(source, trusted)
        return None
    return arithmetic_source if source == "arithmetic" else function_source(source, config.reward_inputs)


def _load_tokenizer(config: Config, vocabulary_size: int) -> Any:
    model = config.model
    flag = "tokenizer" if model.tokenizer else "pretrain"
    tokenizer = load_tokenizer(flag, model.tokenizer or model.pretrain, model.trust_remote_code)
    if model.tokenizer and len(tokenizer) > vocabulary_size:
        raise UserError(
            f"--tokenizer has {len(tokenizer)} tokens and the model only {vocabulary_size}. Use the model's own."
        )
    if config.objective.teacher and not config.mode.eval_only:
        check_teachers_tokenizer(config.objective.teacher, tokenizer, model.trust_remote_code)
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
    if limit and limit < training_limit:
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
    if total_steps < (config.optimiser.max_steps or 0) and not config.output.resume_dir:
        log.warning(
            f"The data runs out after {total_steps} steps, before --max_steps. Raise --num_prompt_epoch for more."
        )
    return total_steps


def _check_benchmark(config: Config, name: str, rows: Problems, training: Problems | None, context: int) -> int:
    """The longest sequence that it can make."""
    limit = _evaluation_limit(config, context)
    room = _room_for_prompts(context, limit, "eval_generate_max_length")
    if rows.longest >= context:
        raise UserError(
            f"Benchmark {name} has a prompt of {rows.longest} tokens, which fills the context of {context}."
            " Raise --max_model_len, choose a model with a longer context, or leave it out with --test_split."
        )
    if rows.longest > room and config.evaluation.eval_generate_max_length:
        log.warning(
            f"Benchmark {name}: the context leaves its longest prompt {context - rows.longest} tokens to answer."
        )
    if training and (overlap := len(rows.question_digests & training.question_digests)):
        log.warning(f"Benchmark {name} overlaps the training data: {overlap} of its {len(rows)} questions are in both.")
    return min(context, rows.longest + limit)
