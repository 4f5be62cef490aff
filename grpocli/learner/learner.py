"""Train on one rollout: plan its updates, run the frozen passes, assign credit, then update."""

import logging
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
from grpocli.config.views import LearnerConfig
from grpocli.errors import RunError
from grpocli.learner.credit import Credit, FrozenScores, credit_for, kl_penalties, needs_evidence, outcome_advantages
from grpocli.learner.guard import Guard
from grpocli.learner.models import Models
from grpocli.learner.reference import Scoring
from grpocli.learner.schedule import learning_rate_factor
from grpocli.learner.tally import Tally, advantage_figures
from grpocli.learner.updates import Pack, Packer, Update, plan_updates
from grpocli.model.kept import KeptTokens
from grpocli.model.loading import set_training
from grpocli.objective.advantages import AdvantageResult
from grpocli.objective.losses import Targets, policy_loss, value_loss
from grpocli.objective.plugins import enter_plugins
from grpocli.objective.surrogates import SURROGATES
from grpocli.records import Group, Metrics, Progress, no_progress

log = logging.getLogger(__name__)

MAX_NON_FINITE_UPDATES = 3
_PACKS_PER_TRIM = 4  # more often costs time in page faults, and less often lets the heap grow


@dataclass
class UpdateCounts:
    applied: int = 0
    non_finite_in_a_row: int = 0


@dataclass(frozen=True)
class TrainResult:
    metrics: Metrics
    advantages: list[float]  # each response's mean, in the order of the groups


def _only_outcomes_teach(config: LearnerConfig) -> bool:
    objective = config.objective
    others = (objective.has_reference, objective.has_critic, objective.teacher, objective.entropy_coef)
    return SURROGATES[objective.surrogate].skips_zero_advantages and not (any(others) or config.reward.process_reward)


class Learner:
    def __init__(self, config: LearnerConfig, models: Models, world: World, total_steps: int) -> None:
        self.models = models
        self.counts = UpdateCounts()
        self._world = world
        self._optimiser, self._rollout = config.optimiser, config.rollout
        self._budget = config.engine.max_tokens_per_device
        self._updates_per_step, self._total_steps = config.updates_per_step, total_steps
        self._guard = Guard.for_run(config, models.policy.model.config.get_text_config().vocab_size)
        # A renormalised q is not the probability that the correction assumes.
        self._objective = replace(config.objective, tis_c=None) if self._guard.slack else config.objective
        has_dropout = config.model.lora_rank > 0 and config.model.lora_dropout > 0
        self._renormalises = config.rollout.renormalise and config.rollout.truncates
        # The first update meets the old policy itself, so its own forward pass can give the old log-probs.
        self._reuses_first_forward = not (has_dropout or needs_evidence(config.objective) or self._renormalises)
        enter_plugins(config.objective, again=False)
        self.skips_zero_advantages = _only_outcomes_teach(config)
        self.updates_begun = 0  # those that changed a weight, or failed and may have

    def state_dict(self) -> dict[str, Any]:
        """The tensors come from `models.state_tensors`."""
        return {"updates": asdict(self.counts), "optimisers": self.models.counters()}

    def load_state_dict(self, state: dict[str, Any], read_tensor: Callable[[str], Tensor]) -> None:
        self.models.restore(read_tensor, state["optimisers"])
        self.counts = UpdateCounts(**state["updates"])

    def train(
        self, groups: Sequence[Group], step: int, *, sampler_is_fresh: bool = True, progress: Progress = no_progress
    ) -> TrainResult:
        """A collective: every rank passes the same groups. Steps count from 1."""
        seeds = np.random.SeedSequence([self._optimiser.seed, step])
        torch.manual_seed(int(seeds.generate_state(1)[0]) + self._world.rank)  # for LoRA's dropout
        outcomes = self._outcomes(groups, {}) if self.skips_zero_advantages else None
        known = (self._objective.outcome_weight * outcomes.advantages.flatten()).float() if outcomes else None
        updates = self._plan(groups, known, step, np.random.default_rng(seeds))
        packs = [pack for update in updates for pack in update.packs]
        live = [update for update in updates if update.live_tokens]
        if len(live) < len(updates):
            log.warning(f"Skipped {len(updates) - len(live)} update(s) in which --ignore_no_eos masked every response.")

        self._score_frozen(packs, without_old=live[0].packs if live and self._reuses_first_forward else [])
        credit, credit_metrics = self._assign_credit(groups, packs, outcomes)
        if live:
            metrics = self._optimise(live, packs, credit, step, sampler_is_fresh, progress)
        else:
            metrics = self._guard.check(packs, self._world, enforce=sampler_is_fresh)
        means, figures = advantage_figures(credit, known, self._world)
        if shared := sorted(credit_metrics.keys() & metrics.keys()):
            names = f"--advantage {self._objective.advantage} and --surrogate {self._objective.surrogate}"
            raise RunError(f"{names} both log {shared[0]}. Rename the metric in one.")
        return TrainResult(credit_metrics | metrics | figures, means)

    def audit(self, group: Group, *, sampler_is_fresh: bool, weights_step: int | None = None) -> Metrics:
        """Only guard the sampler: spoiled weights are one reason why a step has nothing to train on."""
        packs = self._packer([group], weights_step).packs(dict.fromkeys(range(len(group.responses)), 0.0))
        self._score_frozen(packs, without_old=[])
        return self._guard.check(packs, self._world, enforce=sampler_is_fresh)

    def _outcomes(self, groups: Sequence[Group], scores: dict[int, FrozenScores]) -> AdvantageResult:
        count = sum(len(group.responses) for group in groups)
        penalties = kl_penalties(scores, count, self._objective, self._world.gather)
        return outcome_advantages(groups, self._objective, penalties)

    def _packer(self, groups: Sequence[Group], weights_step: int | None = None) -> Packer:
        return Packer(groups, self._world, self._budget, shared=self.models.all_packed, weights_step=weights_step)

    def _plan(
        self, groups: Sequence[Group], outcomes: Tensor | None, step: int, rng: np.random.Generator
    ) -> list[Update]:
        packer = self._packer(groups, weights_step=step - 1)
        batch_size, length_limit = self._optimiser.train_batch_size, self._rollout.generate_max_length
        return plan_updates(packer, self._objective, batch_size, length_limit, outcomes, rng)

    @torch.no_grad()
    def _score_frozen(self, packs: list[Pack], without_old: list[Pack]) -> None:
        """On the very packs that will be trained on, so that rounding cannot look like a policy change."""
        models, temperature = self.models, self._rollout.temperature
        for pack in packs:
            if self._renormalises:
                pack.kept = KeptTokens(self._rollout.top_k, self._rollout.top_p)
            if pack not in without_old:
                pack.old_logprobs = models.engine(pack.samples, temperature, pack.kept)[0]
            if models.critic is not None:
                pack.old_values = models.engines["critic"](pack.samples)
            self._world.pulse.beat()
        if models.reference is not None:
            for pack, logprobs in self._scored_by(models.reference_on_device(), packs):
                pack.reference_logprobs = logprobs
        if models.teacher is not None:
            for pack, logprobs in self._scored_by(models.teacher.on_device(), packs):
                pack.teacher_logprobs = logprobs

    def _scored_by(self, frozen: AbstractContextManager[Scoring], packs: list[Pack]) -> Iterator[tuple[Pack, Tensor]]:
        with frozen as model:
            for pack in packs:
                yield pack, model(pack.samples, self._rollout.temperature, pack.kept)[0]
                self._world.pulse.beat()

    def _assign_credit(
        self, groups: Sequence[Group], packs: list[Pack], outcomes: AdvantageResult | None
    ) -> tuple[dict[int, Credit], Metrics]:
        scores = {}
        if needs_evidence(self._objective):
            scores = {key: each for pack in packs for key, each in pack.frozen_scores().items()}
        if outcomes is None and not self._objective.has_critic:
            outcomes = self._outcomes(groups, scores)
        keys = [key for pack in packs for key in pack.keys]
        credit = credit_for(keys, groups, self._objective, scores, self._world.gather, outcomes)
        own = outcomes.metrics if outcomes else {}
        return credit, {f"train/{name}": torch.as_tensor(value).double().mean().item() for name, value in own.items()}

    def _optimise(
        self,
        updates: list[Update],
        guarded_packs: list[Pack],
        credit: dict[int, Credit],
        step: int,
        sampler_is_fresh: bool,
        progress: Progress,
    ) -> Metrics:
        passes = self._optimiser.num_ppo_epochs
        tally = Tally()
        norms = []
        total_packs = passes * sum(len(update.packs) for update in updates)
        done = 0
        with self._training():
            for index, (pass_number, update) in enumerate(product(range(1, passes + 1), updates)):
                for pack in update.packs:
                    if done and done % _PACKS_PER_TRIM == 0:
                        return_free_memory()
                    self._backward(pack, credit, tally, pass_number)
                    done += 1
                    progress(done, total_packs)
                if index == 0:  # every old log-prob is known now, and no weight has changed yet
                    metrics = self._guard.check(guarded_packs, self._world, enforce=sampler_is_fresh)
                factor = self._schedule(step, index, passes * len(updates))
                norms.append(self._step(factor))
        self._check_weights()
        applied = [norm for norm in norms if norm is not None]
        if applied:
            metrics["train/policy_grad_norm"] = max(applied)
        metrics["train/skipped_updates"] = len(norms) - len(applied)
        metrics["misc/lr"] = factor * self._optimiser.learning_rate
        return metrics | tally.metrics(updates, passes, self._world)

    def _schedule(self, step: int, index: int, updates: int) -> float:
        """A filtered step has fewer updates; they still span the step's stretch of the schedule."""
        position = (step - 1) * self._updates_per_step + index * self._updates_per_step // updates
        return learning_rate_factor(self._optimiser, position, self._total_steps * self._updates_per_step)

    @contextmanager
    def _training(self) -> Iterator[None]:
        trained = [model for model in (self.models.policy, self.models.critic) if model is not None]
        for model in trained:
            set_training(model, True)
        yield
        for model in trained:
            set_training(model, False)

    def _backward(self, pack: Pack, credit: dict[int, Credit], tally: Tally, pass_number: int) -> None:
        logprobs, entropy = self.models.engine(pack.samples, self._rollout.temperature, pack.kept)
        if pack.old_logprobs is None:
            pack.old_logprobs = logprobs.detach()
        advantages = pack.per_token([credit[key].advantages for key in pack.keys])
        targets = Targets(
            pack.lengths, pack.weights, advantages, pack.old_logprobs, pack.sampler_logprobs, pack.reference_logprobs
        )
        loss = policy_loss(logprobs, targets, self._objective, entropy)
        if pack.teacher_logprobs is not None:
            loss = replace(loss, metrics={**loss.metrics, "teacher_kl": pack.old_logprobs - pack.teacher_logprobs})
        self.models.engine.backward(loss.total)
        tally.add_policy(pass_number, loss, entropy, pack.weights != 0)
        if pack.old_values is not None:
            critic = self.models.engines["critic"]
            returns = pack.per_token([credit[key].returns for key in pack.keys])
            errors = value_loss(critic(pack.samples), pack.old_values, returns, self._objective.cliprange_value)
            total = (pack.weights * errors).sum()
            critic.backward(self._objective.vf_coef * total)
            tally.add(pass_number, value_loss=total)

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
