"""The grpo-train command, with its first step cut short as TRL's is: that one only warms up."""

from dataclasses import replace

from grpocli import cli, wiring
from grpocli.config.config import Config
from grpocli.inputs import Inputs
from grpocli.rollout.sampler import Sampling

full_sampling = wiring.training_sampling


def short_first_step(config: Config, inputs: Inputs, step: int) -> Sampling:
    sampling = full_sampling(config, inputs, step)
    return replace(sampling, max_tokens=2) if step == 1 else sampling


if __name__ == "__main__":
    wiring.training_sampling = short_first_step
    cli.main()
