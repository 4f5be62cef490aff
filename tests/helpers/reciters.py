"""Tiny models under real chat templates, which TRL's package holds. Each recites a fixed response to any prompt."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_CONTROL_TOKEN = re.compile(
    r"<[|｜][^\s<>]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:think|assistant)>|</s>|\[/?[A-Z_]{4,}\]"
)
_WIDTH = 64


def real_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def byte_tokenizer(template=None, words=(), eos="<|endoftext|>"):
    """It has the template's control tokens, and one token for each of the `words`."""
    core = Tokenizer(models.BPE({byte: at for at, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(dict.fromkeys([eos, "<s>", *_CONTROL_TOKEN.findall(template or "")])))
    core.add_tokens(list(words))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=eos, bos_token="<s>")
    tokenizer.chat_template = template
    return tokenizer


def write_reciter(folder, script, template=None, model_type="llama", eos="<|endoftext|>"):
    """Each token of the `script` leads to the next, so they must all differ. The configs name only `eos`."""
    tokenizer = byte_tokenizer(template, [word for word in script if len(word) > 1], eos)
    shape = {"hidden_size": _WIDTH, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "head_dim": 32, "max_position_embeddings": 8192}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, tie_word_embeddings=False, **shape, **ids, **sizes)
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.fill_("norm" in name)
        embeddings = model.get_input_embeddings().weight
        embeddings[:, 0] = 1
        for place, token in enumerate(tokenizer.convert_tokens_to_ids(script)):
            model.lm_head.weight[token, place] = 4
            embeddings[token] = torch.eye(_WIDTH)[place + 1]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_babbler(folder, words):
    """A random model that writes only these words and its end token, in an order that depends on its context."""
    tokenizer = byte_tokenizer(words=[word for word in words if len(word) > 1])
    shape = {"hidden_size": _WIDTH, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    sizes = {"vocab_size": len(tokenizer), "num_hidden_layers": 2, "max_position_embeddings": 2048}
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", tie_word_embeddings=False, initializer_range=0.08, **shape, **ids, **sizes)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.get_input_embeddings().weight[:, 0] = 5
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tokenizer.convert_tokens_to_ids([*words, tokenizer.eos_token]), 0] = 3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
