"""Check the models that the flags name, from their configs alone."""

import logging
import os
from pathlib import Path
from typing import Any

import torch

from grpocli.cluster.world import World
from grpocli.config.checks import check
from grpocli.config.config import Config
from grpocli.config.resolve import with_adapters_rate
from grpocli.errors import Unavailable, UserError
from grpocli.model import metadata
from grpocli.model.adapters import add_lora, add_saved_adapter, coverage_note, read_adapter_config
from grpocli.model.files import ADAPTER_CONFIG
from grpocli.model.quantised import quantisation
from grpocli.model.source import commits, locate, use_revisions
from grpocli.model.tokenizer import load_tokenizer
from grpocli.reward.process import names_a_model

log = logging.getLogger(__name__)


def model_names(config: Config) -> dict[str, str]:
    """By flag, each model whose weights this run loads."""
    model, trains = config.model, not config.mode.eval_only
    reward_model = config.reward.process_reward
    names = {
        "pretrain": model.pretrain,
        "ref_pretrain": trains and config.objective.has_reference and model.ref_pretrain,
        "critic_pretrain": trains and config.objective.has_critic and model.critic_pretrain,
        "teacher": trains and config.objective.teacher,
        "process_reward": trains and names_a_model(reward_model) and reward_model,
    }
    return {flag: name for flag, name in names.items() if name}


def find_models(config: Config, world: World | None = None) -> Config:
    """Fetch all but the models' weights, and complete the flags from them. Given a `world`, a collective."""
    asked = {config.model.pretrain: config.model.revision} if config.model.revision else {}
    use_revisions(asked | dict(config.pins.revisions))
    config = as_evaluated(config, world)
    for flag, name in (model_names(config) | {"tokenizer": config.model.tokenizer or config.model.pretrain}).items():
        locate(flag, name, world=world)
    return _with_adapter_settings(config.with_pins(revisions={**config.pins.revisions, **commits()}))


def as_evaluated(config: Config, world: World | None) -> Config:
    """Under --eval_only, a saved LoRA model stands for its adapter, whose change half precision would round away."""
    folder = Path(config.model.pretrain).expanduser()
    if not (config.mode.eval_only and os.path.isfile(folder / "adapter" / ADAPTER_CONFIG)):
        return config
    try:
        locate("pretrain", str(folder / "adapter"), world=world)
    except Unavailable as problem:
        log.warning(f"Evaluating the merged model, which only --no-bf16 keeps whole. {problem}")
        return config
    return config.with_values(pretrain=str(folder / "adapter"), tokenizer=config.model.tokenizer or str(folder))


def _with_adapter_settings(config: Config) -> Config:
    """Where --pretrain is an adapter, the LoRA flags are that adapter's."""
    folder = locate("pretrain", config.model.pretrain).adapter
    if folder is None:
        return config
    adapter = read_adapter_config(folder)
    values = config.values()
    settings = {"lora_rank": adapter.r, "lora_alpha": adapter.lora_alpha}
    for flag in sorted(config.given & settings.keys()):
        if values[flag] != settings[flag]:
            raise UserError(
                f"--pretrain is an adapter with --{flag} {settings[flag]}, not {values[flag]}."
                f" Remove --{flag} to continue it, or start from the merged model."
            )
    if "target_modules" in config.given:
        log.info("No effect: --target_modules (the adapter in --pretrain has its own).")
    if config.objective.has_reference and not config.model.ref_pretrain:
        settings["ref_pretrain"] = config.model.pretrain  # the starting policy is not the base
    config = with_adapters_rate(config.with_values(**settings))
    check(config)
    return config


def _skeleton(flag: str, name: str, trusted: bool) -> Any:
    skeleton = metadata.skeleton(flag, metadata.load_config(flag, name, trusted), trusted)
    if adapter := locate(flag, name).adapter:
        add_saved_adapter(skeleton, adapter)
    return skeleton


def check_models(config: Config) -> tuple[Any, int]:
    """The policy's config, and the context that every model in the run allows."""
    model, trusted = config.model, config.model.trust_remote_code
    skeleton = _skeleton("pretrain", model.pretrain, trusted)
    policy = skeleton.config
    if (method := quantisation(policy)) and config.sampler.sampler == "vllm":
        raise UserError(
            f"--pretrain is quantised with {method}, and vLLM cannot take dense weights in its place."
            " Use the model that it was made from, or --sampler torch, which also saves a dense model."
        )
    shapes = [each.shape for each in skeleton.parameters()]
    if model.gradient_checkpointing and not skeleton.supports_gradient_checkpointing:
        raise UserError(f"A {policy.model_type} model has no gradient checkpointing. Remove --gradient_checkpointing.")
    if model.lora_rank and locate("pretrain", model.pretrain).adapter is None:
        with torch.device("meta"):
            add_lora(skeleton, model)
        if note := coverage_note(skeleton, model):
            log.info(note)
    context = metadata.context_length(policy)
    names = model_names(config)
    for flag in sorted(names.keys() & {"ref_pretrain", "critic_pretrain", "teacher"}):
        other = _skeleton(flag, names[flag], trusted)
        if other.config.get_text_config().vocab_size < policy.get_text_config().vocab_size:
            raise UserError(f"--{flag} has a smaller vocabulary than --pretrain. Choose a model with the same one.")
        is_overwritten = flag == "ref_pretrain" and config.objective.ref_update_steps
        if is_overwritten and shapes != [each.shape for each in other.parameters()]:
            raise UserError("--ref_update_steps copies the policy into --ref_pretrain. Choose one of its shape.")
        context = min(context, metadata.context_length(other.config))
    if (config.sampler.max_model_len or 0) > context:
        raise UserError(f"--max_model_len {config.sampler.max_model_len} exceeds the model's {context}. Lower it.")
    return policy, config.sampler.max_model_len or context


def check_teachers_tokenizer(teacher: str, tokenizer: Any, trusted: bool) -> None:
    """It may have further tokens, but it must read the policy's as the policy means them."""
    theirs = load_tokenizer("teacher", teacher, trusted).get_vocab()
    differing = sorted((index, token) for token, index in tokenizer.get_vocab().items() if theirs.get(token) != index)
    if differing:
        raise UserError(
            f"The tokenizer of --teacher differs from the policy's in {len(differing):,} tokens, such as"
            f" {differing[0][1]!r}. Choose a teacher of the same family."
        )
