"""TensorBoard's events. Nothing else imports tensorboard."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpocli.records import Metrics


class TensorBoardLog:
    """They mirror `history`, and are written afresh when a run restarts, so no step is ever there twice."""

    def __init__(self, folder: Path, history: Sequence[Metrics]) -> None:
        self._folder, self._history = folder, history
        self._writer: Any = None
        self._rows_written = 0
        self._names_in_last_row: set[str] = set()  # which may yet gain an evaluation

    def log(self, metrics: Metrics, samples: Sequence[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        if self._writer is None:
            for stale in self._folder.glob("events.out.tfevents.*"):
                stale.unlink()
            self._writer = EventFileWriter(str(self._folder.absolute()))
        for index in range(max(0, self._rows_written - 1), len(self._history)):
            row = self._history[index]
            written = self._names_in_last_row if index < self._rows_written else set()
            values = [{"tag": name, "simple_value": row[name]} for name in row.keys() - written - {"step"}]
            if values:
                self._writer.add_event(Event(wall_time=time.time(), step=int(row["step"]), summary={"value": values}))
            self._names_in_last_row = set(row)
        self._rows_written = len(self._history)
        self._writer.flush()

    def close(self) -> None:
        self.log({}, [])
        self._writer.close()
