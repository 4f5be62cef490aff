"""Each family's tokens, log-probs and gradient are those of transformers' own processor and forward pass."""

import pickle
import random
from array import array
from dataclasses import replace

import numpy as np
import pytest
import torch
from families import load_original_class
from harness import TOLERANCE, on_two_ranks, record_updates, relative_error
from PIL import Image
from seeing import SEEING, encoded, inputs_of, own_inputs, own_logprobs, own_processor
from tiny import make_response, make_trajectory

from grpocli.config.resolve import resolve
from grpocli.model.vision.tower import Tower
from grpocli.run import open_run
from grpocli.startup import wiring
from grpocli.trajectory import Group

QUICK = ("qwen3_vl", "gemma3")
FAMILIES = [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in SEEING]


def as_transformers_reads(prompt, pictures, processor):
    """The template is rendered from content parts, as a user of the model would do it."""
    messages = []
    for message in prompt.messages:
        words = message["content"].split("<image>")
        parts = [part for text in words for part in ({"type": "image"}, {"type": "text", "text": text})][1:]
        messages.append(message | {"content": [part for part in parts if part.get("text") != ""]})
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    options = pictures.family.options(prompt.input.pictures[0].resolution) if prompt.pictures else {}
    return own_inputs(processor, text, [pictures.store.open(each) for each in prompt.pictures], **options)


def error_of_gradient(world, flags, rows=range(4)):
    """Against Dr. GRPO's first update, written from its formula."""
    exact = {"preset": "drgrpo", "adam_beta_1": 0, "max_norm": 0, "steps_per_generation": 1}
    model, processor = load_original_class(flags["pretrain"]), own_processor(flags["pretrain"])
    rng, groups, loss = np.random.default_rng(0), [], 0
    with open_run(resolve(flags | exact | {"rollout_batch_size": len(rows)}), world) as run:
        for key in rows:
            prompt, responses = run.inputs.problems.prompt(key, key), []
            theirs, rewards = as_transformers_reads(prompt, run.inputs.pictures, processor), rng.random(4)
            assert theirs["input_ids"][0].tolist() == prompt.token_ids.tolist()
            for reward in rewards:
                ids = [40, *rng.integers(40, 44, rng.integers(1, 7)).tolist()]
                logprobs = own_logprobs(model, theirs, ids)
                loss -= (reward - rewards.mean()) * logprobs.sum() / (4 * len(rows) * flags["generate_max_length"])
                response = make_response(reward, ids, prompt)
                sampled = replace(response.trajectory, logprobs=array("f", logprobs.tolist()), is_given=False)
                responses.append(replace(response, trajectory=sampled))
            groups.append(Group(prompt, tuple(responses)))
        _, gradients = record_updates(run.learner)
        metrics, _ = run.learner.train(groups, step=1)
    loss.backward()
    expected = {f"policy/model.{name}": each.grad for name, each in model.named_parameters()}
    assert not any(word in name for name in gradients[0] for word in ("vis", "connector", "projector"))
    assert metrics["train/sampler_learner_logprob_gap_max"] < 2e-5
    return relative_error(gradients[0], {name: expected[name] for name in gradients[0]})


def errors_of(world, variants):
    return [error_of_gradient(world, flags, rows) for flags, rows in variants]


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradient_are_those_of_transformers(world, flags, seeing, family):
    assert error_of_gradient(world, flags | {"pretrain": seeing(family)}) < TOLERANCE


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=pytest.mark.slow if each in QUICK else pytest.mark.sweep) for each in SEEING]
)
def test_so_they_are_on_two_ranks_of_which_one_may_have_no_picture(flags, seeing, family):
    flags |= {"pretrain": seeing(family), "gradient_checkpointing": True}
    cases = [(2, range(4)), (2, (0, 3)), (3, range(4)), (3, (0, 3))]
    variants = [
        (flags | {"zero_stage": stage, "run_dir": f"{flags['run_dir']}{number}"}, rows)
        for number, (stage, rows) in enumerate(cases)
    ]
    assert max(on_two_ranks(errors_of, variants)) < TOLERANCE


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "mistral3"])
def test_a_picture_of_any_size_is_spelt_as_the_processor_spells_it(flags, seeing, family):
    rng, processor = random.Random(0), own_processor(seeing(family))
    encoder = inputs_of(flags | {"pretrain": seeing(family), "max_image_tokens": None}).encoder
    pictures = encoder.pictures
    for _ in range(40):
        image = Image.new("RGB", (rng.randint(6, 400), rng.randint(6, 400)), "red")
        picture, resolution = pictures.store.add(encoded(image)), rng.randint(3, pictures.family.own_resolution)
        theirs = own_inputs(processor, pictures.family.placeholder, [image], **pictures.family.options(resolution))
        ours = encoder.encode(pictures.family.spell(picture, resolution).text)
        assert ours.token_ids.tolist() == theirs["input_ids"][0].tolist(), (image.size, resolution)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_sampled_placeholder_is_read_like_any_token(world, flags, seeing, family):
    inputs = inputs_of(flags | {"pretrain": seeing(family), "device": "cpu", "bf16": False})
    policy = wiring.model_loader(inputs.config, inputs, world).frozen(seeing(family), "model")
    embeddings, placeholder = policy.model.get_input_embeddings().weight, inputs.pictures.family.slot_id
    embeddings[placeholder] = embeddings[40]
    prompt = inputs.problems.prompt(0, 0)
    with_it, without = (policy([make_trajectory([first, 41, 42], prompt)], 1.0)[0] for first in (placeholder, 40))
    assert torch.equal(with_it[1:], without[1:])


@torch.no_grad()
def test_a_picture_may_take_a_single_token(world, flags, seeing):
    inputs = inputs_of(flags | {"pretrain": seeing("mistral3"), "device": "cpu", "bf16": False})
    tower = wiring.model_loader(inputs.config, inputs, world).frozen(seeing("mistral3"), "model").tower
    dot = inputs.pictures.store.add(encoded(Image.new("RGB", (5, 5), "red")))
    (shown,) = inputs.encoder.encode(inputs.pictures.family.mark, [dot]).pictures
    assert len(shown.slots) == tower.features(shown).shape[1] == 1


def test_each_picture_is_encoded_once_for_sampler_learner_reference_and_every_step(world, flags, monkeypatch):
    seen, encode = [], Tower._encode
    monkeypatch.setattr(Tower, "_encode", lambda tower, shown: seen.append(shown.key) or encode(tower, shown))
    with open_run(resolve(flags | {"beta": 0.1, "eval_data": flags["prompt_data"]}), world) as run:
        run.execute()
    assert len(seen) == len(set(seen)) == 3


def test_prompts_hold_no_pixels_and_the_features_that_are_kept_are_bounded(flags):
    inputs = inputs_of(flags)
    prompts = [inputs.problems.prompt(index, index) for index in range(3)]
    assert (
        max(len(pickle.dumps(each)) for each in prompts) < len(inputs.pictures.store.read(prompts[0].pictures[0])) / 4
    )
    first, second = (each.input.pictures[0] for each in prompts[:2])
    encoded_so_far = []
    model = load_original_class(flags["pretrain"])
    tower = Tower(model, inputs.pictures, cached_tokens=len(first.slots), beat=lambda: encoded_so_far.append(1))
    features = [tower.features(each) for each in (first, first, second, first)]
    assert len(encoded_so_far) == 3 and torch.equal(features[0], features[3])
