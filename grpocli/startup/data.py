"""Read the training problems and the benchmarks, and check that they fit the run's lengths and sizes."""

import logging
from dataclasses import dataclass, field

from grpocli.config.config import Config
from grpocli.errors import UserError
from grpocli.prompts.loading import DataLoader
from grpocli.prompts.problems import Problems
from grpocli.prompts.validation import VALIDATION, held_out_from_model, hold_out, within_max_eval
from grpocli.rollout.evaluation import best_metric
from grpocli.solutions.demonstrations import Demonstrations
from grpocli.startup.solutions import gradable, with_demonstrations

log = logging.getLogger(__name__)

_LONGEST_EVALUATION = 8192  # in tokens, under --eval_only without a limit


@dataclass(frozen=True)
class Data:
    """A run's problems, and the sizes that follow from them."""

    longest: int  # the longest sequence that they can make, in tokens
    total_steps: int
    problems: Problems | None = None  # None when there is no training data to read
    held_out: Problems | None = None  # by --val_size
    benchmarks: dict[str, Problems] = field(default_factory=dict)
    repeats_of_held_out: int = 0  # the other rows that left training, since they ask a held-out question

    @property
    def sets(self) -> dict[str, Problems]:
        """The training problems and then the benchmarks, by their names in messages."""
        training = {"the training data": self.problems} if self.problems else {}
        return training | {f"the benchmark {name}": rows for name, rows in self.benchmarks.items()}


def read_data(config: Config, loader: DataLoader, context: int, demonstrations: Demonstrations | None) -> Data:
    """`demonstrations` is given under --preset sft."""
    data, limit = config.data, config.rollout.generate_max_length

    def load_training() -> Problems:
        return loader.training(room_for_prompts(context, limit, "generate_max_length"))

    problems, held_out = None if config.mode.eval_only else load_training(), None
    repeats = 0
    if data.val_size and problems:
        usable = len(problems)
        problems, held_out = hold_out(problems, config)
        repeats = usable - len(problems) - len(held_out)
    elif data.val_size:
        held_out = held_out_from_model(config, loader, load_training)
    if demonstrations and problems:  # after holding out, so that the RL which follows holds out the same problems
        problems = with_demonstrations(config, problems, demonstrations, context)
        held_out = held_out and gradable(held_out)
    benchmarks = loader.benchmarks() if config.evaluates and config.evaluation.eval_data else {}
    if held_out and VALIDATION in benchmarks:
        raise UserError(f"--eval_data already has a benchmark {VALIDATION}. Remove --val_size, or use --test_split.")
    if held_out and config.evaluates:
        benchmarks[VALIDATION] = within_max_eval(held_out, config.evaluation.max_eval)

    total_steps = _check_training(config, problems, context) if problems else 0
    lengths = [_check_benchmark(config, name, rows, problems, context) for name, rows in benchmarks.items()]
    if problems:
        lengths.append(min(data.prompt_max_length + limit, context))
    if problems and benchmarks:
        _check_evaluation_in_training(config, benchmarks)
    return Data(max(lengths), total_steps, problems, held_out, benchmarks, repeats)


def only_seeds_differ(benchmark: Problems, training: Problems) -> bool:
    """Whether its episodes are new ones that open as the training ones do, as in a guessing game."""
    are_new_episodes = benchmark[0].seed is not None and set(benchmark.keys).isdisjoint(training.keys)
    return are_new_episodes and set(benchmark.question_keys) <= set(training.question_keys)


def evaluation_limit(config: Config, context: int) -> int:
    return config.evaluation.eval_generate_max_length or min(_LONGEST_EVALUATION, context - 1)


def room_for_prompts(context: int, response_length: int, flag: str) -> int:
    if response_length >= context:
        raise UserError(
            f"--{flag} {response_length} leaves no room for a prompt in a context of {context} tokens."
            f" Lower --{flag}, or raise --max_model_len if you set it."
        )
    return context - response_length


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
        raise UserError(
            f"--data_weights gives a share to {problems.sources[empty[0]].name}, which has no usable rows left."
        )
    total_steps = config.total_steps(len(problems))
    if total_steps < (config.optimiser.max_steps or 0) and not config.output.resume_dir:
        log.warning(
            f"The data runs out after {total_steps} steps, before --max_steps. Raise --num_prompt_epoch for more."
        )
    return total_steps


def _check_benchmark(config: Config, name: str, rows: Problems, training: Problems | None, context: int) -> int:
    """The longest sequence that it can make."""
    limit = evaluation_limit(config, context)
    room = room_for_prompts(context, limit, "eval_generate_max_length")
    if rows.longest >= context:
        raise UserError(
            f"Benchmark {name} has a prompt of {rows.longest} tokens, which fills the context of {context}."
            " Raise --max_model_len, choose a model with a longer context, or leave it out with --test_split."
        )
    if rows.longest > room and config.evaluation.eval_generate_max_length:
        log.warning(
            f"Benchmark {name}: the context leaves its longest prompt {context - rows.longest} tokens to answer."
        )
    overlap = rows.count_asked_in(training) if training else 0
    if training and overlap and not only_seeds_differ(rows, training):
        distinct = len(set(rows.question_keys))
        log.warning(f"Benchmark {name} overlaps the training data: {overlap} of its {distinct} questions are in both.")
    return min(context, rows.longest + limit)
