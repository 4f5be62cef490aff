"""Made-up groups of a chosen size, with which `--dry_run` tests memory."""

import numpy as np

from grpocli.config.sections import ModeConfig
from grpocli.records import Completion, Group, Prompt, Reason, Response, Score
from grpocli.rollout.generation import Generated

# Adam's state appears in the first step, and must fit beside the woken sampler in the second.
DRY_RUN_STEPS = 2


def _score(reward: float) -> Score:
    return Score(Reason.CORRECT if reward > 0.5 else Reason.WRONG, None, reward, reward)


def made_up_groups(positions: range, samples: int, vocabulary_size: int, mode: ModeConfig) -> Generated:
    """Random tokens share no prefix and distinct rewards skip no response, which is the worst case."""
    groups = []
    for position in positions:
        rng = np.random.default_rng(position)
        prompt = Prompt(
            position, "", "", rng.integers(vocabulary_size, size=mode.dry_run_prompt_len, dtype=np.int32), ()
        )
        tokens = rng.integers(vocabulary_size, size=(samples, mode.dry_run_response_len), dtype=np.int32)
        unknown = np.full(mode.dry_run_response_len, np.nan, dtype=np.float32)
        responses = (
            Response(Completion(ids, unknown, truncated=False), "", _score(reward))
            for ids, reward in zip(tokens, rng.random(samples).tolist(), strict=True)
        )
        groups.append(Group(prompt, tuple(responses)))
    return Generated(groups, 0.0, 0.0)
