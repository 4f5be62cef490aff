"""From the flags that a user gave to a checked Config. Precedence: default < inherited < preset < demo < flag.

Where no flag is given, a stored run that is continued keeps the value that it began with.
"""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from grpocli.config import continuing, oat, runs
from grpocli.config.checks import check
from grpocli.config.config import FLAGS, Config
from grpocli.config.other_trainers import our_flag_for
from grpocli.config.presets import (
    DAPO_OVERLONG_SHARE,
    DEMO_METHOD,
    ENV_SOURCE,
    IMITATION,
    PRESETS,
    Values,
    allows_carrying,
    demo_values,
    expand,
    preset_values,
)
from grpocli.errors import UserError
from grpocli.redaction import remember_secrets

_ALIASES = {flag.alias: name for name, flag in FLAGS.items() if flag.alias}
_TOP_K_TO_RENORMALISE = 256  # the learner remembers this many ids for each token
_LONGEST_TO_CORRECT_WHOLE, _CAP_OF_A_RESPONSE = 512, 8.0
_HELD_OUT = ("eval_data", "max_eval", "val_size", "prompt_data")  # what says which problems a run was evaluated on
_SETS_ANOTHER = {
    "steps_per_generation": "train_batch_size",
    "seed": "rnd_seed",
    "rnd_seed": "seed",
    "resume_tag": "resume_dir",
}


def resolve(flags: Mapping[str, Any]) -> Config:
    """Build a Config from flag names and their values, given as text or already typed."""
    remember_secrets(flags)
    flags = oat.translate(flags)
    parsed = _parse(flags)
    given = _with_inherited(parsed)
    values = {name: flag.default for name, flag in FLAGS.items()}
    demo = given.get("demo", False)
    demo_sizes = demo_values(given.get("demo_task"), has_tool=bool(given.get("tool"))) if demo else {}
    for layer in (DEMO_METHOD if demo else {}, PRESETS.get(given.get("preset", ""), {}), demo_sizes, given):
        values |= expand(layer)
    if values["preset"] == "sft":
        values |= IMITATION
    if values["fast"] and "partial_rollouts" not in given:
        values["partial_rollouts"] = allows_carrying(values)
    if "seed" in parsed and parsed.get("rnd_seed") and list(parsed).index("seed") > list(parsed).index("rnd_seed"):
        values["rnd_seed"] = False
    kept = continuing.kept_from_stored_run(values, given)
    _correct_carried_responses(values, given)
    values |= kept.values
    _derive(values, given)
    if "save_best" not in given and "save_best" not in kept.values:
        values["save_best"] = _best_by_default(values)
    named = {*given, *(_ALIASES.get(name, name) for name in flags), *kept.given}
    config = Config.from_values(values, frozenset(named), kept.pins)
    config = with_adapters_rate(replace(config, kept=frozenset(kept.values), continued=kept.continued))
    check(config)
    return config


def with_adapters_rate(config: Config) -> Config:
    """A preset's learning rate is for all the weights. Adapters need a higher one to learn as fast."""
    preset, is_chosen = config.objective.preset, "learning_rate" in config.given | config.kept or config.mode.demo
    if preset is None or is_chosen or not config.model.lora_rank:
        return config
    return config.with_values(learning_rate=preset_values(preset, has_adapters=True)["learning_rate"])


def _best_by_default(values: Values) -> str | None:
    """Held-out problems are there to choose a model by, and a late collapse must not lose it."""
    is_evaluated = values["val_size"] and values["eval_steps"] > 0 and not (values["eval_only"] or values["dry_run"])
    return "validation" if is_evaluated else None


def _parse(flags: Mapping[str, Any]) -> Values:
    parsed = {}
    for spelling, value in flags.items():
        name = _ALIASES.get(spelling, spelling)
        if name in FLAGS:
            parsed[name] = FLAGS[name].parse(value)
        elif name not in oat.SWITCHES and name not in oat.VALUED:
            close = difflib.get_close_matches(name, FLAGS, n=1)
            hint = our_flag_for(name) or (f"Did you mean --{close[0]}?" if close else "--help_all lists them.")
            raise UserError(f"There is no flag --{name}. {hint}")
    return parsed


def _with_inherited(given: Values) -> Values:
    """Add the flags of an earlier run and a recipe's defaults, less what `given` or its preset decides."""
    given = runs.point_at_saved_models(given)
    inherited = runs.evaluation_flags(given["eval_run"]) if given.get("eval_run") else {}
    if given.get("eval_only") and given.get("pretrain") and not {"eval_run", "prompt_template"} & given.keys():
        inherited = runs.prompting_flags(given["pretrain"])
    if given.get("flags_from"):
        inherited |= runs.flags_to_repeat(runs.require_run("flags_from", given["flags_from"]))
    if given.get("export_sft"):
        inherited = {name: value for name, value in inherited.items() if name not in _HELD_OUT}
    for default in given.get("default", ()):
        name, has_value, value = default.partition("=")
        if not has_value:
            raise UserError(f"--default {default}: write it as NAME=VALUE, such as beta=0.")
        inherited[name.replace("-", "_")] = value
    decided = {*expand(PRESETS.get(given.get("preset", ""), {})), *expand(given)}
    decided |= {other for name, other in _SETS_ANOTHER.items() if name in decided}
    inherited = _parse(oat.translate(inherited))
    return {name: value for name, value in inherited.items() if name not in decided} | given


def _correct_carried_responses(values: Values, given: Values) -> None:
    """A long response ends under newer weights than a short one, and only a weight for all of it undoes that bias.

    Over many more tokens that weight would be mostly the sampler's rounding. It is capped, so it fails where the
    weights move far, and short responses fill the sampler as well when they are carried for only one step.
    """
    is_open = "sampler_correction" not in given and values["tis_c"] is not None and values["surrogate"] != "dppo"
    is_short = values["generate_max_length"] <= _LONGEST_TO_CORRECT_WHOLE
    if values["partial_rollouts"] and is_short and "max_staleness" not in given:
        values["max_staleness"] = 1
    if values["partial_rollouts"] and values["max_staleness"] and is_open and is_short:
        values["sampler_correction"], values["tis_c"] = "sequence_truncate", given.get("tis_c", _CAP_OF_A_RESPONSE)


def _derive(values: Values, given: Values) -> None:
    values["train_batch_size"] = _train_batch_size(values, given)
    if values["preset"] == "dapo" and "overlong_buffer" not in given:
        values["overlong_buffer"] = int(values["generate_max_length"] * DAPO_OVERLONG_SHARE)
    if values["renormalise"] and values["top_p"] < 1 and values["top_k"] <= 0:
        values["top_k"] = _TOP_K_TO_RENORMALISE
    if values["advantage"] == "pass_at_k" and values["pass_k"] is None:
        values["pass_k"] = max(1, values["num_samples"] // 2)
    if values["prompt_template"] == "r1" and "answer_format" not in given:
        values["answer_format"] = "answer_tags"
    has_training_limit = not values["eval_only"] or "generate_max_length" in given or values["demo"]
    if values["eval_generate_max_length"] is None and has_training_limit:
        values["eval_generate_max_length"] = values["generate_max_length"]
    if values["demo"] and "eval_data" not in given and "prompt_data" in given:
        values["eval_data"] = None
    if values["env"] and values["prompt_data"] is None:
        values["prompt_data"] = ENV_SOURCE
        values["eval_data"] = values["eval_data"] if "eval_data" in given or values["val_size"] else ENV_SOURCE
    if values["train_batch_size_per_device"] and not given.get("max_tokens_per_device"):
        full_length = values["prompt_max_length"] + values["generate_max_length"]
        values["max_tokens_per_device"] = values["train_batch_size_per_device"] * full_length


def _train_batch_size(values: Values, given: Values) -> int:
    responses = values["rollout_batch_size"] * values["num_samples"]
    rollout = (
        f"A step has --rollout_batch_size {values['rollout_batch_size']} × --num_samples {values['num_samples']}"
        f" = {responses} responses"
    )
    size, updates = values["train_batch_size"], values["steps_per_generation"]
    if updates is not None:
        if responses % updates:
            raise UserError(
                f"{rollout}, which --steps_per_generation {updates} does not divide"
                f" ({responses} / {updates} = {responses / updates:.4g}). Choose a divisor of {responses}."
            )
        if "train_batch_size" in given and size * updates != responses:
            raise UserError(
                f"{rollout}, but --train_batch_size {size} × --steps_per_generation {updates} = {size * updates}."
                " Give only one of the two."
            )
        return responses // updates
    if "train_batch_size" not in given:
        size = min(size, responses)
    if responses % size:
        fitting = max(divisor for divisor in range(1, min(size, responses) + 1) if responses % divisor == 0)
        raise UserError(
            f"{rollout}, which --train_batch_size {size} does not divide"
            f" ({responses} / {size} = {responses / size:.4g}). Try --train_batch_size {fitting}."
        )
    return size
