"""TensorBoard's events. Nothing else imports tensorboard."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpocli.records import Metrics


class TensorBoardLog:
    """A sink for TensorBoard. A restarted run writes its `history` afresh, without the steps that it will redo."""

    def __init__(self, folder: Path, history: Sequence[Metrics]) -> None:
        self._folder, self._unwritten = folder, list(history)
        self._writer: Any = None

    def log(self, metrics: Metrics, samples: Sequence[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._unwritten.append(metrics)
        if self._writer is None:
            for stale in self._folder.glob("events.out.tfevents.*"):
                stale.unlink()
            self._writer = EventFileWriter(str(self._folder.absolute()))
        for row in self._unwritten:
            values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "step"]
            self._writer.add_event(Event(wall_time=time.time(), step=int(row["step"]), summary={"value": values}))
        self._unwritten.clear()
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
