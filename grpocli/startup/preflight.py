"""Everything that can refuse a run, done before any weights load."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from grpocli.cluster.devices import has_native_bf16
from grpocli.cluster.heartbeat import DOWNLOADING
from grpocli.cluster.world import Mapper, World
from grpocli.config.config import Config
from grpocli.config.hardware import settle
from grpocli.config.memory.footprint import Footprint
from grpocli.config.notes import notes
from grpocli.config.views import VllmConfig
from grpocli.inference.vllm_sampler import check_vllm
from grpocli.model.source import locate
from grpocli.pictures import PICTURE_FOLDER
from grpocli.prompts.validation import VALIDATION_FILE, validation_text
from grpocli.report.sft_file import check_destination
from grpocli.startup.contents import content_digests
from grpocli.startup.inputs import Inputs, load_inputs
from grpocli.startup.memory import plan_run, recorded_plan
from grpocli.startup.models import find_models, model_names
from grpocli.storage.files import reporting_failure, write_text
from grpocli.storage.folder import ClaimedFolder, RunFolder
from grpocli.storage.record import new_record
from grpocli.storage.upgrade import has_same_prompts, is_upgrade

log = logging.getLogger(__name__)

_MAX_GRADER_WORKERS = 8


@dataclass(frozen=True)
class Setup:
    """A run that has passed its checks and holds its folder."""

    config: Config  # with the device, precision, sampler, seed and memory settled
    footprint: Footprint
    inputs: Inputs
    claim: ClaimedFolder


@contextmanager
def preflight(config: Config, world: World) -> Iterator[Setup]:
    """A collective. The run folder stays locked, and the sandbox alive, until the block ends."""
    world.heartbeat.restart()
    config = settle(config, world.device.type, world.size, native_bf16=has_native_bf16(world.device.type))
    if destination := config.mode.export_sft:
        world.on_main(lambda: check_destination(destination))
    config = find_models(config, world)
    for note in notes(config):
        log.info(note)
    if config.sampler.sampler == "vllm":
        check_vllm(config.view(VllmConfig), world)
    inputs = load_inputs(config, grader_workers=min(world.cores, _MAX_GRADER_WORKERS), world=world)
    with closing(inputs), closing(RunFolder()) as folder:
        config, footprint = plan_run(inputs.config, inputs.context, inputs.picture_sizes, world)
        with world.heartbeat.during(DOWNLOADING):
            for flag, name in model_names(config).items():
                locate(flag, name, weights=True, world=world)
        claim = world.on_main_with_help(partial(_claim, folder, inputs, config))
        config = config.with_values(seed=claim.record["seed"]).with_pins(data_start=claim.record["data_start"])
        yield Setup(config, footprint, replace(inputs, total_steps=claim.record["total_steps"]), claim)


def _claim(folder: RunFolder, inputs: Inputs, planned: Config, mapper: Mapper) -> ClaimedFolder:
    """The record keeps the planner's choices apart from the flags, since they may differ when the run resumes."""
    config, problems = replace(inputs.config, pins=planned.pins), inputs.problems
    findings = {
        "data_fingerprint": problems.fingerprint if problems else "",
        "data_is_verbatim": problems is None or problems.is_verbatim,
        "prompts": len(problems or ()),
        "epoch_prompts": len(problems or ()),  # what the steps are counted from; a run that goes on keeps its own
        "benchmarks": {name: rows.ids_digest for name, rows in inputs.data.benchmarks.items()},
        "contents": content_digests(config.model, model_names(config), inputs, mapper),
        "memory_plan": recorded_plan(planned),
        "chat_format": inputs.chat_format.summary(),
    }
    held_out = inputs.data.held_out.ids if inputs.data.held_out else ()
    claim = folder.claim(config, new_record(config, inputs.total_steps, findings), mapper, held_out)
    if problems and inputs.data.held_out:
        paths = partial(inputs.pictures.store.paths, folder=claim.path / PICTURE_FOLDER)
        with reporting_failure(claim.path / PICTURE_FOLDER):
            held_out_text = validation_text(inputs.data.held_out, paths)
        write_text(claim.path / VALIDATION_FILE, held_out_text)
    if problems and claim.checkpoint and is_upgrade(claim.checkpoint.manifest["run"], claim.record):
        claim = replace(claim, has_same_prompts=has_same_prompts(claim.checkpoint, claim.record, problems))
    return claim
