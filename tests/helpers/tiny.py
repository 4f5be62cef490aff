"""Tiny models, a character tokenizer, data and made-up rollouts, all built on the spot."""

import json
import string
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from grpocli.config.presets import PRESETS
from grpocli.records import ModelInput, Prompt, Reason, Score, StepReward
from grpocli.trajectory import Group, Trajectory, TrajectoryMetadata

ROOT = Path(__file__).parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"
REWARDS = Path(__file__).with_name("rewards.py")
TOKENS = ["<s>", "</s>", "<unk>", "<|end|>", *string.digits, *"+-*=? \n", "\\boxed{", "}", *"abcdef"]
BOS, EOS, END = 0, 1, 3
VOCABULARY = 32  # wider than the tokenizer, as real heads often are

# vLLM's CPU attention needs heads of at least 32.
_SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1}
KINDS = {
    "llama": ("llama", _SHAPE | {"tie_word_embeddings": True}),
    "wide": ("llama", _SHAPE | {"hidden_size": 256, "intermediate_size": 256, "mlp_bias": True}),  # reaches oneDNN
    "in_place": ("olmo", _SHAPE | {"hidden_size": 256, "clip_qkv": 1.0}),  # clamps its projections' outputs
    "qwen2": ("qwen2", _SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 2}),
    "qwen3": ("qwen3", _SHAPE | {"head_dim": 32}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_head": 2, "scale_attn_by_inverse_layer_idx": True}),
    "sliding": ("mistral", _SHAPE | {"sliding_window": 5}),
    "hybrid": ("lfm2", _SHAPE | {"layer_types": ["conv", "full_attention"]}),
    "softcapped": ("gemma2", _SHAPE | {"head_dim": 32}),
    "scaled": ("granite", _SHAPE | {"logits_scaling": 4.0}),
    "fixture": ("llama", _SHAPE | {"hidden_size": 8, "intermediate_size": 8, "tie_word_embeddings": True}),
}


# test_methods.py has the others.
FIRST_PRESETS = ("drgrpo", "grpo", "gspo", "dapo", "cispo", "rloo", "ppo")
RL_PRESETS = [name for name in PRESETS if name != "sft"]


def make_tokenizer(adds_bos=True):
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\\boxed\{|[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]{{ suffix }}"
    )
    return tokenizer


def write_model(path, kind, seed=0):
    model_type, shape = KINDS[kind]
    common = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 2048}
    ids = {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, initializer_range=0.08, **common, **ids, **shape)
    )
    model.generation_config.eos_token_id = [EOS, END]
    model.save_pretrained(path)
    make_tokenizer().save_pretrained(path)


def write_problems(path, count, start=0):
    rows = [{"problem": f"{n}+{n % 7}=", "answer": str(n + n % 7)} for n in range(start, start + count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_prompt(key, token_ids=(BOS,), answers=("1",)):
    return Prompt(key, "", "", ModelInput(np.array(token_ids, dtype=np.int32)), answers, gold_is_value=bool(answers))


def make_trajectory(token_ids=(EOS,), prompt=None, *, truncated=False):
    trajectory = Trajectory.made_up(np.array([BOS], np.int32), np.array(token_ids))
    return replace(trajectory, prompt=prompt or trajectory.prompt, stopped=not truncated)


def spelling(text, prompt, **details):
    """A response with one token for each character, for a scorer that decodes with `characters`."""
    return make_trajectory([*map(ord, text)], prompt, **details)


def characters(token_ids):
    return "".join(map(chr, token_ids))


def make_response(
    reward, token_ids=(EOS,), prompt=None, *, truncated=False, steps=(), text="", reason=Reason.WRONG, outcome=None
):
    steps = tuple(StepReward(*step) for step in steps)
    score = Score(reason, None, reward if outcome is None else outcome, reward, steps=steps)
    return TrajectoryMetadata.of(make_trajectory(token_ids, prompt, truncated=truncated), score, text)


def with_loss_masks(groups, mask_of):
    """`mask_of` gives a response's mask from its tokens' places."""

    def masked(response):
        mask = mask_of(np.arange(response.length))
        trajectory = replace(response.trajectory, loss_mask=array("b", mask.tolist()), sampled=int(mask.sum()))
        return TrajectoryMetadata.of(trajectory, response.score)

    return [replace(group, responses=tuple(map(masked, group.responses))) for group in groups]


def to_pack(prompt_ids, token_ids):
    prompt = make_prompt(0, prompt_ids)
    return prompt, make_response(0, token_ids, prompt)


def make_groups(count=4, size=4, seed=0, *, with_steps=False):
    """With shared prefixes, a repeated response, a truncated one, and a last group whose rewards are all equal."""
    rng, groups = np.random.default_rng(seed), []
    for key in range(count):
        sequences = [[*rng.integers(4, VOCABULARY, rng.integers(0, 12)), EOS] for _ in range(size)]
        sequences[1] = sequences[0] if key == 0 else [*sequences[0][:2], *sequences[1]]
        rewards = [0.97] * size if key == count - 1 and count > 1 else rng.random(size).tolist()
        steps = [
            [(end, rng.random()) for end in sorted({len(ids) // 2, len(ids) - 1}) if with_steps] for ids in sequences
        ]
        prompt = make_prompt(key, [BOS, 5, 6, *rng.integers(4, VOCABULARY, rng.integers(1, 8))])
        reasons = [Reason.CORRECT if reward > 0.5 else Reason.WRONG for reward in rewards]
        responses = (
            make_response(rewards[at], sequences[at], prompt, truncated=at == 2, steps=steps[at], reason=reasons[at])
            for at in range(size)
        )
        groups.append(Group(prompt, tuple(responses)))
    return groups
