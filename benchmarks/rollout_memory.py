"""What a rank other than 0 holds of a rollout of DAPO's size: python benchmarks/rollout_memory.py

The functions that share, plan, fetch and credit a rollout run as rank 1 of 64. The other ranks are stood in for: what
each would send is made on the spot and goes through pickle, as it would between processes.
"""

import pickle
import tracemalloc
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from grpocli.config.sections import ObjectiveConfig
from grpocli.learner import updates
from grpocli.learner.credit import credit_for, outcome_advantages
from grpocli.records import Completion, Group, Prompt, Reason, Response, Score
from grpocli.rollout.generation import share_responses

PROMPTS, SAMPLES, TOKENS, RANKS, UPDATE = 512, 16, 20_000, 64, 512
CHARACTERS_PER_TOKEN = 3


def sampled(prompt: int, sample: int) -> Response:
    rng = np.random.default_rng([prompt, sample])
    token_ids, reward = rng.integers(150_000, size=TOKENS, dtype=np.int32), rng.random()
    completion = Completion(token_ids, np.zeros(TOKENS, np.float32), False, np.zeros(TOKENS, np.int32))
    text = str(sample % 10) * (CHARACTERS_PER_TOKEN * TOKENS)
    return Response(completion, text, Score(Reason.WRONG, "1", reward, reward))


def sampled_by(rank: int) -> dict[tuple[int, int], Response]:
    return {(prompt, n): sampled(prompt, n) for prompt in range(rank, PROMPTS, RANKS) for n in range(SAMPLES)}


@dataclass
class RankOne:
    rank: int = 1
    size: int = RANKS
    device: torch.device = torch.device("cpu")
    due: tuple[int, ...] = ()  # the responses that the latest plan gives this rank

    def gather(self, _ours: Any) -> list[Any]:
        def outlines(rank: int) -> dict[tuple[int, int], Response]:
            whole = sampled_by(rank).items()
            return {key: replace(each, completion=each.completion.outline(), text="") for key, each in whole}

        return [pickle.loads(pickle.dumps(outlines(rank))) for rank in range(RANKS)]

    def exchange(self, parcels: list[Any]) -> list[Any]:
        pickle.dumps(parcels)
        return [pickle.loads(pickle.dumps({key: sampled(*divmod(key, SAMPLES)).completion for key in self.due}))]


def main() -> None:
    world: Any = RankOne()
    plan_packs, objective = updates.plan_packs, ObjectiveConfig(beta=0)

    def noting(*args: Any, **options: Any) -> list[list[list[int]]]:
        plan = plan_packs(*args, **options)
        world.due = tuple(key for pack in plan[world.rank] for key in pack)
        return plan

    updates.plan_packs = noting
    tracemalloc.start()
    responses = share_responses(sampled_by(world.rank), world)
    prompts = [Prompt(key, "", "", np.full(200, key, np.int32), ()) for key in range(PROMPTS)]
    groups = [Group(prompt, tuple(responses[prompt.key, n] for n in range(SAMPLES))) for prompt in prompts]
    packer = updates.Packer(groups, world, 40_960, shared=True)
    advantages = outcome_advantages(groups, objective).advantages.flatten().tolist()
    planned = updates.plan_updates(packer, objective, UPDATE, TOKENS, advantages, np.random.default_rng(0))
    packs = [pack for update in planned for pack in update.packs]
    credit = credit_for([key for pack in packs for key in pack.keys], groups, objective, {}, world.gather)
    # tracemalloc sees Python and numpy, but not what torch allocates.
    peak = tracemalloc.get_traced_memory()[1] + sum(each.advantages.nbytes for each in credit.values())
    whole = PROMPTS * SAMPLES * TOKENS * (8 + CHARACTERS_PER_TOKEN)
    print(f"{PROMPTS} prompts × {SAMPLES} samples × {TOKENS:,} tokens: {whole / 1e9:.2f} GB of ids, log-probs and text")
    print(f"Rank 1 of {RANKS} trains on {len(credit)} responses and peaks at {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
