"""Load the training prompts and the benchmarks that the flags name."""

import logging
import re
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from grpocli.config.config import Config
from grpocli.config.sections import DataConfig, EvalConfig
from grpocli.config.values import comma_list, row_limits, source_list
from grpocli.errors import UserError
from grpocli.prompts.arrow import HubDatasets
from grpocli.prompts.columns import ANSWER_NAMES, ENV_QUESTION, QUESTION_NAMES, ColumnSpec, Row, fold
from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.problems import Problems, RowRules
from grpocli.prompts.sources import GENERATED, Reading, open_source, stem
from grpocli.prompts.textfiles import NumberedRows

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataLoader:
    """Loads a run's training prompts and benchmarks."""

    config: Config
    encoder: PromptEncoder
    needs_answer: bool
    keeps_columns: bool  # only plug-ins read them
    hub: HubDatasets
    with_question: Callable[[Row, int], Row] | None = None  # under --env; it also takes a seed for the row

    def training(self, room: int) -> Problems:
        """`room` is what the context leaves for a prompt; `longest` is exact if it exceeds that."""
        data = self.config.data
        rules = RowRules(
            ColumnSpec("Name the question's with --input_key.", data.input_key, self._question_names),
            ColumnSpec("Name the answer's with --output_key.", data.output_key, ANSWER_NAMES),
            self.needs_answer,
            self.keeps_columns,
            max_tokens=data.prompt_max_length,
            exact_above=min(room, data.prompt_max_length),
            dedup=data.dedup,
            drops_unreliable_golds=data.drop_unreliable_golds or (False if self.needs_answer else None),
            reads_all_parts=self.config.pins.prompt_rules > 1,
        )
        problems = Problems(self.encoder, rules)
        sources = source_list(data.prompt_data)
        for source, limit in zip(sources, row_limits(data, len(sources)), strict=True):
            problems.add(source, _training_split(source, self._open(source, rules), data.train_split), limit)
        _require_prompt_columns(data, problems)
        fix = "They are dropped" if data.drop_unreliable_golds else "--drop_unreliable_golds leaves them out"
        _report_unreliable_golds("Training data", problems.counts.unreliable_golds, fix)
        if not problems:
            fix = "Raise --prompt_max_length" if problems.counts.overlong else "Check --input_key and --output_key"
            raise UserError(f"No usable training rows: {problems.summary()}. {fix}.")
        if len(problems.question_digests) < 0.9 * len(problems) and not self.with_question:
            log.info("Many questions repeat; --dedup keeps the first of each.")
        return problems

    def benchmarks(self) -> dict[str, Problems]:
        flags, rules = self.config.evaluation, self._benchmark_rules
        benchmarks = {}
        for name, rows in _selected_splits(flags, partial(self._open, rules=rules)).items():
            benchmarks[name] = problems = Problems(self.encoder, rules)
            problems.add(f"Benchmark {name}", rows, flags.max_eval)
            if not problems:
                raise UserError(f"Benchmark {name} has no usable rows. Check --eval_input_key and --eval_output_key.")
        affected = {name: golds for name, rows in benchmarks.items() if (golds := rows.counts.unreliable_golds)}
        _report_unreliable_golds(
            f"Benchmark {', '.join(affected)}", [*chain(*affected.values())], "Evaluation keeps them"
        )
        return benchmarks

    def restore(self, rows: Iterable[Row]) -> Problems:
        """A benchmark from what `Problems.as_read` gave. A problem without a gold stays, as it did in that run."""
        problems = Problems(self.encoder, replace(self._benchmark_rules, needs_answer=False))
        problems.restore(rows)
        return problems

    @property
    def _benchmark_rules(self) -> RowRules:
        flags = self.config.evaluation
        return RowRules(
            ColumnSpec("Name the question's with --eval_input_key.", flags.eval_input_key, self._question_names, True),
            ColumnSpec("Name the answer's with --eval_output_key.", flags.eval_output_key, ANSWER_NAMES, True),
            self.needs_answer,
            self.keeps_columns,
            max_tokens=None,
            drops_unreliable_golds=False if self.needs_answer else None,
            exact_above=0,
        )

    def _open(self, source: str, rules: RowRules) -> dict[str, NumberedRows]:
        splits = open_source(source, Reading(rules.question, rules.answer, self.config.data.encoding, self.hub))
        if (ask := self.with_question) is None:
            return splits
        return {
            name: ((number, ask(row, _seed_of(row, number))) for number, row in rows) for name, rows in splits.items()
        }

    @property
    def _question_names(self) -> tuple[str, ...]:
        return (ENV_QUESTION, *QUESTION_NAMES) if self.with_question else QUESTION_NAMES


def _seed_of(row: Row, number: int) -> int:
    """Rows of different files get different seeds, also where their numbers are the same."""
    return zlib.crc32(f"{number} {row!a}".encode()) >> 1


def _require_prompt_columns(config: DataConfig, problems: Problems) -> None:
    present = set(map(fold, problems.column_names))
    for flag, name in (("--system_key", config.system_key), ("--instruction_key", config.instruction_key)):
        if name and problems and not {fold(name), fold(name.partition(".")[0])} & present:
            raise UserError(f"No training source has the column {name!r}. Correct or remove {flag}.")


def _report_unreliable_golds(data: str, golds: Sequence[str], fix: str) -> None:
    if golds:
        examples = ", ".join(repr(gold[:80]) for gold in golds[:3])
        log.warning(f"{data}: {len(golds):,} gold(s) would match only their very words, such as {examples}. {fix}.")


def source_names(sources: Sequence[str]) -> dict[str, str]:
    """For metrics: each one's file name, or all of its path where two have the same."""
    stems = {source: stem(source) for source in sources}
    is_clear = len(set(stems.values())) == len(stems)
    return {source: _metric_safe(name if is_clear else source) for source, name in stems.items()}


def _metric_safe(name: str) -> str:
    """It becomes part of metric names, and of file names."""
    return re.sub(r"[^\w.@+-]+", "_", name)


def _training_split(source: str, splits: Mapping[str, NumberedRows], wanted: str) -> NumberedRows:
    if wanted in splits:
        return splits[wanted]
    if len(splits) == 1 and wanted == "train":
        ((name, rows),) = splits.items()
        if name:
            log.warning(f"{source} has no 'train' split; training on its only one, {name!r}.")
        return rows
    present = f"Choose among {', '.join(splits)} with" if any(splits) else "It has no splits, so remove"
    raise UserError(f"{source} has no split {wanted!r}. {present} --train_split.")


def _selected_splits(config: EvalConfig, opener: Callable[[str], dict[str, NumberedRows]]) -> dict[str, NumberedRows]:
    sources = source_list(config.eval_data)
    wanted = None if config.test_split == "all" else comma_list(config.test_split)
    selected, available = {}, []
    for source in sources:
        splits = opener(source)
        if source in GENERATED:
            del splits["train"]
        for split, rows in splits.items():
            name = split if split and len(sources) == 1 else f"{stem(source)}_{split}".removesuffix("_")
            name = _metric_safe(name)
            if name in available or name == "average":
                raise UserError(f"The benchmark name {name!r} is taken. Rename that file or split in --eval_data.")
            available += [name, split] if len(sources) > 1 else [name]
            if wanted is None or name in wanted or split in wanted:
                selected[name] = rows
    if not selected or not set(wanted or ()) <= set(available):
        raise UserError(
            f"--test_split {config.test_split}: no such benchmark. Choose among {', '.join(filter(None, available))}."
        )
    return selected
