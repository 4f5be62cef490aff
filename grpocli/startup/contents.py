"""Digests of the files that flags name, so that resuming compares what they hold and not how they are spelt."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from grpocli.cluster.world import Mapper
from grpocli.config.sections import ModelConfig
from grpocli.config.values import is_example
from grpocli.model.files import weight_files
from grpocli.model.source import locate
from grpocli.prompts.solutions import Use
from grpocli.reward.plugins import Plugin
from grpocli.reward.process import PluginSource
from grpocli.startup.inputs import Inputs
from grpocli.storage.checkpoint import checksums
from grpocli.task import BUILT_IN

_MODEL_SETTINGS = ("config.json", "adapter_config.json")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")


def content_digests(model: ModelConfig, models: dict[str, str], inputs: Inputs, mapper: Mapper) -> dict[str, str]:
    """By flag. `models` are the names of those that the run loads, and `mapper` shares out the reading."""
    digests = {flag: _files_digest(_model_files(flag, name), mapper) for flag, name in models.items()}
    folder = locate("tokenizer", model.tokenizer or model.pretrain).tokenizer_folder
    digests["tokenizer"] = _files_digest([folder / name for name in _TOKENIZER_FILES], mapper)
    digests["prompt_template"] = _digest(inputs.encoder.template_text)
    if benchmarks := inputs.data.benchmarks:
        digests["eval_data"] = _digest(sorted((name, rows.ids_digest) for name, rows in benchmarks.items()))
    if inputs.problems and Use.of(inputs.config) is not Use.NONE:
        digests["solution_key"] = inputs.problems.solutions_digest()
    if inputs.rewards.plugins:
        digests["reward_fn"] = _rewards_digest(inputs)
    if partners := inputs.partners:
        digests["tool"] = _digest(list(partners.toolbox.schemas), partners.toolbox.sources)
        digests["env"] = _digest(partners.env and (partners.env.factory.__name__, partners.env.source))
    if isinstance(inputs.step_source, PluginSource):
        digests["process_reward"] = _plugin_digest(inputs.step_source.plugin, inputs)
    return digests | {flag: _digest(source) for flag, source in inputs.objective_sources.items()}


def _model_files(flag: str, name: str) -> list[Path]:
    source = locate(flag, name, weights=True)
    folders = [source.folder, *([source.adapter] if source.adapter else [])]
    return [
        file for folder in folders for file in (*weight_files(folder), *(folder / each for each in _MODEL_SETTINGS))
    ]


def _files_digest(files: Iterable[Path], mapper: Mapper) -> str:
    return _digest(checksums([file for file in files if file.is_file()], mapper))


def _rewards_digest(inputs: Inputs) -> str:
    terms, plugins = inputs.rewards.terms, inputs.rewards.plugins
    functions = [term for term in terms if term.name != BUILT_IN]
    weights = (sum(term.weight for term in terms if term.name == BUILT_IN), *(term.weight for term in functions))
    sources = [(term.source, term.name, term.weight) for term in terms if term.source]
    return _digest(weights, *(_plugin_digest(plugins[term.name], inputs) for term in functions), *sources)


def _plugin_digest(plugin: Plugin, inputs: Inputs) -> str:
    columns = inputs.problems.columns_digest(plugin.reads_column) if inputs.problems else ""
    source = b"" if is_example(plugin.spec) else plugin.source  # an example changes with the package
    return _digest(plugin.name.rpartition(":")[2], source, columns)


def _digest(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=8).hexdigest()
