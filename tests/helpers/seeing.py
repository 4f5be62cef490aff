"""Tiny models that take pictures, each under its family's real chat template, and transformers' own way to run them."""

import io
import json
import re
import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from families import EXPERTS, HEADS, MROPE, QWEN3_5, QWEN_TOWER, TEXT, VIT, rewrite_weights
from PIL import Image
from reciters import byte_tokenizer, real_template
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageTextToText

from grpocli.config.resolve import resolve
from grpocli.startup.inputs import load_inputs

_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_GEMMA_TOKENS = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_TILE_TOKENS = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_TOWER = VIT | {"initializer_range": 0.08}


def _qwen(template, processor, text, patch, **tower):
    side = 2 * patch
    if template != "qwen2_5_vl":  # as the real configs say; transformers assumes it, and vLLM reads it
        text = text | {"rope_parameters": text["rope_parameters"] | {"mrope_interleaved": True}}
    size = {"shortest_edge": 2 * side**2, "longest_edge": 200 * side**2}
    return {
        "template": template,
        "end": "<|im_end|>",
        "ids": _QWEN_TOKENS,
        "config": {"text_config": text, "vision_config": QWEN_TOWER | {"patch_size": patch} | tower},
        "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch, "size": size},
        "processor": {"processor_class": processor},
    }


def _smol(name):
    sizes = {"size": {"longest_edge": 112}, "max_image_size": {"longest_edge": 28}}
    return {
        "template": "smolvlm",
        "end": "<end_of_utterance>",
        "ids": {"image_token_id": "<image>"},
        "words": _TILE_TOKENS,
        "config": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": _TOWER | {"patch_size": 7}},
        "images": {"image_processor_type": f"{name}ImageProcessor"} | sizes,
        "processor": {"processor_class": f"{name}Processor", "image_seq_len": 4},
    }


_DEEPSTACK = {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_MOE = EXPERTS | {"num_experts": 4}
SEEING = {
    "idefics3": _smol("Idefics3"),
    "qwen3_vl": _qwen("qwen3_vl", "Qwen3VLProcessor", HEADS | MROPE, 16, **_DEEPSTACK),
    "gemma3": {
        "template": "gemma3",
        "end": "<end_of_turn>",
        "ids": {f"{name}_index": token for name, token in _GEMMA_TOKENS.items()},
        "words": ["\n", "\n\n", "\n\n\n", "\n\n\n\n"],
        "named": _GEMMA_TOKENS,
        "config": {
            "text_config": HEADS | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
            "vision_config": _TOWER | {"image_size": 56},
            "mm_tokens_per_image": 16,
        },
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 56, "width": 56}},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 16},
    },
    "qwen3_5": _qwen("qwen3_5_nothink", "Qwen3VLProcessor", QWEN3_5, 16, num_position_embeddings=4),
    "qwen2_5_vl": _qwen("qwen2_5_vl", "Qwen2_5_VLProcessor", TEXT | MROPE, 14, fullatt_block_indexes=[0]),
    "llava": {
        "template": "llava_next",
        "end": "</s>",
        "ids": {"image_token_index": "<image>"},
        "config": {
            "text_config": TEXT | {"model_type": "llama"},
            "vision_config": _TOWER | {"model_type": "clip_vision_model"},
            "vision_feature_layer": -1,
        },
        "images": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 28}, "crop_size": 28},
        "processor": {
            "processor_class": "LlavaProcessor",
            "patch_size": 14,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    },
    "mistral3": {
        "template": "mistral_medium_3_5",
        "end": "</s>",
        "ids": {"image_token_index": "[IMG]"},
        "words": ["[IMG_BREAK]", "[IMG_END]"],
        "config": {
            "text_config": HEADS | {"model_type": "mistral"},
            "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 32, "image_size": 280},
        },
        "images": {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 280}, "patch_size": 14},
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2},
    },
    "smolvlm": _smol("SmolVLM"),
    "qwen3_vl_moe": _qwen("qwen3_vl", "Qwen3VLProcessor", HEADS | MROPE | _MOE, 16, **_DEEPSTACK),
    "qwen3_5_moe": _qwen(
        "qwen3_5_nothink",
        "Qwen3VLProcessor",
        QWEN3_5 | _MOE | {"shared_expert_intermediate_size": 32},
        16,
        num_position_embeddings=4,
    ),
}


def write_seeing(path, family, seed=0):
    parts = json.loads(json.dumps(SEEING[family]))  # configs change the dictionaries that they are given
    words = [*parts["ids"].values(), *parts.get("words", ())]
    # Mistral's opens with a long system message of its own.
    template = re.sub(r"(?s)(default_system_message = ').*?(' %})", r"\1Help.\2", real_template(parts["template"]))
    tokenizer = byte_tokenizer(template, words, eos=parts["end"])
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(path)
    settings = json.loads((path / "tokenizer_config.json").read_text()) | parts.get("named", {})
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    parts["config"]["text_config"] |= ends | {"vocab_size": 384, "max_position_embeddings": 2048}
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in parts["ids"].items()}
    config = AutoConfig.for_model(family, **parts["config"], **ids)
    if family in ("idefics3", "smolvlm"):
        config.pad_token_id = None
    torch.manual_seed(seed)
    model = AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma's starts at 0, where no picture would matter.
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(path)
    if family in ("gemma3", "llava"):  # as the published checkpoints name them, which is how vLLM reads them
        published = partial(re.sub, r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.")
        rewrite_weights(path, lambda weights: {published(name): each for name, each in weights.items()})
    (path / "preprocessor_config.json").write_text(json.dumps(parts["images"]))
    (path / "processor_config.json").write_text(json.dumps(parts["processor"]))
    return str(path)


def noise(seed, width=90, height=60):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def write_picture_problems(folder):
    """Two pictures behind the same words, a row with two, and a row with none."""
    for name, size in {"a": (90, 60), "b": (90, 60), "c": (40, 130)}.items():
        noise(ord(name), *size).save(folder / f"{name}.png")
    rows = [
        {"problem": "<image>Count.", "images": ["a.png"]},
        {"problem": "<image>Count.", "images": ["b.png"]},
        {"problem": "Is <image> like <image>?", "images": ["c.png", "a.png"]},
        {"problem": "Count to 7.", "images": []},
    ]
    (folder / "pictures.jsonl").write_text("".join(json.dumps(row | {"answer": "7"}) + "\n" for row in rows))
    return str(folder / "pictures.jsonl")


def inputs_of(flags):
    return load_inputs(resolve(flags), grader_workers=1)


def own_processor(folder):
    """transformers' whole processor. It is built without its part for videos, which would need torchvision."""
    settings = json.loads((Path(folder) / "processor_config.json").read_text())
    name = settings.pop("processor_class").replace("SmolVLM", "Idefics3")  # SmolVLM's would need num2words too
    kind = _pixtral_processor() if name == "PixtralProcessor" else getattr(transformers, name)
    parts = {"tokenizer": transformers.PreTrainedTokenizerFast.from_pretrained(folder)}
    parts["image_processor"] = AutoImageProcessor.from_pretrained(folder)
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**parts, **settings)


def _pixtral_processor():
    """Its module takes a function from the one that needs torchvision. Pillow's has that function too."""
    folder = "transformers.models.pixtral"
    if not find_spec("torchvision"):
        sys.modules[f"{folder}.image_processing_pixtral"] = import_module(f"{folder}.image_processing_pil_pixtral")
    return import_module(f"{folder}.processing_pixtral").PixtralProcessor


def own_inputs(processor, text, images, **options):
    """With the types of the tokens, from which transformers works out positions and masks."""
    named = {"images": [images], **options} if images else {}
    return dict(processor(text=[text], add_special_tokens=False, return_tensors="pt", **named))


def own_logprobs(model, inputs, response, temperature=1.0):
    """From transformers' own forward pass over one response, which runs the tower."""
    length, tokens = inputs["input_ids"].shape[1], torch.tensor([list(response)])
    whole = {name: value for name, value in inputs.items() if name != "attention_mask"}
    whole["input_ids"] = torch.cat([inputs["input_ids"], tokens], dim=1)
    for name in {"token_type_ids", "mm_token_type_ids"} & whole.keys():
        whole[name] = torch.cat([inputs[name], torch.zeros_like(tokens)], dim=1)
    logits = model(**whole).logits[0, length - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, tokens.T).squeeze(1)
