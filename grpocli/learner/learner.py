"""Train on one rollout: the frozen passes first, then every update of every pass."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from grpocli.cluster.resources import return_free_memory
from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.errors import RunError
from grpocli.learner.credit import Credit, Evidence, assign_credit, needs_evidence
from grpocli.learner.guard import Guard
from grpocli.learner.models import Models
from grpocli.learner.schedule import learning_rate_factor
from grpocli.learner.tally import Tally
from grpocli.learner.updates import Pack, Packer, Update, split_into_updates
from grpocli.model.loading import set_training
from grpocli.objective.losses import Targets, policy_loss, token_weights, value_loss
from grpocli.records import Group, Metrics, Progress, no_progress

log = logging.getLogger(__name__)

MAX_NON_FINITE_UPDATES = 3
_PACKS_PER_TRIM = 4  # more often costs time in page faults, and less often lets the heap grow


@dataclass
class UpdateCounts:
    applied: int = 0
    non_finite_in_a_row: int = 0


@dataclass(frozen=True)
class Lesson:
    metrics: Metrics
    advantages: list[float]  # each response's mean, in the order of the groups


class Learner:
    def __init__(self, config: Config, models: Models, world: World, total_steps: int) -> None:
        self.models, self.counts, self._world = models, UpdateCounts(), world
        self._optimiser, self._rollout = config.optimiser, config.rollout
        self._budget = config.engine.max_tokens_per_device
        self._updates_per_step, self._total_steps = config.updates_per_step, total_steps
        self._guard = Guard.for_run(config, models.policy.model.config.get_text_config().vocab_size)
        # A renormalised q is not the probability that the correction assumes.
        self._objective = replace(config.objective, tis_c=None) if self._guard.slack else config.objective
        self._has_dropout = config.model.lora_rank > 0 and config.model.lora_dropout > 0
        self.skips_zero_advantages = not (
            config.objective.has_reference or config.objective.has_critic or config.reward.process_reward
        )

    def train(
        self, groups: Sequence[Group], step: int, *, sampler_is_fresh: bool = True, progress: Progress = no_progress
    ) -> Lesson:
        """A collective: every rank passes the same groups. Steps count from 1."""
        seeds = np.random.SeedSequence([self._optimiser.seed, step])
        torch.manual_seed(int(seeds.generate_state(1)[0]) + self._world.rank)  # for LoRA's dropout
        credit = [] if needs_evidence(self._objective) else assign_credit(groups, self._objective)
        updates = self._plan(groups, credit, np.random.default_rng(seeds))
        packs = [pack for update in updates for pack in update.packs]
        live = [update for update in updates if update.live_tokens]
        # The first update meets the old policy itself, so its own forward pass gives the old log-probs.
        reuses_forward = credit and live and not self._has_dropout
        self._score_frozen(packs, without_old=live[0].packs if reuses_forward else [])
        credit = credit or assign_credit(groups, self._objective, self._gather_evidence(packs))
        if len(live) < len(updates):
            log.warning(f"Skipped {len(updates) - len(live)} update(s) in which --ignore_no_eos masked every response.")

        def check_sampler() -> Metrics:
            return self._guard.check(packs, self._world, enforce=sampler_is_fresh)

        metrics = self._optimise(live, credit, step, check_sampler, progress) if live else check_sampler()
        advantages = [each.advantages.mean().item() for each in credit]
        metrics["train/adv_mean"] = float(np.mean(advantages))
        metrics["train/adv_min"] = min(each.advantages.min().item() for each in credit)
        metrics["train/adv_max"] = max(each.advantages.max().item() for each in credit)
        return Lesson(metrics, advantages)

    def audit(self, group: Group, *, sampler_is_fresh: bool) -> Metrics:
        """Only guard the sampler: spoiled weights are one reason why a step has nothing to train on."""
        packs = self._packer([group]).packs(dict.fromkeys(range(len(group.responses)), 0.0))
        self._score_frozen(packs, without_old=[])
        return self._guard.check(packs, self._world, enforce=sampler_is_fresh)

    def _packer(self, groups: Sequence[Group]) -> Packer:
        return Packer(groups, self._world, self._budget, shared=self.models.all_packed)

    def _plan(self, groups: Sequence[Group], credit: Sequence[Credit], rng: np.random.Generator) -> list[Update]:
        packer, updates = self._packer(groups), []
        for keys in split_into_updates(groups, self._optimiser.train_batch_size, rng):
            completions = [packer.completions[key] for key in keys]
            lengths = torch.tensor([len(each.token_ids) for each in completions])
            live = torch.tensor([not (self._objective.ignore_no_eos and each.truncated) for each in completions])
            w = token_weights(self._objective.loss_aggregation, lengths, self._rollout.generate_max_length)
            weights = dict(zip(keys, (w * live).tolist(), strict=True))
            if self.skips_zero_advantages:
                # They stay in w's denominator. One is kept, so that the guard always has tokens to compare.
                useful = [key for key in keys if weights[key] and credit[key].advantages.any()]
                weights = {key: weights[key] for key in useful or [max(keys, key=weights.__getitem__)]}
            updates.append(Update(packer.packs(weights), int(lengths[live].sum())))
        return updates

    @torch.no_grad()
    def _score_frozen(self, packs: list[Pack], without_old: list[Pack]) -> None:
        """On the very packs that will be trained on, so that rounding cannot look like a policy change."""
        models, temperature = self.models, self._rollout.temperature
        for pack in packs:
            if pack not in without_old:
                pack.old_logprobs = models.engine(pack.samples, temperature)[0]
            if models.critic is not None:
                pack.old_values = models.engines["critic"](pack.samples)
        if models.reference is not None:
            with models.reference_on_device() as reference:
                for pack in packs:
                    pack.reference_logprobs = reference(pack.samples, temperature)[0]

    def _gather_evidence(self, packs: list[Pack]) -> list[Evidence]:
        ours: dict[int, np.ndarray] = {}
        for pack in (pack for pack in packs if pack.keys):
            assert pack.old_logprobs is not None
            zeros = torch.zeros_like(pack.old_logprobs)
            log_ratio = zeros if pack.reference_logprobs is None else pack.old_logprobs - pack.reference_logprobs
            stacked = torch.stack([log_ratio, zeros if pack.old_values is None else pack.old_values]).cpu()
            parts = stacked.split([len(sample.response) for sample in pack.samples], dim=1)
            ours |= {key: part.numpy() for key, part in zip(pack.keys, parts, strict=True)}
        everyone = {key: part for share in self._world.gather(ours) for key, part in share.items()}
        return [Evidence(*torch.from_numpy(everyone[key])) for key in sorted(everyone)]

    def _optimise(
        self,
        updates: list[Update],
        credit: list[Credit],
        step: int,
        check_sampler: Callable[[], Metrics],
        progress: Progress,
    ) -> Metrics:
        passes, tally, norms, done = self._optimiser.num_ppo_epochs, Tally(), [], 0
        total_packs = passes * sum(len(update.packs) for update in updates)
        self._set_training(True)
        for index, (pass_number, update) in enumerate(product(range(1, passes + 1), updates)):
            for pack in update.packs:
                if done and done % _PACKS_PER_TRIM == 0:
                    return_free_memory()
                self._backward(pack, credit, tally, pass_number)
                progress(done := done + 1, total_packs)
            if index == 0:
                metrics = check_sampler()
            # A filtered step has fewer updates; they still span the step's stretch of the schedule.
            position = (step - 1) * self._updates_per_step + index * self._updates_per_step // (passes * len(updates))
            factor = learning_rate_factor(self._optimiser, position, self._total_steps * self._updates_per_step)
            norms.append(self._step(factor))
        self._set_training(False)
        if applied := [norm for norm in norms if norm is not None]:
            metrics["train/policy_grad_norm"] = max(applied)
        metrics["train/skipped_updates"] = len(norms) - len(applied)
        metrics["misc/lr"] = factor * self._optimiser.learning_rate
        return metrics | tally.metrics(updates, passes, self._world)

    def _set_training(self, training: bool) -> None:
        for model in filter(None, (self.models.policy, self.models.critic)):
            set_training(model, training)

    def _backward(self, pack: Pack, credit: list[Credit], tally: Tally, pass_number: int) -> None:
        def joined(parts: list[Tensor | None]) -> Tensor:
            tensors = [part for part in parts if part is not None]
            return torch.cat(tensors).to(self._world.device) if tensors else torch.zeros_like(pack.weights)

        logprobs, entropy = self.models.engine(pack.samples, self._rollout.temperature)
        if pack.old_logprobs is None:
            pack.old_logprobs = logprobs.detach()
        advantages = joined([credit[key].advantages for key in pack.keys])
        targets = Targets(
            pack.lengths, pack.weights, advantages, pack.old_logprobs, pack.sampler_logprobs, pack.reference_logprobs
        )
        loss = policy_loss(logprobs, targets, self._objective)
        self.models.engine.backward(loss.total)
        tally.add_policy(pass_number, loss, entropy, pack.weights != 0)
        if pack.old_values is not None:
            critic, returns = self.models.engines["critic"], joined([credit[key].returns for key in pack.keys])
            errors = value_loss(critic(pack.samples), pack.old_values, returns, self._objective.cliprange_value)
            critic.backward(self._objective.vf_coef * (total := (pack.weights * errors).sum()))
            tally.add(pass_number, value_loss=total)

    def _step(self, factor: float) -> float | None:
        """The policy's gradient norm, or None if its update was skipped."""
        rates = {"policy": self._optimiser.learning_rate, "critic": self._optimiser.critic_learning_rate}
        norms = {role: engine.step(factor * rates[role]) for role, engine in self.models.engines.items()}
        self.counts.applied += norms["policy"] is not None
        skipped = [role for role, norm in norms.items() if norm is None]
        if not skipped:
            self.counts.non_finite_in_a_row = 0
        elif all(self.models.engines[role].is_finding_loss_scale for role in skipped):
            log.info("Skipped an update whose float16 gradient overflowed; the loss scale is now lower.")
        else:
            log.warning(f"Skipped an update: the {skipped[0]}'s gradient is not finite.")
            self.counts.non_finite_in_a_row += 1
        if self.counts.non_finite_in_a_row >= MAX_NON_FINITE_UPDATES:
            raise RunError(
                f"{MAX_NON_FINITE_UPDATES} updates in a row had a non-finite gradient, and none was applied."
                " Lower --learning_rate, check the rewards' scale, or use --bf16 in place of --fp16."
            )
        return norms["policy"]
