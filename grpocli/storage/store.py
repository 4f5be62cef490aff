"""What is saved when, and how a run's parts go into a checkpoint and come back."""

import copy
import json
import logging
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.errors import RunError
from grpocli.learner.learner import Learner
from grpocli.model.state_dict_adapter import NamedTensors
from grpocli.prompts.chat_format import ChatFormat
from grpocli.records import HoldsArrays, Stateful
from grpocli.rollout.in_flight import GROUPS, PROMPT_DIGESTS
from grpocli.storage.best import BEST_MODEL, RECORD, Best, is_new_best
from grpocli.storage.checkpoint import is_rolling, write_checkpoint
from grpocli.storage.export import export_model
from grpocli.storage.files import prune, remove, step_folders, step_name
from grpocli.storage.folder import ClaimedFolder

log = logging.getLogger(__name__)


class RunStore:
    """Saves the last whole step, and nothing twice. Methods that save or restore are collectives.

    With the seed, the `parts` fix all that follows: every random stream derives from the seed and their counters.
    """

    def __init__(
        self,
        config: Config,
        claim: ClaimedFolder,
        learner: Learner,
        parts: Sequence[Stateful],
        large_parts: Sequence[HoldsArrays],
        chat_format: ChatFormat,
        model_files: dict[str, str],
        world: World,
    ) -> None:
        """`model_files` are the names and texts of those that differ from the starting model's."""
        self._model_files = model_files
        self._config, self._claim, self._learner, self._parts = config.output, claim, learner, parts
        self._chat_format, self._world, self._large_parts = chat_format, world, large_parts
        self._prunes_models = "max_save_num" in config.given
        self._whole_step: dict[str, Any] = {}
        self._updates_begun = 0
        self._checkpointed_at = self._stepped_at = time.monotonic()
        self._step_seconds = 0.0

    @property
    def step(self) -> int:
        """The last whole one."""
        return self._whole_step["state"]["step"]

    @property
    def holds_whole_step(self) -> bool:
        """False from a step's first update until its end, when the weights belong to neither step."""
        return self._learner.updates_begun == self._updates_begun

    def restore(self) -> None:
        if checkpoint := self._claim.checkpoint:
            self._learner.load_state_dict(checkpoint.manifest, checkpoint.tensor)
            state, arrays = checkpoint.manifest["state"], checkpoint.arrays()
            if self._claim.has_new_data:  # the position, the history and what is in flight all belong to the old data
                state, arrays = state | {"prompts_drawn": 0}, {}
            if not self._claim.has_same_prompts:
                arrays = {PROMPT_DIGESTS: np.zeros(len(arrays.get(GROUPS, ())), np.uint64)} | arrays
            for part in self._parts:
                part.load_state_dict(state)
            for large_part in self._large_parts:
                large_part.load_state_arrays(arrays)
        self.mark_whole_step()

    def mark_whole_step(self) -> None:
        """Call when every part has finished the same step."""
        state = {name: value for part in self._parts for name, value in part.state_dict().items()}
        self._whole_step = copy.deepcopy({"state": state, **self._learner.state_dict()})
        self._updates_begun = self._learner.updates_begun
        self._step_seconds = time.monotonic() - self._stepped_at
        self._stepped_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        every = self._config.save_steps
        return every > 0 and step % every == 0 and step >= max(1, self._config.save_from)

    def rolling_is_due(self) -> bool:
        """Whether the newest checkpoint would be too old by the end of another step. A collective."""
        limit = 60 * self._config.checkpoint_minutes
        age = time.monotonic() - self._checkpointed_at
        return limit > 0 and self._world.any(age + self._step_seconds >= limit)

    def save_as_asked(self, *, last: bool) -> None:
        """The model, then a checkpoint if asked for. The last step keeps one, so that the run can go on."""
        self.save_model()
        # Without one, a run that was resumed would resume in the past.
        if self._config.save_ckpt or (last and self._claim.checkpoint and not self._config.checkpoint_minutes):
            self.save_checkpoint()
        elif last and self._config.checkpoint_minutes:
            self.save_rolling_checkpoint()

    def save_model(self) -> None:
        path = self.model_path(self.step)
        if not self._world.on_main(path.exists):
            self._export(path, {})
        self._prune(path.parent, self._config.max_save_num if self._prunes_models else None)

    def save_if_best(self, metric: str, value: float) -> None:
        best = Best(self.step, metric, value)
        if self._world.on_main(lambda: is_new_best(self._claim.path, best)):
            self._export(self._claim.path / BEST_MODEL, {RECORD: json.dumps(best._asdict())})

    def _export(self, path: Path, further_files: dict[str, str]) -> None:
        models = self._learner.models
        export_model(
            path, models.weights, models.adapters, self._chat_format, self._world, self._model_files | further_files
        )

    def save_checkpoint(self) -> None:
        self._write_checkpoint(rolling=False)
        path = self.checkpoint_path(self.step)
        if not self._world.on_main(lambda: is_rolling(path)):  # this step may have had one already
            self._prune(path.parent, self._config.max_save_num)

    def save_rolling_checkpoint(self) -> None:
        """Nobody asked for it, so it displaces only its own kind, and a failure ends nothing."""
        try:
            self._write_checkpoint(rolling=True)
        except RunError as failure:
            log.warning(f"There is no rolling checkpoint of step {self.step}. {failure}")
            self._checkpointed_at = time.monotonic()

    def drop_rolling_checkpoints(self) -> None:
        """Those before the last whole step."""

        def drop() -> None:
            for step, path in step_folders(self._claim.path / "checkpoints").items():
                if step < self.step and is_rolling(path):
                    remove(path)

        self._world.on_main(drop)

    def rehearse(self) -> None:
        """Gather what a model and a checkpoint hold, for the memory that this takes, and write nothing."""
        models = self._learner.models
        for _ in self._beating(chain(models.weights.checkpoint_tensors(), models.state_tensors())):
            pass

    def model_path(self, step: int) -> Path:
        return self._claim.path / "saved_models" / step_name(step)

    def checkpoint_path(self, step: int) -> Path:
        return self._claim.path / "checkpoints" / step_name(step)

    def _write_checkpoint(self, *, rolling: bool) -> None:
        path = self.checkpoint_path(self.step)
        if not self._world.on_main(path.exists):
            contents = {**self._whole_step, "run": self._claim.record, "rolling": rolling}
            arrays = {name: each for part in self._large_parts for name, each in part.state_arrays().items()}
            write_checkpoint(path, self._beating(self._learner.models.state_tensors()), contents, self._world, arrays)
        self._checkpointed_at = time.monotonic()
        self.drop_rolling_checkpoints()

    def _beating(self, tensors: NamedTensors) -> Iterator[Any]:
        for named in tensors:
            self._world.heartbeat.beat()
            yield named

    def _prune(self, parent: Path, max_count: int | None) -> None:
        self._world.on_main(lambda: prune(parent, self.step, max_count, self._config.max_save_mem))
