"""Everything that can refuse a run, done before any weights load."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.hardware import settle
from grpocli.config.notes import notes
from grpocli.inputs import Inputs, load_inputs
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
    config = settle(config, world.device.type, world.size)
    for note in notes(config, world.size):
        log.info(note)
    inputs = load_inputs(config, grader_workers=min(world.cores, _MAX_GRADER_WORKERS))
    with inputs.scorer.grader, closing(RunFolder()) as folder:
        fingerprint = inputs.problems.fingerprint if inputs.problems else ""
        claim = world.on_main(lambda: folder.claim(config, fingerprint, inputs.total_steps))
        yield Checked(config.with_values(seed=claim.record["seed"]), inputs, claim)
