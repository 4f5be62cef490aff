"""What a person sees: notes, the plan, progress bars, a line per step and a closing table."""

import io
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

import rich.console
import rich.progress
from rich.table import Table
from rich.text import Text

from grpocli.config.sections import OutputConfig
from grpocli.errors import printable
from grpocli.records import Metrics, Progress, no_progress


class _Rich(rich.console.Console):
    """A rich console that falls silent when its reader goes away."""

    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would end the process


class _CountColumn(rich.progress.ProgressColumn):
    """A bar with its count, or nothing for a phase that has no parts to count."""

    def render(self, task: rich.progress.Task) -> rich.console.RenderableType:
        if task.total is None:
            return ""
        row = Table.grid(padding=(0, 1))
        row.add_row(rich.progress.BarColumn().render(task), rich.progress.MofNCompleteColumn().render(task))
        return row


def duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}h{minute:02d}m" if hours else f"{minute}m{second:02d}s"


def with_interval(metrics: Metrics, benchmark: str) -> str:
    """A run from before intervals has none."""
    accuracy, low, high = (metrics.get(f"eval/{benchmark}/accuracy{end}") for end in ("", "_low", "_high"))
    return f"{accuracy:.1%}" + ("" if low is None or high is None else f" ({100 * low:.1f} to {100 * high:.1f})")


def is_logging_step(config: OutputConfig, step: int, total_steps: int) -> bool:
    return step % config.logging_steps == 0 or step == total_steps


def accuracies(metrics: Metrics) -> dict[str, float]:
    """By benchmark; the average is left out where there is only one."""
    found = {key.split("/")[1]: value for key, value in metrics.items() if re.fullmatch("eval/.+/accuracy", key)}
    return {name: value for name, value in found.items() if name != "average" or len(found) > 2}


def _learning(metrics: Metrics) -> str:
    """The part of a step's line that shows whether the model learns. The reward is that of prompts without a hint."""
    if "train/nll" in metrics:
        return f"nll {metrics['train/nll']:.3f}"
    parts = [f"reward {metrics['actor/rewards']:.3f}" if "actor/rewards" in metrics else "reward     -"]
    if "hints/rewards" in metrics:
        parts.append(f"hinted {metrics['hints/rewards']:.3f} at {metrics['hints/share']:.0%}")
    if "train/teacher_kl" in metrics:
        parts.append(f"teacher KL {metrics['train/teacher_kl']:.3f}")
    else:
        parts.append(f"useful groups {metrics['dyn/frac_outcome_variation'] + metrics['dyn/frac_process_only']:4.0%}")
    return "  ".join([*parts, f"truncated {metrics['actor/no_eos_count'] / metrics['actor/num_data']:4.0%}"])


class Console(logging.Handler):
    """The terminal of rank 0. While it is open, it also shows the package's log records."""

    def __init__(self, *, enabled: bool) -> None:
        super().__init__()
        self._rich = _Rich(quiet=not enabled, markup=False, emoji=False, highlight=False)
        self._interactive = enabled and self._rich.is_terminal

    def __enter__(self) -> Self:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        logger = logging.getLogger("grpocli")
        logger.setLevel(logging.INFO)
        logger.addHandler(self)
        logger.propagate = False  # some libraries, such as verl, give the root logger a handler as they are imported
        return self

    def __exit__(self, *_: object) -> None:
        logger = logging.getLogger("grpocli")
        logger.removeHandler(self)
        logger.propagate = True

    def emit(self, record: logging.LogRecord) -> None:
        prefix, style = ("Warning", "yellow") if record.levelno >= logging.WARNING else ("Note", "dim")
        self.line(f"{prefix}: {record.getMessage()}", style)

    def line(self, text: str, style: str = "") -> None:
        self._rich.print(Text(printable(text), style), soft_wrap=True)

    def table(self, rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> None:
        cells = [[printable(cell) for cell in row] for row in rows]
        if self._interactive:
            table = Table(*header, show_header=bool(header), box=None, pad_edge=False)
            for first, *rest in cells:
                table.add_row(Text(first, "bold cyan"), *map(Text, rest))
            self._rich.print(table)
            return
        cells = [list(header), *cells] if header else cells
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        for row in cells:
            self.line("  ".join(map(str.ljust, row, widths)).rstrip())

    @contextmanager
    def progress(self, description: str) -> Iterator[Progress]:
        if not self._interactive:
            yield no_progress
            return
        columns = (rich.progress.SpinnerColumn(), description, _CountColumn(), rich.progress.TimeElapsedColumn())
        with rich.progress.Progress(*columns, console=self._rich, transient=True, refresh_per_second=4) as bar:
            task = bar.add_task(description, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)

    def step(self, metrics: Metrics, total_steps: int, seconds_left: float | None = None) -> None:
        """Led by what shows whether the model learns. The loss does not: on policy it is near 0."""
        norm = metrics.get("train/policy_grad_norm")
        self.line(
            f"step {metrics['step']:>{len(str(total_steps))}}/{total_steps}"
            f"  {_learning(metrics)}"
            f"  grad norm {'-' if norm is None else format(norm, '.3g'):>5}"
            f"  length {metrics['actor/response_tok_len']:.0f}"
            + (f"  turns {metrics['actor/turns']:.1f}" if "actor/turns" in metrics else "")
            + f"  {metrics['perf/step_time']:.1f} s"
            + (f"  {duration(seconds_left)} left" if seconds_left else "")
        )
        self._by_source(metrics, "")

    def evaluation(self, metrics: Metrics) -> None:
        scores = []
        for name in accuracies(metrics):
            truncated = metrics.get(f"eval/{name}/frac_truncated")
            scores.append(
                f"{name} {with_interval(metrics, name)}" + (f", {truncated:.0%} truncated" if truncated else "")
            )
        self.line(f"eval at step {metrics['step']}: {'  '.join(scores)}", "green")
        for name in accuracies(metrics):
            self._by_source(metrics, f"eval/{name}/", heading=f"{name} by source: ")

    def _by_source(self, metrics: Metrics, infix: str, heading: str = "") -> None:
        """Nothing where there is only one source."""
        matches = (re.fullmatch(f"source/([^/]+)/{re.escape(infix)}accuracy", key) for key in metrics)
        if len(parts := sorted(f"{found[1]} {metrics[found[0]]:.0%} correct" for found in matches if found)) > 1:
            self.line(f"  {heading}{', '.join(parts)}", "dim")

    def before_and_after(self, history: Sequence[Metrics], tests: Mapping[str, str] | None = None) -> None:
        """`tests` are the paired tests' results, by benchmark."""
        evaluated = [metrics for metrics in history if accuracies(metrics)]
        if not evaluated:
            return
        first, last = evaluated[0], evaluated[-1]
        most = max((int(key.rpartition("@")[2]) for key in last if key.startswith("eval/average/pass@")), default=1)
        shares = [f"pass@{most}", f"maj@{most}"] * (most > 1)
        before, rows = accuracies(first) if first is not last else {}, []
        for name, after in accuracies(last).items():
            row = [name, with_interval(last, name), *(f"{last[f'eval/{name}/{share}']:.1%}" for share in shares)]
            if name in before and (name != "average" or before.keys() == accuracies(last).keys()):
                change = f"{100 * (after - before[name]):+.1f} points"
                rows.append([name, with_interval(first, name), *row[1:], change, (tests or {}).get(name, "")])
            elif not before:
                rows.append(row)
        if before:
            self.table(
                rows, ("Accuracy", f"step {first['step']}", f"step {last['step']}", *shares, "change", "paired test")
            )
        elif shares:
            self.table(rows, ("Accuracy", f"step {last['step']}", *shares))
