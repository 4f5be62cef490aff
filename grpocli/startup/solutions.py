"""Check the training rows' solutions, for a run that takes hints from them or imitates them."""

import logging
import math
from collections import Counter, defaultdict
from itertools import islice

from grpocli.answers.extraction import extract_answer
from grpocli.config.config import Config
from grpocli.errors import UserError
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.instructions import formats_asked_for
from grpocli.prompts.problems import Problems
from grpocli.prompts.solutions import SOLUTION_NAMES
from grpocli.prompts.turns import UnusableQuestion
from grpocli.solutions.demonstrations import Demonstrations
from grpocli.solutions.hints import HintCutter
from grpocli.solutions.spoilers import answers_of, safe_cuts
from grpocli.solutions.writing import Writer
from grpocli.tools.turn_format import TurnFormat, choose_turn_format
from grpocli.trajectory import Trajectory

log = logging.getLogger(__name__)

_ROWS_TO_TRY = 200
_MANY_ROWS = 20_000  # they take about half a minute


def checked_hint_cutter(
    config: Config, problems: Problems | None, chat_format: ChatFormat, run_format: TurnFormat | None
) -> HintCutter | None:
    """None for a run without hints."""
    if not (config.rollout.hints and problems):
        return None
    writer = Writer(run_format or choose_turn_format(config, chat_format, {}))
    limit = config.rollout.thinking_budget or config.rollout.generate_max_length  # a hint goes inside the thinking
    cutter = HintCutter(writer, limit, has_tools=bool(config.tools.tool))
    _check_hints(config, problems, cutter)
    return cutter


def _check_hints(config: Config, problems: Problems, cutter: HintCutter) -> None:
    _require_solutions(config, problems, "--hints")
    tried = _some_with_solutions(problems)
    usable = sum(cutter.hint(problems[index], problems.prompt(index, 0), share=1.0) is not None for index in tried)
    if not usable:
        raise UserError(
            f"--hints finds no hint in {len(tried)} solutions: each gives its answer in its first step, or that step"
            " takes over half of --generate_max_length. Name a column of worked solutions with --solution_key."
        )
    log.info(
        f"{sum(problems.has_solution):,} of {len(problems):,} problems have a solution, and about"
        f" {usable / len(tried):.0%} of those allow a hint. The others stay bare."
    )


def has_worked_solutions(problems: Problems | None) -> bool:
    """Whether --hints is worth suggesting. Many a column named solution holds only the answer."""
    if not problems:
        return False
    for index in _some_with_solutions(problems):
        problem = problems[index]
        text = problem.solution.turns[0].get("content") if problem.solution else None
        if isinstance(text, str) and safe_cuts(text, answers_of(problem)):
            return True
    return False


def _some_with_solutions(problems: Problems) -> list[int]:
    """Their indices, spread evenly over the data."""
    solved = [index for index, has_one in enumerate(problems.has_solution) if has_one]
    return solved[:: max(1, math.ceil(len(solved) / _ROWS_TO_TRY))]


def with_demonstrations(config: Config, problems: Problems, demonstrations: Demonstrations, context: int) -> Problems:
    """The problems whose solution can be trained on whole. The others are counted as dropped."""
    _require_solutions(config, problems, "--preset sft")
    if len(problems) >= _MANY_ROWS:
        log.info(f"Tokenising {len(problems):,} solutions, to find those that fit. --max_train tries fewer.")
    limit, kept = config.rollout.generate_max_length, []
    too_long: list[int] = []
    unusable: dict[str, list[int]] = defaultdict(list)
    unanswered: Counter[str] = Counter()
    for index in range(len(problems)):
        try:
            response = demonstrations.of(problems[index], problems.prompt(index, 0))
        except (UnusableQuestion, UnicodeError) as error:
            unusable["invalid Unicode" if isinstance(error, UnicodeError) else str(error)].append(index)
            continue
        prompt_length = len(response.prompt.token_ids)
        if prompt_length > config.data.prompt_max_length:  # the tools that its row declares have lengthened it
            unusable["a prompt over --prompt_max_length"].append(index)
        elif response.length > min(limit, context - prompt_length):
            too_long.append(response.length)
        else:
            kept.append(index)
            unanswered[response.prompt.task.answer_format] += _ignores_the_format(response, demonstrations.chat_format)
    notes = [
        f"{len(indices):,} row(s) with {reason}, such as {_examples(problems, indices)}."
        for reason, indices in unusable.items()
    ]
    if too_long:
        notes.append(
            f"{len(too_long):,} row(s) whose response is over --generate_max_length {limit}. Raise that to keep them;"
            f" the longest has {max(too_long):,} tokens."
        )
    if not kept:
        raise UserError(f"--preset sft has nothing to train on. It dropped {' '.join(notes)}")
    for note in notes:
        log.warning(f"Dropped {note}")
    for answer_format, count in (+unanswered).items():
        log.warning(
            f"{count:,} solution(s) state no answer as {answer_format}, which their prompts ask for, so RL would not"
            " reward them. Set --answer_format to theirs."
        )
    problems.counts.dropped["with too long a response"] += len(too_long)
    problems.counts.dropped["without a usable solution"] += sum(map(len, unusable.values()))
    return problems.subset(kept)


def gradable(held_out: Problems) -> Problems:
    """Imitation needs no gold, but an accuracy does."""
    kinds = held_out.by_kind().items()
    indices = sorted(index for kind, each in kinds if kind.gold_is_value or not kind.task.needs_gold for index in each)
    if not indices:
        raise UserError(
            "--val_size measures accuracy, and the held-out rows state no answer. Name its column with --output_key,"
            " pass a --reward_fn, or remove --val_size."
        )
    if len(indices) < len(held_out):
        log.warning(f"{len(held_out) - len(indices):,} held-out row(s) state no answer, and are not evaluated.")
    return held_out.subset(indices)


def _require_solutions(config: Config, problems: Problems, flag: str) -> None:
    if any(problems.has_solution):
        return
    given = config.data.solution_key
    sought = f"the column {given!r}" if given else f"a column named {' or '.join(SOLUTION_NAMES[:3])}"
    names = dict.fromkeys(name for each in problems.column_names.values() for name in each)
    raise UserError(
        f"{flag} needs worked solutions, and no row has one in {sought}{'' if given else ' or in a closing turn'}."
        f" The columns: {', '.join(repr(name[:40]) for name in islice(names, 20))}. Name theirs with --solution_key."
    )


def _examples(problems: Problems, indices: list[int]) -> str:
    return " and ".join(repr(problems[index].plain_question[:60]) for index in indices[:2])


def _ignores_the_format(response: Trajectory, chat_format: ChatFormat) -> bool:
    prompt = response.prompt
    if not prompt.task.is_rewarded_by_grader or prompt.task.answer_format not in formats_asked_for(prompt.text):
        return False
    return extract_answer(chat_format.decode(response.token_ids), prompt.task.answer_format) is None
