"""Train on one rollout: plan its updates, run the frozen passes, work out the advantages, then update."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpocli.cluster.resources import return_free_memory
from grpocli.cluster.world import World
from grpocli.config.config import Recompute
from grpocli.config.views import LearnerConfig
from grpocli.errors import RunError
from grpocli.learner.advantages import assign_advantages, needs_old_logprobs, outcome_advantages
from grpocli.learner.batches import MicroBatch, MiniBatch, Packer, plan_mini_batches
from grpocli.learner.guard import Guard
from grpocli.learner.metrics import MetricsAccumulator, advantage_figures
from grpocli.learner.models import Models
from grpocli.learner.reference import Scoring
from grpocli.learner.schedule import learning_rate_factor
from grpocli.model.kept import KeptTokens
from grpocli.model.loading import set_training
from grpocli.objective.losses import Targets, policy_loss, value_loss
from grpocli.objective.plugins import enter_plugins
from grpocli.objective.surrogates import SURROGATES
from grpocli.records import Metrics, Progress, no_progress
from grpocli.reward.rewards import reward_names
from grpocli.trajectory import Group, Trajectory

log = logging.getLogger(__name__)

MAX_NON_FINITE_UPDATES = 3
_BATCHES_PER_TRIM = 4  # more often costs time in page faults, and less often lets the heap grow


@dataclass
class UpdateCounts:
    """How many updates the run has applied, and how many it has just had to skip."""

    applied: int = 0
    non_finite_in_a_row: int = 0


def _only_outcomes_teach(config: LearnerConfig) -> bool:
    objective = config.objective
    others = (objective.has_reference, objective.has_critic, objective.teacher, objective.entropy_coef)
    return SURROGATES[objective.surrogate].skips_zero_advantages and not (any(others) or config.reward.process_reward)


class Learner:
    """Turns a rollout's groups into optimiser updates."""

    def __init__(self, config: LearnerConfig, models: Models, world: World, total_steps: int) -> None:
        self.models = models
        self.counts = UpdateCounts()
        self._world = world
        self._optimiser, self._rollout = config.optimiser, config.rollout
        self._budget = config.engine.max_tokens_per_device
        self._updates_per_step, self._total_steps = config.updates_per_step, total_steps
        self._vocabulary_size = models.policy.model.config.get_text_config().vocab_size
        self._guard = Guard.for_run(config, self._vocabulary_size)
        # A renormalised q is not the probability that the correction assumes.
        self._objective = replace(config.objective, tis_c=None) if self._guard.slack else config.objective
        has_dropout = config.model.lora_rank > 0 and config.model.lora_dropout > 0
        self._renormalises = config.rollout.renormalise and config.rollout.truncates
        # The first update meets the old policy itself, so its own forward pass can give the old log-probs.
        self._reuses_first_forward = not (has_dropout or needs_old_logprobs(config.objective) or self._renormalises)
        enter_plugins(config.objective, reward_names(config.reward), again=False)
        self.skips_zero_advantages = _only_outcomes_teach(config)
        self.updates_begun = 0  # those that changed a weight, or failed and may have

    def state_dict(self) -> dict[str, Any]:
        """The tensors come from `models.state_tensors`."""
        return {"updates": asdict(self.counts), "optimisers": self.models.counters()}

    def load_state_dict(self, state: dict[str, Any], read_tensor: Callable[[str], Tensor]) -> None:
        self.models.restore(read_tensor, state["optimisers"])
        self.counts = UpdateCounts(**state["updates"])

    def train(
        self, groups: Sequence[Group], step: int, progress: Progress = no_progress
    ) -> tuple[Metrics, list[float]]:
        """Collective: every rank passes the same groups. Returns the metrics and each response's mean advantage."""
        objective, seeds = self._objective, np.random.SeedSequence([self._optimiser.seed, step])
        torch.manual_seed(int(seeds.generate_state(1)[0]) + self._world.rank)  # for LoRA's dropout
        outcomes = outcome_advantages(groups, objective) if self.skips_zero_advantages else None
        known = (objective.outcome_weight * outcomes.advantages.flatten()).float() if outcomes else None
        sizes = self._optimiser.train_batch_size, self._rollout.generate_max_length
        updates = plan_mini_batches(self._packer(groups, step), objective, *sizes, known, np.random.default_rng(seeds))
        batches = [batch for update in updates for batch in update.micro_batches]
        live = [update for update in updates if update.live_tokens]
        if len(live) < len(updates):
            log.warning(f"Skipped {len(updates) - len(live)} update(s) in which --ignore_no_eos masked every response.")

        self._score_frozen(batches, without_old=live[0].micro_batches if live and self._reuses_first_forward else [])
        own_metrics = assign_advantages(batches, groups, objective, self._world.gather, outcomes)
        metrics = self._optimise(live, batches, step, progress) if live else self._guard.check(batches, self._world)
        means, figures = advantage_figures(batches, known, self._world)
        if shared := sorted(own_metrics.keys() & metrics.keys()):
            names = f"--advantage {objective.advantage} and --surrogate {objective.surrogate}"
            raise RunError(f"{names} both log {shared[0]}. Rename the metric in one.")
        return own_metrics | metrics | figures, means

    def follow(self, budget: int, checkpointing: bool | None, recompute: Recompute) -> None:
        """Take over a corrected memory plan."""
        self._budget = budget
        self.models.set_recompute(checkpointing, recompute)

    def rehearse(self, tokens: int, longest: int) -> None:
        """Collective, before any training or restoring: a pack of that many tokens, in sequences of up to `longest`."""
        with self._training():
            self.models.rehearse(self._made_up_pack(tokens, longest))

    def rehearse_pass(self, tokens: int, longest: int, after_backward: Callable[[], None]) -> None:
        """The same without the update, for measuring. Below ZeRO-3 the learner survives running out of memory."""
        with self._training():
            self.models.rehearse_pass(self._made_up_pack(tokens, longest), after_backward)

    def _made_up_pack(self, tokens: int, longest: int) -> list[Trajectory]:
        count, rng = math.ceil(tokens / longest), np.random.default_rng(0)
        ids = rng.integers(self._vocabulary_size, size=(count, max(2, tokens // count)), dtype=np.int32)
        return [Trajectory.made_up(each[:1], each[1:]) for each in ids]

    def audit(self, group: Group, step: int) -> Metrics:
        """Only checks the sampler, since spoiled weights are one reason why a step has nothing to train on."""
        batches = self._packer([group], step).micro_batches(dict.fromkeys(range(len(group.responses)), 0.0))
        self._score_frozen(batches, without_old=[])
        return self._guard.check(batches, self._world)

    def _packer(self, groups: Sequence[Group], step: int) -> Packer:
        return Packer(groups, self._world, self._budget, self.models.all_packed, policy_version=step - 1)

    @torch.no_grad()
    def _score_frozen(self, batches: list[MicroBatch], without_old: list[MicroBatch]) -> None:
        """On the very micro-batches that will be trained on, so that rounding cannot look like a policy change."""
        models, temperature = self.models, self._rollout.temperature
        for batch in batches:
            if self._renormalises:
                batch.kept = KeptTokens(self._rollout.top_k, self._rollout.top_p)
            if batch not in without_old:
                batch.old_logprobs = models.engine(batch.trajectories, temperature, batch.kept)[0]
            if models.critic is not None:
                batch.old_values = models.engines["critic"](batch.trajectories)
            self._world.heartbeat.beat()
        if models.reference is not None:
            for batch, logprobs in self._scored_by(models.reference_on_device(), batches):
                batch.reference_logprobs = logprobs
        if models.teacher is not None:
            for batch, logprobs in self._scored_by(models.teacher.on_device(), batches):
                batch.teacher_logprobs = logprobs

    def _scored_by(
        self, frozen: AbstractContextManager[Scoring], batches: list[MicroBatch]
    ) -> Iterator[tuple[MicroBatch, Tensor]]:
        with frozen as model:
            for batch in batches:
                yield batch, model(batch.trajectories, self._rollout.temperature, batch.kept)[0]
                self._world.heartbeat.beat()

    def _optimise(self, updates: list[MiniBatch], guarded: list[MicroBatch], step: int, progress: Progress) -> Metrics:
        passes = self._optimiser.num_ppo_epochs
        accumulator = MetricsAccumulator()
        norms = []
        total = passes * sum(len(update.micro_batches) for update in updates)
        done = 0
        with self._training():
            for index, (pass_number, update) in enumerate(product(range(1, passes + 1), updates)):
                for batch in update.micro_batches:
                    if done and done % _BATCHES_PER_TRIM == 0:
                        return_free_memory()
                    self._backward(batch, accumulator, pass_number)
                    done += 1
                    progress(done, total)
                if index == 0:  # every old log-prob is known now, and no weight has changed yet
                    metrics = {} if self._objective.imitates else self._guard.check(guarded, self._world)
                factor = self._schedule(step, index, passes * len(updates))
                norms.append(self._step(factor))
        self._check_weights()
        applied = [norm for norm in norms if norm is not None]
        if applied:
            metrics["train/policy_grad_norm"] = max(applied)
        metrics["train/skipped_updates"] = len(norms) - len(applied)
        metrics["misc/lr"] = factor * self._optimiser.learning_rate
        return metrics | accumulator.metrics(updates, passes, self._world)

    def _schedule(self, step: int, index: int, updates: int) -> float:
        """A filtered step has fewer updates; they still span the step's stretch of the schedule."""
        position = (step - 1) * self._updates_per_step + index * self._updates_per_step // updates
        return learning_rate_factor(self._optimiser, position, self._total_steps * self._updates_per_step)

    @contextmanager
    def _training(self) -> Iterator[None]:
        trained = [model for model in (self.models.policy, self.models.critic) if model is not None]
        for model in trained:
            set_training(model, True)
        try:
            yield
        finally:
            for model in trained:
                set_training(model, False)

    def _backward(self, batch: MicroBatch, accumulator: MetricsAccumulator, pass_number: int) -> None:
        logprobs, entropy = self.models.engine(batch.trajectories, self._rollout.temperature, batch.kept)
        if batch.old_logprobs is None:
            batch.old_logprobs = logprobs.detach()
        assert batch.advantages is not None
        targets = Targets(
            batch.lengths,
            batch.weights,
            batch.advantages,
            batch.old_logprobs,
            batch.sampler_logprobs,
            batch.reference_logprobs,
        )
        loss = policy_loss(logprobs, targets, self._objective, entropy)
        if batch.teacher_logprobs is not None:
            loss = replace(loss, metrics={**loss.metrics, "teacher_kl": batch.old_logprobs - batch.teacher_logprobs})
        if self._objective.imitates:
            loss = replace(loss, metrics={**loss.metrics, "nll": -logprobs.detach()})
        self.models.engine.backward(loss.total)
        accumulator.add_policy(pass_number, loss, entropy, batch.weights != 0)
        if batch.old_values is not None and batch.returns is not None:
            critic = self.models.engines["critic"]
            errors = value_loss(
                critic(batch.trajectories), batch.old_values, batch.returns, self._objective.cliprange_value
            )
            total = (batch.weights * errors).sum()
            critic.backward(self._objective.vf_coef * total)
            accumulator.add(pass_number, value_loss=total)

    def _step(self, factor: float) -> float | None:
        """The policy's gradient norm, or None if its update was skipped."""
        rates = {"policy": self._optimiser.learning_rate, "critic": self._optimiser.critic_learning_rate}
        self.updates_begun += 1
        norms = {role: engine.step(factor * rates[role]) for role, engine in self.models.engines.items()}
        skipped = [role for role, norm in norms.items() if norm is None]
        if len(skipped) == len(norms):
            self.updates_begun -= 1
        if "policy" not in skipped:
            self.counts.applied += 1
        self._count_skipped(skipped)
        return norms["policy"]

    def _count_skipped(self, roles: list[str]) -> None:
        if not roles:
            self.counts.non_finite_in_a_row = 0
        elif all(self.models.engines[role].is_finding_loss_scale for role in roles):
            log.info("Skipped an update whose float16 gradient overflowed; the loss scale is now lower.")
        else:
            log.warning(f"Skipped an update: the {roles[0]}'s gradient is not finite.")
            self.counts.non_finite_in_a_row += 1
        if self.counts.non_finite_in_a_row >= MAX_NON_FINITE_UPDATES:
            raise RunError(
                f"{MAX_NON_FINITE_UPDATES} updates in a row had a non-finite gradient, and none was applied."
                " Lower --learning_rate, check the rewards' scale, or use --bf16 in place of --fp16."
            )

    def _check_weights(self) -> None:
        if self._world.any(not all(engine.weights_are_finite() for engine in self.models.engines.values())):
            raise RunError("This step made some weights infinite or NaN, so it is not saved. Lower --learning_rate.")
