"""The bare command gives each family of models its own prompt, stop and grade."""

import json
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import pytest
from datasource import encoder
from device import DEVICE, PLAIN
from harness import Command, read_jsonl, train
from reciters import byte_tokenizer, real_template, write_reciter
from sweep import sampled
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from grpocli.model.tokenizer import load_tokenizer
from grpocli.prompts.chat_template import ChatTemplate
from grpocli.prompts.templates import TEMPLATES

QUESTION = "What is 3 + 4?"
ASKED = QUESTION + "\nPlease reason step by step, and put your final answer within \\boxed{}."
RIGHT, WRONG = "\\boxed{7}", "\\boxed{8}"


class Family(NamedTuple):
    template: str | None
    turn_end: str
    thinking_end: tuple[str, ...] = ()
    model_type: str = "llama"
    eos: str = "<|endoftext|>"


FAMILIES = {
    "qwen2.5": Family("qwen2_5", "<|im_end|>", model_type="qwen2"),
    "qwen3": Family("qwen3", "<|im_end|>", ("</think>",), "qwen3"),
    "qwen3.5": Family("qwen3_5_think", "<|im_end|>", ("</think>",), "qwen3"),
    "r1_distill": Family("deepseek_r1_distill", "<｜end▁of▁sentence｜>", ("</think>",), "qwen2"),
    "llama3": Family("llama3", "<|eot_id|>"),
    "llama3.2": Family("llama3_2", "<|eot_id|>"),
    "gemma3": Family("gemma3", "<end_of_turn>"),
    "gpt_oss": Family("gptoss", "<|return|>", ("<|end|>", "<|start|>", "<|channel|>", "final", "<|message|>")),
    "mistral": Family("mistral", "</s>", model_type="mistral", eos="</s>"),
    "base": Family(None, "\nProblem:"),
}


def bare_command(tmp_path, family, script):
    template = family.template and real_template(family.template)
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"problem": QUESTION, "answer": 7}))
    model = write_reciter(tmp_path / "model", script, template, family.model_type, family.eos)
    sizes = {"rollout_batch_size": 1, "generate_max_length": 16, "device": DEVICE, "run_dir": tmp_path / "run"}
    return PLAIN | {"pretrain": model, "prompt_data": data} | sizes


def first_response(flags):
    return read_jsonl(Path(flags["run_dir"], "rollouts", "step_00001.jsonl"))[0]


def expected_prompt(flags, name):
    if name == "base":
        return f"Problem: {ASKED}\n\nSolution:"
    if name.startswith("qwen"):
        return TEMPLATES["qwen_math"].replace("{question}", QUESTION)
    messages = [{"role": "user", "content": ASKED}]
    tokenizer = load_tokenizer("pretrain", flags["pretrain"])
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def check_prompt_stop_and_grade(tmp_path, name, run):
    """The model would go on past its turn, to a wrong answer."""
    family = FAMILIES[name]
    answer = [*(("Hm", *family.thinking_end) if family.thinking_end else ()), RIGHT]
    flags = bare_command(tmp_path, family, [*answer, family.turn_end, WRONG])
    before = expected_prompt(flags, name)
    run(flags)
    row = first_response(flags)
    assert row["prompt"] in (before, expected_prompt(flags, name))  # midnight may have passed
    assert row["response"].removesuffix("\nProblem:") == "".join(answer)
    assert (row["tokens"], row["reason"]) == (len(answer) + 1, "correct")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_prompt_the_stop_and_the_grade(world, tmp_path, name):
    check_prompt_stop_and_grade(tmp_path, name, lambda flags: train(world, flags))


@pytest.mark.vllm
@pytest.mark.parametrize("name", FAMILIES)
def test_the_same_with_the_packages_that_vllm_pins(tmp_path, name):
    check_prompt_stop_and_grade(tmp_path, name, lambda flags: Command(flags, tmp_path / "log").succeed())


@pytest.mark.vllm
@pytest.mark.parametrize("name", sampled(FAMILIES, "gpt_oss", "base"))
def test_vllm_stops_where_the_torch_sampler_does(tmp_path, name):
    def run(flags):
        mislabel(flags["pretrain"])
        Command(flags | {"sampler": "vllm", "sampler_cache_gib": 0.05}, tmp_path / "log").succeed()

    check_prompt_stop_and_grade(tmp_path, name, run)


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thinking_end])
def test_a_box_inside_the_thinking_is_no_answer(world, tmp_path, name):
    family = FAMILIES[name]
    train(world, flags := bare_command(tmp_path, family, [RIGHT, *family.thinking_end, "Unsure.", family.turn_end]))
    assert first_response(flags)["reason"] == "no_answer"


def test_the_thinking_budget_uses_the_models_own_markers(world, tmp_path):
    flags = bare_command(
        tmp_path, Family("mistral_medium_3_5", "</s>", eos="</s>"), ["Hm", "Hmm", "[/THINK]", RIGHT, "</s>"]
    )
    train(world, flags, thinking_budget=1, prompt_max_length=4096)
    assert first_response(flags)["response"] == f"Hm\n\nMy time is up, so I will answer now.[/THINK]{RIGHT}"


def mislabel(folder):
    path = Path(folder, "tokenizer_config.json")
    settings = json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}
    path.write_text(json.dumps({name: value for name, value in settings.items() if name != "backend"}))


@pytest.mark.parametrize("packages", ["newest", pytest.param("those of vllm", marks=pytest.mark.vllm)])
def test_ids_are_those_of_tokenizer_json_whatever_class_is_named(tmp_path, packages):
    flags = bare_command(tmp_path, FAMILIES["llama3"], ["S", "Ġ", RIGHT, "<|eot_id|>"])
    mislabel(flags["pretrain"])
    Command(flags, tmp_path / "log").succeed()
    assert first_response(flags)["response"] == f"S {RIGHT}"
    text = "Add 3 and 4.\nIs 1 2 ≤ 7?"
    expected = Tokenizer.from_file(f"{flags['pretrain']}/tokenizer.json").encode(text).ids
    assert load_tokenizer("pretrain", flags["pretrain"])(text).input_ids == expected
    assert AutoTokenizer.from_pretrained(flags["run_dir"] / "saved_models" / "step_00001")(text).input_ids == expected


@pytest.mark.vllm
def test_a_mistral_folder_gives_the_same_ids_with_mistral_common_installed(tmp_path):
    import mistral_common

    def run(flags):
        tekken = json.loads((Path(mistral_common.__file__).parent / "data" / "tekken_240911.json").read_text())
        tekken["config"] |= {"default_vocab_size": 1300, "num_vocab_tokens": 300}
        Path(flags["pretrain"], "tekken.json").write_text(json.dumps(tekken | {"vocab": tekken["vocab"][:300]}))
        Command(flags | {"sampler": "vllm", "sampler_cache_gib": 0.05}, tmp_path / "log").succeed()

    check_prompt_stop_and_grade(tmp_path, "mistral", run)


@pytest.mark.parametrize(("name", "shown"), [("llama3_2", "Today Date: 03 Feb 2001"), ("gptoss", "date: 2001-02-03")])
def test_a_template_prints_the_runs_date(name, shown):
    template = ChatTemplate(byte_tokenizer(real_template(name)), datetime(2001, 2, 3))
    assert shown in template.render([{"role": "user", "content": QUESTION}])


def test_a_resumed_run_keeps_its_date(world, tmp_path):
    flags = bare_command(tmp_path, FAMILIES["llama3.2"], [RIGHT, "<|eot_id|>"]) | {"num_prompt_epoch": 2}
    train(world, flags, max_steps=1)
    record = flags["run_dir"] / "config.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"date": "2001-02-03T00:00:00"}))
    train(world, flags)
    assert "03 Feb 2001" in read_jsonl(flags["run_dir"] / "rollouts" / "step_00002.jsonl")[0]["prompt"]


def test_smollm2_keeps_oats_prompt():
    prompts = encoder(tokenizer=byte_tokenizer(real_template("smollm2")), prompt_template="auto")
    assert prompts.render("{question}", "boxed")[0] == TEMPLATES["qwen_math"]


def test_a_named_template_is_obeyed_with_a_warning_of_foreign_tokens(caplog):
    prompts = encoder(tokenizer=byte_tokenizer(real_template("llama3")), prompt_template="qwen_math")
    assert prompts.render("{question}", "boxed")[0] == TEMPLATES["qwen_math"]
    assert "holds <|im_start|>, <|im_end|>, which this tokenizer lacks" in caplog.text
