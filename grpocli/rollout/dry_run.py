"""Made-up groups of a chosen size, with which `--dry_run` and `--check_cluster` test memory and speed."""

from dataclasses import replace

import numpy as np

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.records import Prompt, Reason, Score
from grpocli.trajectory import Group, Trajectory, TrajectoryMetadata

# Adam's state appears in the first step, and must fit beside the woken sampler in the second.
DRY_RUN_STEPS = 2


def made_up_groups(config: Config, vocabulary_size: int, world: World, policy_version: int = 0) -> list[Group]:
    """Random tokens share no prefix and distinct rewards skip no response, which is the worst case."""
    mode, samples, groups = config.mode, config.rollout.num_samples, []
    for key in range(config.rollout.rollout_batch_size):
        rng = np.random.default_rng(key)
        prompt = Prompt(key, "", "", rng.integers(vocabulary_size, size=mode.dry_run_prompt_len, dtype=np.int32), ())
        tokens = rng.integers(vocabulary_size, size=(samples, mode.dry_run_response_len), dtype=np.int32)
        responses = []
        for ids, reward in zip(tokens, rng.random(samples).tolist(), strict=True):
            score = Score(Reason.CORRECT if reward > 0.5 else Reason.WRONG, None, reward, reward)
            response = TrajectoryMetadata.of(Trajectory.made_up(prompt.token_ids, ids, policy_version), score)
            responses.append(response if key % world.size == world.rank else replace(response, trajectory=None))
        groups.append(Group(prompt, tuple(responses)))
    return groups
