"""What a person sees: notes, the plan, progress bars, a line per step and a closing table."""

import io
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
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
    def on_broken_pipe(self) -> None:
        self.quiet = True  # rich would end the process


def is_logging_step(config: OutputConfig, step: int, total_steps: int) -> bool:
    return step % config.logging_steps == 0 or step == total_steps


def accuracies(metrics: Metrics) -> dict[str, float]:
    """By benchmark; the average is left out where there is only one."""
    found = {key.split("/")[1]: value for key, value in metrics.items() if re.fullmatch("eval/.+/accuracy", key)}
    return {name: value for name, value in found.items() if name != "average" or len(found) > 2}


class Console(logging.Handler):
    """While open, it also shows the package's log records. Only rank 0's is enabled."""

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
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("grpocli").removeHandler(self)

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
        columns = (rich.progress.BarColumn(), rich.progress.MofNCompleteColumn(), rich.progress.TimeElapsedColumn())
        with rich.progress.Progress(
            description, *columns, console=self._rich, transient=True, refresh_per_second=4
        ) as bar:
            task = bar.add_task(description, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)

    def step(self, metrics: Metrics, total_steps: int) -> None:
        """Led by what shows whether the model learns. The loss does not: on policy it is near 0."""
        useful = metrics["dyn/frac_outcome_variation"] + metrics["dyn/frac_process_only"]
        norm = metrics.get("train/policy_grad_norm")
        self.line(
            f"step {metrics['step']:>{len(str(total_steps))}}/{total_steps}"
            f"  reward {metrics['actor/rewards']:.3f}"
            f"  useful groups {useful:4.0%}"
            f"  truncated {metrics['actor/no_eos_count'] / metrics['actor/num_data']:4.0%}"
            f"  grad norm {'-' if norm is None else format(norm, '.3g'):>5}"
            f"  length {metrics['actor/response_tok_len']:.0f}"
            f"  {metrics['perf/step_time']:.1f} s"
        )

    def evaluation(self, metrics: Metrics) -> None:
        scores = "  ".join(f"{name} {accuracy:.1%}" for name, accuracy in accuracies(metrics).items())
        self.line(f"eval at step {metrics['step']}: {scores}", "green")

    def before_and_after(self, history: Sequence[Metrics]) -> None:
        evaluated = [metrics for metrics in history if accuracies(metrics)]
        if len(evaluated) < 2:
            return
        before = accuracies(evaluated[0])
        after = accuracies(evaluated[-1])
        rows = []
        for name, last in after.items():
            if name in before:
                points = 100 * (last - before[name])
                rows.append((name, f"{before[name]:.1%}", f"{last:.1%}", f"{points:+.1f} points"))
        steps = [f"step {metrics['step']}" for metrics in (evaluated[0], evaluated[-1])]
        self.table(rows, ("Accuracy", *steps, "change"))
