"""`--compare`: one table and one page for the runs of a study."""

import glob
import logging
import os
from pathlib import Path

from grpocli.config.config import Config
from grpocli.config.notes import notes
from grpocli.config.runs import StoredRun, stored_run
from grpocli.config.values import source_list
from grpocli.errors import UserError
from grpocli.report.charts import templates
from grpocli.report.console import Console
from grpocli.report.study import Result, arms_of, csv_text, curves, summary_table
from grpocli.storage.attempts import read_metrics
from grpocli.storage.files import write_text

log = logging.getLogger(__name__)

_CAPTION = "Mean ± standard deviation over seeds. Bands span the seeds."


def compare(config: Config) -> int:
    with Console(enabled=True) as console:
        for note in notes(config):
            log.info(note)
        arms = arms_of(_results(config.mode.compare or ""))
        for arm in arms:
            seeds = [result.run.record["seed"] for result in arm.results]
            if len(set(seeds)) < len(seeds):
                log.warning(f"Runs of '{arm.label}' share a seed, so their spread is too small.")
            shared = arm.shared_benchmarks(arms[0])
            if arm is not arms[0] and {*arm.benchmarks, *arms[0].benchmarks} != set(shared):
                averaged = ", ".join(arm.averaged_with(arms[0]))
                outcome = f"its difference is only on {averaged}" if shared else "it has no difference"
                log.warning(f"'{arm.label}' was evaluated on other problems than the first row, so {outcome}.")
        header, *rows = table = summary_table(arms)
        console.table(rows, header)
        members = {arm.flags: [str(result.run.path) for result in arm.results] for arm in arms}
        template = templates().get_template("compare.html")
        page = template.render(title="Comparison", caption=_CAPTION, rows=table, charts=curves(arms), members=members)
        path = _page_path(config.mode.compare_out)
        write_text(path, page)
        write_text(path.with_suffix(".csv"), csv_text(arms))
        console.line(f"Mean ± standard deviation over seeds. Curves: {path}, with the table in {path.stem}.csv")
    return 0


def _page_path(name: str) -> Path:
    """An earlier comparison is replaced, but never a table of the user's own that has the same name."""
    path = Path(name).expanduser().absolute()
    path = path / "compare.html" if path.is_dir() or name.endswith("/") else path
    path = path if path.suffix in (".html", ".htm") else path.with_name(path.name.removesuffix(".csv") + ".html")
    table = path.with_suffix(".csv")
    if table.exists() and not table.read_bytes().startswith(csv_text([]).rstrip().encode()):
        raise UserError(f"{table} is no earlier comparison, and would be overwritten. Choose another --compare_out.")
    return path


def _results(patterns: str) -> list[Result]:
    runs = {run.path.resolve(): run for pattern in source_list(patterns) for run in _runs(pattern)}
    results = []
    for run in runs.values():
        history, _ = read_metrics(run.path)
        if history and not run.flags["dry_run"]:
            results.append(Result.of(run, history))
        else:
            log.warning(f"{run.path} is left out: it has no results.")
    if not results:
        raise UserError(f"--compare {patterns}: no run there has results yet. Name run folders, as in 'runs/*'.")
    return results


def _runs(pattern: str) -> list[StoredRun]:
    """A folder that is no run stands for the runs in it."""
    expanded = os.path.expanduser(pattern)
    paths = [expanded] if os.path.exists(expanded) else sorted(glob.glob(expanded))
    runs = []
    for path in map(Path, paths):
        candidates = [path] if stored_run(path) or not path.is_dir() else sorted(path.iterdir())
        runs += [run for run in map(stored_run, candidates) if run]
    if not runs:
        raise UserError(f"--compare: {pattern} holds no run folder. Check the path, and quote a glob.")
    return runs
