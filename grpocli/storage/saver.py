"""What is saved when, and how a run's state goes into a checkpoint and comes back."""

from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from grpocli.cluster.world import World
from grpocli.config.sections import OutputConfig
from grpocli.learner.learner import Learner, UpdateCounts
from grpocli.records import Metrics
from grpocli.storage.checkpoint import write_checkpoint
from grpocli.storage.export import export_model
from grpocli.storage.files import prune, step_name
from grpocli.storage.folder import Claim


@dataclass
class RunState:
    """With the seed, this fixes all that follows: every random stream derives from the seed and these counters."""

    step: int = 0
    prompts_drawn: int = 0
    silent_steps: int = 0
    elapsed: float = 0.0
    metrics: Metrics = field(default_factory=dict)  # this step's, which are reported after its evaluation


class Saver:
    """Every method is a collective."""

    def __init__(self, config: OutputConfig, claim: Claim, learner: Learner, tokenizer: Any, world: World) -> None:
        self._config, self._claim, self._learner, self._tokenizer, self._world = (
            config,
            claim,
            learner,
            tokenizer,
            world,
        )
        self._model_step = self._checkpoint_step = -1

    def restore(self) -> RunState:
        checkpoint = self._claim.checkpoint
        if checkpoint is None:
            return RunState()
        self._learner.models.restore(checkpoint.tensor, checkpoint.manifest["optimisers"])
        self._learner.counts = UpdateCounts(**checkpoint.manifest["updates"])
        if checkpoint.path == self.checkpoint_path(checkpoint.step):
            self._checkpoint_step = checkpoint.step
        return RunState(**checkpoint.manifest["state"])

    def is_due(self, step: int) -> bool:
        every = self._config.save_steps
        return every > 0 and step % every == 0 and step >= self._config.save_from

    def save(self, state: RunState, *, last: bool) -> None:
        """The model, then a checkpoint if asked for. A resumed run ends with one, or it would resume in the past."""
        if self._model_step != state.step:
            models, path = self._learner.models, self.model_path(state.step)
            export_model(path, models.weights, models.adapters, self._tokenizer, self._world)
            self._prune(path, state.step)
            self._model_step = state.step
        if self._config.save_ckpt or (last and self._claim.checkpoint):
            self.checkpoint(state)

    def checkpoint(self, state: RunState) -> None:
        if self._checkpoint_step == state.step:
            return
        models, path = self._learner.models, self.checkpoint_path(state.step)
        contents = {
            "state": asdict(state),
            "updates": asdict(self._learner.counts),
            "optimisers": models.counters(),
            "run": self._claim.record,
        }
        write_checkpoint(path, models.state_tensors(), contents, self._world)
        self._prune(path, state.step)
        self._checkpoint_step = state.step

    def rehearse(self) -> None:
        """Gather what a model and a checkpoint hold, for the memory that this takes, and write nothing."""
        models = self._learner.models
        for _ in chain(models.weights.checkpoint_tensors(), models.state_tensors()):
            pass

    def model_path(self, step: int) -> Path:
        return self._claim.path / "saved_models" / step_name(step)

    def checkpoint_path(self, step: int) -> Path:
        return self._claim.path / "checkpoints" / step_name(step)

    def _prune(self, newest: Path, step: int) -> None:
        self._world.on_main(lambda: prune(newest.parent, step, self._config.max_save_num, self._config.max_save_mem))
