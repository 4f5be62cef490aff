"""Everything that can refuse a run, done before any weights load."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

from grpocli.cluster.devices import has_native_bf16
from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.hardware import settle
from grpocli.config.notes import notes
from grpocli.inputs import Inputs, load_inputs, model_names, with_adapter_settings
from grpocli.model.source import locate
from grpocli.rollout.vllm_sampler import check_vllm
from grpocli.storage.folder import Claim, RunFolder

log = logging.getLogger(__name__)

_MAX_GRADER_WORKERS = 8


@dataclass(frozen=True)
class Checked:
    config: Config  # with the device, precision, sampler and seed settled
    inputs: Inputs
    claim: Claim


@contextmanager
def preflight(config: Config, world: World) -> Iterator[Checked]:
    """A collective. The run folder stays locked, and the graders alive, until the block ends."""
    config = settle(config, world.device.type, world.size, native_bf16=has_native_bf16(world.device.type))
    for flag, name in (model_names(config) | {"tokenizer": config.model.tokenizer or config.model.pretrain}).items():
        locate(flag, name, world=world)
    config = with_adapter_settings(config)
    for note in notes(config, world.size):
        log.info(note)
    if config.sampler.sampler == "vllm":
        check_vllm(config, world)
    inputs = load_inputs(config, grader_workers=min(world.cores, _MAX_GRADER_WORKERS))
    with inputs.scorer.grader, closing(RunFolder()) as folder:
        fingerprint = inputs.problems.fingerprint if inputs.problems else ""
        claim = world.on_main_with_help(partial(folder.claim, config, fingerprint, inputs.total_steps))
        for flag, name in model_names(config).items():
            locate(flag, name, weights=True, world=world)
        yield Checked(config.with_values(seed=claim.record["seed"]), inputs, claim)
