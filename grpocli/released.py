"""Names that programs written for an earlier release import. The package itself never uses them."""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from functools import cache
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ANSWERS = "algebra equivalence estimate extraction golds grader normalise numbers pool units worker".split()
_MOVED = {
    "config.plan": "report.plan",
    "evaluation": "rollout.evaluation",
    "plan": "commands.print_plan",
    "rollout.torch_sampler": "rollout.decoding.sampler",
    "storage.saver": "storage.store",
    **{name: f"commands.{name}" for name in ("grade_file", "launch")},
    **{name: f"startup.{name}" for name in ("inputs", "preflight", "wiring")},
    **{f"reward.{name}": f"answers.{name}" for name in _ANSWERS},
    **{f"rollout.{name}": f"rollout.decoding.{name}" for name in ("decode_attention", "kv_cache", "picking")},
}
_RENAMED = {
    "learner.credit.Evidence": "FrozenScores",
    "learner.learner.Lesson": "TrainResult",
    "model.decoder.Path": "FastPath",
    "prompts.columns.Wanted": "ColumnSpec",
    "rollout.generation.Generator": "ResponseGenerator",
    "startup.preflight.Checked": "Setup",
    "storage.folder.Claim": "ClaimedFolder",
}
_SURROGATES = ("clipped", "cispo", "reinforce")


class _Alias(Loader):
    def exec_module(self, module: ModuleType) -> None:
        moved_to = _MOVED[module.__name__.removeprefix("grpocli.")]
        sys.modules[module.__name__] = import_module(f"grpocli.{moved_to}")


def moved_module(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _Alias()) if name.removeprefix("grpocli.") in _MOVED else None


def renamed(module: str, name: str) -> Any:
    path = f"{module.removeprefix('grpocli.')}.{name}"
    if path in _RENAMED:
        return getattr(sys.modules[module], _RENAMED[path])
    if path == "storage.store.RunState":
        return RunState
    if path == "rollout.collection.collect":
        return _collect
    if path == "storage.store.Saver":
        return _saver()
    if path == "objective.losses.sampler_correction":
        return _sampler_correction
    if path == "objective.losses.SURROGATES":
        return {each: _positional_surrogate(each) for each in _SURROGATES}
    if module == "grpocli.objective.losses" and name in _SURROGATES:
        return _positional_surrogate(name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _collect(draw: Callable[[range], Any], label: Any, config: Any, start: int) -> Any:
    from grpocli.rollout.collection import Intake

    intake = Intake(config, label)
    batches = []
    while wanted := intake.wanted:
        batches.append(draw(range(start, start + wanted)))
        intake.add(batches[-1].groups)
        start += wanted
    rollout = intake.finish()
    rollout.generate_seconds = sum(each.generate_seconds for each in batches)
    rollout.verify_seconds = sum(each.verify_seconds for each in batches)
    return rollout


def _sampler_correction(old_logprobs: Any, sampler_logprobs: Any, cap: float | None) -> Any:
    if cap is None:
        return old_logprobs.new_ones(old_logprobs.shape)
    return (old_logprobs - sampler_logprobs).exp().clamp(max=cap).nan_to_num(nan=1.0)


def _positional_surrogate(name: str) -> Callable[..., Any]:
    from grpocli.objective.surrogates import SURROGATES, SurrogateInputs

    def surrogate(ratio: Any, logprobs: Any, advantages: Any, low: float, high: float) -> tuple[Any, Any]:
        result = SURROGATES[name].function(SurrogateInputs(ratio, logprobs, advantages, low, high))
        return result.objective, result.is_clipped

    return surrogate


@dataclass
class RunState:
    step: int = 0
    prompts_drawn: int = 0
    silent_steps: int = 0
    elapsed: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)


@cache
def _saver() -> type:
    from grpocli.storage.store import RunStore

    class Saver(RunStore):
        def __init__(self, config: Any, claim: Any, learner: Any, tokenizer: Any, world: Any) -> None:
            super().__init__(config, claim, learner, (), tokenizer, world)

        def restore(self) -> Any:
            super().restore()
            state = self._claim.checkpoint.manifest["state"] if self._claim.checkpoint else {}
            return RunState(**{each.name: state[each.name] for each in fields(RunState) if each.name in state})

        def save(self, state: RunState, *, last: bool) -> None:
            self._note_whole_step(asdict(state))
            self.save_as_asked(last=last)

        def checkpoint(self, state: RunState) -> None:
            self._note_whole_step(asdict(state))
            self.save_checkpoint()

    return Saver
