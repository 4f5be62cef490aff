"""Everything that can refuse a run, done before any weights load."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from grpocli import old_names
from grpocli.cluster.devices import has_native_bf16
from grpocli.cluster.pulse import DOWNLOADING
from grpocli.cluster.world import Mapper, World
from grpocli.config.config import Config
from grpocli.config.hardware import settle
from grpocli.config.notes import notes
from grpocli.config.runs import stored_run
from grpocli.config.views import VllmConfig
from grpocli.model.source import locate
from grpocli.rollout.vllm_sampler import check_vllm
from grpocli.startup.contents import content_digests
from grpocli.startup.inputs import Inputs, load_inputs
from grpocli.startup.models import model_names, with_adapter_settings
from grpocli.storage.folder import ClaimedFolder, RunFolder

log = logging.getLogger(__name__)

_MAX_GRADER_WORKERS = 8


@dataclass(frozen=True)
class Setup:
    config: Config  # with the device, precision, sampler and seed settled
    inputs: Inputs
    claim: ClaimedFolder


@contextmanager
def preflight(config: Config, world: World) -> Iterator[Setup]:
    """A collective. The run folder stays locked, and the graders alive, until the block ends."""
    world.pulse.restart()
    config = settle(config, world.device.type, world.size, native_bf16=has_native_bf16(world.device.type))
    for flag, name in (model_names(config) | {"tokenizer": config.model.tokenizer or config.model.pretrain}).items():
        locate(flag, name, world=world)
    config = with_adapter_settings(config)
    for note in notes(config, world.size):
        log.info(note)
    _check_saved_step(config)
    if config.sampler.sampler == "vllm":
        check_vllm(config.view(VllmConfig), world)
    inputs = load_inputs(config, grader_workers=min(world.cores, _MAX_GRADER_WORKERS))
    with closing(inputs.scorer), closing(RunFolder()) as folder:
        with world.pulse.during(DOWNLOADING):
            for flag, name in model_names(config).items():
                locate(flag, name, weights=True, world=world)
        claim = world.on_main_with_help(partial(_claim, folder, config, inputs))
        yield Setup(config.with_values(seed=claim.record["seed"]), inputs, claim)


def _check_saved_step(config: Config) -> None:
    model = Path(config.model.pretrain)
    run = stored_run(model.parent.parent if model.parent.name == "saved_models" else model.parent)
    if run and "prompt_template" not in config.given and run.flags["prompt_template"] != config.data.prompt_template:
        log.warning(
            f"--pretrain was trained with --prompt_template {run.flags['prompt_template']}, and this run uses"
            f" {config.data.prompt_template}. --eval_only --pretrain {run.path} evaluates its steps as it did."
        )


def _claim(folder: RunFolder, config: Config, inputs: Inputs, mapper: Mapper) -> ClaimedFolder:
    fingerprint = inputs.problems.fingerprint if inputs.problems else ""
    contents = content_digests(config.model, model_names(config), inputs, mapper)
    return folder.claim(config, fingerprint, inputs.total_steps, mapper, contents)


__getattr__ = old_names(__name__)
