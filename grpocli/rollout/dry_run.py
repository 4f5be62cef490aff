"""Made-up groups of a chosen size, with which `--dry_run` and `--check_cluster` test memory and speed."""

from dataclasses import replace

import numpy as np

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.records import ModelInput, Prompt, Reason, Score
from grpocli.trajectory import Group, Trajectory, TrajectoryMetadata

# Adam's state appears in the first step, and must fit beside the woken sampler in the second.
DRY_RUN_STEPS = 2


class MadeUpProblems:
    """One batch of prompts of random tokens, in place of the training data."""

    def __init__(self, config: Config, vocabulary_size: int) -> None:
        self.ids = range(config.rollout.rollout_batch_size)
        self.source_numbers = [0] * len(self.ids)
        self._length, self._vocabulary_size = config.mode.dry_run_prompt_len, vocabulary_size

    def __len__(self) -> int:
        return len(self.ids)

    def prompt(self, index: int, key: int) -> Prompt:
        token_ids = np.random.default_rng([index, 1]).integers(self._vocabulary_size, size=self._length, dtype=np.int32)
        return Prompt(key, "", "", ModelInput(token_ids), (), problem_id=f"{index:016x}")


def made_up_groups(config: Config, vocabulary_size: int, world: World, policy_version: int = 0) -> list[Group]:
    """Random tokens share no prefix and distinct rewards skip no response, which is the worst case."""
    problems, samples, groups = MadeUpProblems(config, vocabulary_size), config.rollout.num_samples, []
    for key in problems.ids:
        prompt, rng = problems.prompt(key, key), np.random.default_rng(key)
        tokens = rng.integers(vocabulary_size, size=(samples, config.mode.dry_run_response_len), dtype=np.int32)
        responses = []
        for ids, reward in zip(tokens, rng.random(samples).tolist(), strict=True):
            score = Score(Reason.CORRECT if reward > 0.5 else Reason.WRONG, None, reward, reward)
            response = TrajectoryMetadata.of(Trajectory.made_up(prompt.token_ids, ids, policy_version), score)
            responses.append(response if key % world.size == world.rank else replace(response, trajectory=None))
        groups.append(Group(prompt, tuple(responses)))
    return groups
