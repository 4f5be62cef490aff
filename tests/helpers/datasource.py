"""Load data as a run would, with the character tokenizer and no model."""

from pathlib import Path
from types import SimpleNamespace

from tiny import ROOT, make_tokenizer

from grpocli.config.resolve import resolve
from grpocli.model.vision.processor import PictureProcessor
from grpocli.prompts.arrow import HubDatasets
from grpocli.prompts.chat_format import read_chat_format
from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.loading import DataLoader
from grpocli.prompts.tasks import TaskResolver
from grpocli.reward.rewards import Rewards

TOKENIZER = make_tokenizer()


def loader(tokenizer=TOKENIZER, opener=None, **flags):
    model = {"pretrain": str(ROOT / "tests" / "format_v1" / "model"), "prompt_data": "unused", "prompt_template": "no"}
    config = resolve(model | flags)
    model_config = SimpleNamespace(model_type="llama", get_text_config=SimpleNamespace)
    pictures = PictureProcessor(config.data, model_config, Path(config.model.pretrain), tokenizer)
    encoder = PromptEncoder(config, read_chat_format(config, model_config, tokenizer), pictures)
    tasks = TaskResolver(config, Rewards(config.reward), encoder)
    return DataLoader(config, encoder, tasks, HubDatasets(), opener)


def encoder(**flags):
    return loader(**flags).encoder


def load(source, **flags):
    return loader(prompt_data=str(source), **flags).training(room=2000)


def benchmarks(**flags):
    return loader(**flags).benchmarks()


def contents(problems):
    prompts = [problems.prompt(index, index) for index in range(len(problems))]
    return [(prompt.question, prompt.answers) for prompt in prompts]


def saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return tmp_path / name
