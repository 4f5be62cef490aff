"""Load the training prompts and the benchmarks that the flags name."""

import logging
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

from grpocli.config.config import Config
from grpocli.config.identity import same_path
from grpocli.config.presets import ENV_SOURCE
from grpocli.config.sections import DataConfig
from grpocli.config.values import comma_list, row_limits, source_list
from grpocli.errors import UserError
from grpocli.prompts.arrow import HubDatasets
from grpocli.prompts.columns import (
    ANSWER_NAMES,
    ENV_QUESTION,
    QUESTION_NAMES,
    ColumnSpec,
    Row,
    RowOfFile,
    fold,
    folders_of,
)
from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.naming import metric_safe, name_of_benchmark, name_of_file
from grpocli.prompts.problem import Source
from grpocli.prompts.problems import Limits, Problems
from grpocli.prompts.row_source import RowRules, RowSource
from grpocli.prompts.seed_source import SEEDS, Episodes, Opener, SeedSource
from grpocli.prompts.solutions import Use
from grpocli.prompts.sources import GENERATED, Reading, open_source, stem
from grpocli.prompts.tasks import TaskResolver
from grpocli.prompts.textfiles import NumberedRows
from grpocli.task import SourceName

log = logging.getLogger(__name__)

# One split. It becomes a source once it has its name in messages, its name in metrics and flags, and a limit on rows.
_Split = Callable[[str, SourceName, int | None], Source]


@dataclass(frozen=True)
class DataLoader:
    """Loads a run's training problems and benchmarks."""

    config: Config
    encoder: PromptEncoder
    tasks: TaskResolver
    hub: HubDatasets
    opener: Opener | None = None  # under --env

    def training(self, room: int) -> Problems:
        """`room` is what the context leaves for a prompt; `longest` is exact if it exceeds that."""
        data = self.config.data
        limits = Limits(data.prompt_max_length, exact_above=min(room, data.prompt_max_length), dedup=data.dedup)
        problems = Problems(self._training_sources(), self.encoder, limits, keeps_columns=self._keeps_columns)
        _require_prompt_columns(data, problems)
        _require_named_columns(self._training_rules, problems.sources)
        fix = "They are dropped" if data.drop_unreliable_golds else "--drop_unreliable_golds leaves them out"
        _report_unreliable_golds("Training data", problems.counts.unreliable_golds, fix)
        if not problems:
            is_overlong = problems.counts.dropped["overlong"]
            fix = "Raise --prompt_max_length" if is_overlong else "Mend them, or check --input_key and --output_key"
            raise UserError(f"No usable training rows: {problems.summary()}. {fix}.")
        if len(set(problems.keys)) < 0.9 * len(problems) and not self.opener:
            log.info("Many questions repeat; --dedup keeps the first of each.")
        return problems

    def benchmarks(self) -> dict[str, Problems]:
        flags, names = self.config.evaluation, self._question_names
        rules = RowRules(
            self.config.data,
            self.config.reward,
            ColumnSpec("Name the question's with --eval_input_key.", flags.eval_input_key, names, may_fall_back=True),
            ColumnSpec(
                "Name the answer's with --eval_output_key.", flags.eval_output_key, ANSWER_NAMES, may_fall_back=True
            ),
            self.tasks.benchmark_needs_gold,
            self.tasks.for_benchmark,
            self.encoder.pictures,
            self._keeps_columns,
        )
        benchmarks = {}
        for called, split in _selected_splits(self.config, partial(self._open, rules=rules)).items():
            name = called.name
            benchmarks[name] = self.benchmark_of(split(f"Benchmark {name}", called, flags.max_eval))
            if not benchmarks[name]:
                raise UserError(f"Benchmark {name} has no usable rows. Check --eval_input_key and --eval_output_key.")
        affected = {name: golds for name, rows in benchmarks.items() if (golds := rows.counts.unreliable_golds)}
        _report_unreliable_golds(
            f"Benchmark {', '.join(affected)}", [*chain(*affected.values())], "Evaluation keeps them"
        )
        return benchmarks

    def benchmark_of(self, source: Source) -> Problems:
        return Problems([source], self.encoder, Limits(), keeps_columns=self._keeps_columns, is_held_out=True)

    @property
    def _training_rules(self) -> RowRules:
        data = self.config.data
        is_mixture = len(source_list(data.prompt_data)) > 1  # a flag may then name a column of only some sources
        return RowRules(
            data,
            self.config.reward,
            ColumnSpec("Name the question's with --input_key.", data.input_key, self._question_names, is_mixture),
            ColumnSpec("Name the answer's with --output_key.", data.output_key, ANSWER_NAMES, is_mixture),
            self.tasks.needs_gold,
            self.tasks.for_training,
            self.encoder.pictures,
            self._keeps_columns,
            data.drop_unreliable_golds,
            Use.of(self.config),
        )

    def _training_sources(self) -> Iterator[Source]:
        data, rules = self.config.data, self._training_rules
        sources = source_list(data.prompt_data)
        for source, limit in zip(sources, row_limits(data, len(sources)), strict=True):
            split = _training_split(source, self._open(source, rules), data.train_split)
            yield split(source, name_of_file(source, sources), limit)

    def _open(self, source: str, rules: RowRules) -> dict[str, _Split]:
        if source == ENV_SOURCE and self.opener:
            return {split: partial(self._seed_source, split, rules) for split in SEEDS}
        splits = open_source(source, Reading(rules.question, rules.answer, self.config.data.encoding, self.hub))
        return {split: partial(self._row_source, rows, rules) for split, rows in splits.items()}

    def _seed_source(self, split: str, rules: RowRules, name: str, called: SourceName, limit: int | None) -> Source:
        return SeedSource(name, called, self._episodes, split, limit, rules.resolve)

    def _row_source(
        self, rows: NumberedRows, rules: RowRules, name: str, called: SourceName, limit: int | None
    ) -> Source:
        if opener := self.opener:
            rows = ((number, RowOfFile(opener(row, _seed_of(row, number)), folders_of(row))) for number, row in rows)
        return RowSource(name, called, rows, limit, rules)

    @cached_property
    def _episodes(self) -> Episodes:
        """Questions stay held out also while evaluation is off, since it may be turned on or done later."""
        assert self.opener is not None
        config = self.config
        holds_out = not config.data.val_size or ENV_SOURCE in source_list(config.evaluation.eval_data)
        return Episodes(self.opener, holds_out=holds_out)

    @property
    def _keeps_columns(self) -> bool:
        reward = self.config.reward
        return bool(reward.reward_fn or reward.process_reward or reward.env)

    @property
    def _question_names(self) -> tuple[str, ...]:
        return (ENV_QUESTION, *QUESTION_NAMES) if self.opener else QUESTION_NAMES


def _seed_of(row: Row, number: int) -> int:
    """Rows of different files get different seeds, also where their numbers are the same."""
    return zlib.crc32(f"{number} {row!a}".encode()) >> 1


def _require_prompt_columns(config: DataConfig, problems: Problems) -> None:
    present = {fold(name) for names in problems.column_names.values() for name in names}
    for flag, name in (("--system_key", config.system_key), ("--instruction_key", config.instruction_key)):
        if name and problems and not {fold(name), fold(name.partition(".")[0])} & present:
            raise UserError(f"No training source has the column {name!r}. Correct or remove {flag}.")


def _require_named_columns(rules: RowRules, sources: Sequence[Source]) -> None:
    """A source that lacks a column that a flag names has used a usual one, but they cannot all lack it."""
    read = [(each.name, paths) for each in sources if isinstance(each, RowSource) for paths in each.columns_read]
    for place, (flag, spec) in enumerate((("--input_key", rules.question), ("--output_key", rules.answer))):
        others = [(name, paths[place]) for name, paths in read if not spec.is_given(paths[place])]
        if spec.given is None or not others:
            continue
        if len(others) == len(read):
            raise UserError(f"No training source has the column {spec.given!r}. Correct or remove {flag}.")
        if instead := dict.fromkeys(f"{'.'.join(path)!r} in {name}" for name, path in others if path):
            log.info(f"Where {flag} {spec.given} is absent or empty, a usual column is read: {', '.join(instead)}.")


def _report_unreliable_golds(data: str, golds: Sequence[str], fix: str) -> None:
    if golds:
        examples = ", ".join(repr(gold[:80]) for gold in golds[:3])
        log.warning(f"{data}: {len(golds):,} gold(s) would match only their very words, such as {examples}. {fix}.")


def _training_split(source: str, splits: Mapping[str, _Split], wanted: str) -> _Split:
    if wanted in splits:
        return splits[wanted]
    if len(splits) == 1 and wanted == "train":
        ((name, rows),) = splits.items()
        if name:
            log.warning(f"{source} has no 'train' split; training on its only one, {name!r}.")
        return rows
    present = f"Choose among {', '.join(splits)} with" if any(splits) else "It has no splits, so remove"
    raise UserError(f"{source} has no split {wanted!r}. {present} --train_split.")


def _selected_splits(config: Config, open_splits: Callable[[str], dict[str, _Split]]) -> dict[SourceName, _Split]:
    sources, test_split = source_list(config.evaluation.eval_data), config.evaluation.test_split
    wanted = None if test_split == "all" else comma_list(test_split)
    selected, available = {}, []
    for source in sources:
        splits = open_splits(source)
        is_trained_on = any(same_path(source, each) for each in source_list(config.data.prompt_data))
        if source in (*GENERATED, ENV_SOURCE):
            del splits["train"]
        elif is_trained_on and wanted is None and len(splits) > 1 and not config.mode.export_sft:
            splits.pop(config.data.train_split, None)  # it is a benchmark only if --test_split names it
        for split, rows in splits.items():
            name = metric_safe(split if split and len(sources) == 1 else f"{stem(source)}_{split}".removesuffix("_"))
            if name in available or name == "average":
                raise UserError(f"The benchmark name {name!r} is taken. Rename that file or split in --eval_data.")
            available += [name, split] if len(sources) > 1 else [name]
            if wanted is None or name in wanted or split in wanted:
                selected[name_of_benchmark(name, source)] = rows
    if not selected or not set(wanted or ()) <= set(available):
        raise UserError(
            f"--test_split {test_split}: no such benchmark. Choose among {', '.join(filter(None, available))}."
        )
    return selected
