"""Run the checks in turn on every rank, and print a verdict and a figure for each."""

import gc
import io
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from grpocli.checkup import gradients, load, machine, runs
from grpocli.checkup.bench import Bench, Finding, Verdict
from grpocli.cluster.devices import has_native_bf16
from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.hardware import settle
from grpocli.config.notes import notes
from grpocli.errors import Interrupted, Stop, UserError, first_line
from grpocli.report.console import Console

_SECONDS_TO_FAIL_TOGETHER = 20


@dataclass(frozen=True)
class Check:
    """A function that tests the machine, and the titles of its findings."""

    titles: tuple[str, ...]
    run: Callable[[Bench], Finding | Iterable[Finding]]  # one finding for each title
    is_needed_later: bool = False


CHECKS = (
    Check(("Versions",), machine.versions),
    Check(("Driver",), machine.driver),
    Check(("Collectives",), machine.collectives),
    Check(("Shared folder",), machine.shared_folder, is_needed_later=True),
    Check(("Python sandbox",), machine.sandbox),
    Check(("Gradients, plain",), gradients.plain_gradients),
    Check(("Gradients, flash",), gradients.flash_gradients),
    Check(("Gradients, compiled",), gradients.compiled_gradients),
    Check(("Save and resume",), runs.save_and_resume),
    Check(("Sampler agreement", "Freed by sleep"), runs.sampling),
    Check(("Learner speed", "Memory estimate"), load.learner_under_load),
)


def check_cluster(config: Config, world: World, stop: Callable[[], bool] = lambda: False) -> int:
    """A collective. Returns the exit status."""
    config = settle(config, world.device.type, world.size, native_bf16=has_native_bf16(world.device.type))
    console = Console(enabled=world.is_main)
    verdicts = []
    started = time.monotonic()
    transformers.logging.disable_progress_bar()
    for note in notes(config):
        console.line(f"Note: {note}", "dim")
    console.line(f"Checking {world.size} × {world.device.type} in {config.dtype_name}.")
    with _scratch_folder(config, world) as folder:
        for title, finding, remarks in _findings(Bench(config, world, folder), stop):
            verdicts.append(finding.verdict)
            style = {Verdict.PASS: "green", Verdict.FAIL: "bold red", Verdict.SKIPPED: "dim"}[finding.verdict]
            console.line(f"{finding.verdict:<9}{title:<21}{finding.figure}", style)
            if finding.verdict is not Verdict.PASS:
                for remark in remarks:
                    console.line(f"{'':<30}{remark}", "dim")
    passed, failed, skipped = map(verdicts.count, Verdict)
    console.line(f"Checks: {passed} passed, {failed} failed, {skipped} skipped, in {time.monotonic() - started:.0f} s.")
    return int(failed > 0)


@contextmanager
def _scratch_folder(config: Config, world: World) -> Iterator[Path]:
    """Where runs would go, since that is the file system to test."""
    parent = Path(config.output.save_path).expanduser().absolute()

    def make() -> str:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            return tempfile.mkdtemp(prefix="check_cluster_", dir=parent)
        except OSError as error:
            raise UserError(f"Cannot write under {parent} ({error}). Choose another --save_path.") from error

    folder = Path(world.on_main(make))
    try:
        yield folder
    finally:
        if world.is_main:
            shutil.rmtree(folder)


def _findings(bench: Bench, stop: Callable[[], bool]) -> Iterator[tuple[str, Finding, list[str]]]:
    """Each title, its finding, and the notes that would explain a failure."""
    blocker = None
    for check in CHECKS:
        if bench.world.any(stop()):
            raise Interrupted("Stopped by a signal.")
        if blocker:
            yield from ((title, Finding.skipped(f"needs: {blocker}"), []) for title in check.titles)
            continue
        with redirect_stdout(io.StringIO()) as output, Console(enabled=True):
            findings = _attempt(check, bench)
        lines = dict.fromkeys(output.getvalue().splitlines())
        remarks = [line for line in lines if line.startswith(("Note: The ", "Warning"))]
        yield from ((title, finding, remarks) for title, finding in zip(check.titles, findings, strict=True))
        if check.is_needed_later and findings[0].verdict is Verdict.FAIL:
            blocker = check.titles[0].lower()
        gc.collect()
        torch.cuda.empty_cache()


def _attempt(check: Check, bench: Bench) -> list[Finding]:
    findings: list[Finding] = []
    try:
        found = check.run(bench)
        findings.extend([found] if isinstance(found, Finding) else found)
    except Exception as error:
        if not _all_ranks_failed(check, bench.world):
            error.add_note(f"In the check: {check.titles[len(findings)]}")
            raise
        findings.append(Finding.of(False, str(error) if isinstance(error, Stop) else first_line(error)))
    return findings + [Finding.skipped("needs the check above")] * (len(check.titles) - len(findings))


def _all_ranks_failed(check: Check, world: World) -> bool:
    """If not, the others are waiting in a collective, and only ending the job frees them."""
    key = f"grpocli/failed/{check.titles[0]}"
    deadline = time.monotonic() + _SECONDS_TO_FAIL_TOGETHER
    world.store.add(key, 1)
    while world.store.add(key, 0) < world.size and time.monotonic() < deadline:
        time.sleep(0.1)
    return world.store.add(key, 0) >= world.size
