"""Weights & Biases, on a thread of its own so that it never holds up training. Nothing else imports wandb."""

import logging
import queue
import shlex
import sys
import threading
from collections.abc import Sequence
from typing import Any

from grpocli.config.sections import OutputConfig
from grpocli.errors import first_line
from grpocli.records import Metrics
from grpocli.redaction import redact
from grpocli.report.console import accuracies, is_logging_step
from grpocli.storage.folder import ClaimedFolder

log = logging.getLogger(__name__)

_SAMPLE_COLUMNS = ["prompt", "response", "answer", "extracted", "reason", "reward", "advantage"]
_FINISH_SECONDS = 150  # wandb gives its start 90, and a short run may end within those


def _mode(wandb: Any) -> str:
    """The one in wandb's own settings. Without a key it is offline, since going online would prompt for one."""
    from wandb.sdk.lib import wbauth

    settings = wandb.setup().settings
    if settings.mode not in ("online", "shared", "run"):
        return settings.mode
    has_key = settings.api_key or wbauth.authenticate_session(host=settings.base_url, source="grpo-train", prompt=False)
    return settings.mode if has_key else "offline"


class WandbLog:
    """Sends metrics and samples to wandb."""

    def __init__(self, config: OutputConfig, claim: ClaimedFolder) -> None:
        self._config, self._total_steps, folder = config, claim.record["total_steps"], claim.path
        flags = claim.record["flags"]
        self._settings = {
            "id": claim.record["wandb_id"],
            "entity": flags["wb_org"],
            "project": flags["wb_project"],
            "group": flags["wb_group"],
            "name": flags["wb_run_name"] or folder.name,
            "dir": str(folder),
            "config": flags,
        }
        self._folder = folder
        self._marker = folder / "wandb" / "last_step"
        self._queue: queue.SimpleQueue[tuple[Metrics, Sequence[dict[str, Any]]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True, name="wandb")
        self._thread.start()

    def log(self, metrics: Metrics, samples: Sequence[dict[str, Any]]) -> None:
        is_due = accuracies(metrics) or is_logging_step(self._config, int(metrics["step"]), self._total_steps)
        if is_due and self._thread.is_alive():
            self._queue.put((metrics, samples))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(_FINISH_SECONDS)
        if self._thread.is_alive():
            log.warning(f"wandb is still uploading. To finish later: {self._sync_command()}")

    def _sync_command(self) -> str:
        """wandb skips a run that began online unless it is told otherwise."""
        return f"wandb sync --include-online {shlex.quote(str(self._folder / 'wandb'))}/*run-*"

    def _serve(self) -> None:
        try:
            import wandb

            run = self._start(wandb)
            # Steps after the last checkpoint are run again on resuming, but must be sent only once.
            sent = int(self._marker.read_text() or -1) if self._marker.exists() else -1
            self._marker.parent.mkdir(exist_ok=True)
            while (item := self._queue.get()) is not None:
                metrics, samples = item
                if (step := int(metrics["step"])) > sent:
                    rows = [[_cell(sample[column]) for column in _SAMPLE_COLUMNS] for sample in samples]
                    table = {"samples": wandb.Table(columns=_SAMPLE_COLUMNS, data=rows)} if rows else {}
                    run.log(metrics | table, step=step, commit=True)
                    self._marker.write_text(str(step))
            run.finish()
            wandb.teardown()
        except Exception as error:  # whatever wandb does, training goes on
            log.warning(f"wandb stopped ({first_line(error)}). Training goes on, and metrics.jsonl has every step.")

    def _start(self, wandb: Any) -> Any:
        settings = wandb.Settings(console="off", silent=True)
        sys.argv[:] = map(redact, sys.argv)  # wandb stores the command line
        try:
            if (mode := _mode(wandb)) not in ("offline", "dryrun"):
                run = wandb.init(**self._settings, mode=mode, resume="allow", settings=settings)
                log.info(f"wandb: {run.url or mode}")
                return run
        except wandb.Error as error:
            log.warning(f"wandb cannot log online ({first_line(error)}).")
            wandb.teardown()
        log.info(f"wandb logs offline. To upload later: {self._sync_command()}")
        return wandb.init(**self._settings, mode="offline", settings=settings)


def _cell(value: Any) -> Any:
    """A column must hold one type."""
    return " | ".join(value) if isinstance(value, list) else "" if value is None else value
