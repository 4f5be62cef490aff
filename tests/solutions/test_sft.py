"""--preset sft: the tokens that it trains on, its gradient against TRL's, and a whole run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from device import PLAIN
from harness import (
    TOLERANCE,
    Command,
    assert_same_run,
    interrupt,
    metrics_of,
    on_two_ranks,
    read_jsonl,
    record_updates,
    relative_error,
    train,
)
from reciters import byte_tokenizer, real_template, write_reciter
from sweep import sampled
from tiny import ROOT
from transformers import AutoConfig, AutoModelForCausalLM
from worked import inputs_for, model_with, worked_rows, write_rows

from grpocli.config.notes import notes
from grpocli.config.resolve import resolve
from grpocli.errors import UserError
from grpocli.run import open_run


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text} | more


def result(text):
    return {"role": "tool", "name": "add", "content": text}


def calls(*pairs):
    return [{"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}} for a, b in pairs]


NUMBERS = {name: {"type": "integer", "description": "A term."} for name in "ab"}
ADD = {"name": "add", "description": "Add.", "parameters": {"type": "object", "properties": NUMBERS}}
TOOLS = [{"type": "function", "function": ADD}]
WITH_A_CALL = [user("2+3?"), assistant("", tool_calls=calls((2, 3))), result("5"), assistant("It is 5.")]
CONVERSATIONS = [
    {"messages": [user("Hello."), assistant("Good day.")]},
    {
        "messages": [
            {"role": "system", "content": "Be brief."},
            user("A?"),
            assistant("B."),
            user("C?"),
            assistant("D."),
        ]
    },
    {"messages": WITH_A_CALL, "tools": TOOLS},
    {
        "messages": [
            user("1+2 and 3+4?"),
            assistant("Both.", tool_calls=calls((1, 2), (3, 4)), reasoning_content="Two calls."),
            result("3"),
            result("7"),
            assistant("3 and 7.", reasoning_content="Done."),
        ],
        "tools": TOOLS,
    },
]


def demonstrations(folder, model, rows, **flags):
    """Each row's prompt, and its response with « » around the tokens that carry no loss."""
    inputs, found = inputs_for(folder, model, rows, preset="sft", **flags), []
    for index in range(len(inputs.problems)):
        response = inputs.demonstrations.of(inputs.problems[index], inputs.problems.prompt(index, 0))
        pieces = [inputs.chat_format.spell([token]) for token in response.token_ids]
        marked = "".join(each if loss else f"«{each}»" for each, loss in zip(pieces, response.loss_mask, strict=True))
        found.append((response.prompt.text, marked.replace("»«", "")))
    return found


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes.<|im_end|>"),
        ("qwen3_5_think", "Hm.\n</think>\n\nYes.<|im_end|>"),
        ("qwen2_5", "<think>\nHm.\n</think>\n\nYes.<|im_end|>"),
        ("deepseek_r1_distill", "Hm.\n</think>\n\nYes.<｜end▁of▁sentence｜>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>",
        ),
    ],
)
def test_thinking_is_trained_on_wherever_the_row_and_the_template_put_it(tmp_path, template, expected):
    turns = [assistant("Yes.", reasoning_content="Hm."), assistant("<think>\nHm.\n</think>\n\nYes.")]
    found = demonstrations(
        tmp_path, model_with(tmp_path, template), [{"messages": [user("So?"), each]} for each in turns]
    )
    assert [response for _, response in found] == [expected] * 2


@pytest.mark.parametrize(
    "template",
    sampled(["qwen2_5", "llama3_1", "gptoss", "qwen3", "qwen3_5_think", "smollm2"], "qwen2_5", "gptoss", "smollm2"),
)
def test_a_conversation_has_the_ids_that_rl_would_give_it(tmp_path, template):
    """Its turns are played through the real environment, which must insert just what the data was given."""
    from talks import Talk, chat_format_of

    from grpocli.sandbox.python import PythonSandbox

    tool = tmp_path / "tool.py"
    tool.write_text(
        'def add(a: int, b: int):\n    """Add.\n\n    Args:\n        a: A.\n        b: B.\n    """\n    return a + b\n'
    )
    model, flags = model_with(tmp_path, template), {"tool": f"{tool}:add", "prompt_max_length": 4000}
    row = {"messages": [*WITH_A_CALL[:-1], assistant("\\boxed{5}")], "tools": TOOLS}
    ((prompt, response),) = demonstrations(tmp_path, model, [row], **flags)
    assert (
        prompt
        == inputs_for(tmp_path, model, [{"messages": WITH_A_CALL[:1], "answer": 5}], **flags).problems.prompt(0, 0).text
    )
    call, inserted, answer = response.replace("»", "«").split("«")
    assert template != "smollm2" or call.endswith("```")  # sampling pauses there, before any closing token
    sandbox = PythonSandbox(10, 1000) if template == "smollm2" else None
    talk = Talk(chat_format_of(template), sandbox, **flags)
    try:
        assert talk.say(call) == inserted
        assert talk.results in (["5"], ["5\n"])
        assert talk.say(answer) is None
    finally:
        talk.close()
        if sandbox:
            sandbox.close()


def test_a_question_in_its_own_column_is_followed_by_the_reply_to_it(tmp_path):
    system, talk = (
        {"role": "system", "content": "Be brief."},
        [user("A?"), assistant("B."), user("C?"), assistant("D.")],
    )
    model = model_with(tmp_path, "qwen2_5")
    whole = demonstrations(tmp_path, model, [{"messages": talk}, {"messages": [system, *talk]}])
    assert whole[0][1] == "B.<|im_end|>«\n<|im_start|>user\nC?<|im_end|>\n<|im_start|>assistant\n»D.<|im_end|>"
    rows = [{"prompt": each, "messages": talk} for each in ("A?", "C?")]
    rows += [{"prompt": each, "messages": [system, *talk]} for each in ("A?", "Be brief.")]
    assert demonstrations(tmp_path, model, rows) == [whole[0], whole[0], whole[1], whole[1]]
    ((prompt, response),) = demonstrations(tmp_path, model, [{"problem": "C?", "answer": "4", "messages": talk}])
    assert ("A?" in prompt, response) == (False, "D.<|im_end|>")


def test_a_greeting_and_turns_of_weight_0_carry_no_loss(tmp_path, caplog):
    first, last = [user("A?"), assistant("B.")], [user("E?"), assistant("F.")]
    conversations = [
        [assistant("B."), *last],
        [user("A?"), assistant("B.", weight=0), *last],
        [*last, user("C?"), assistant("D.", loss=False)],
        [*first, user("C?"), assistant("D.", loss_weight=0.0), *last],
        [user("A?"), assistant("B.", weight=0)],
        [user("A?"), assistant("B.", weight=0.5)],
    ]
    found = demonstrations(tmp_path, model_with(tmp_path, "qwen2_5"), [{"messages": each} for each in conversations])
    trained = [re.sub("«.*?»", "", response, flags=re.DOTALL) for _, response in found]
    assert trained == ["F.<|im_end|>"] * 3 + ["B.<|im_end|>F.<|im_end|>"]
    assert all(
        prompt.endswith("B.<|im_end|>\n<|im_start|>user\nE?<|im_end|>\n<|im_start|>assistant\n")
        for prompt, _ in found[:2]
    )
    assert "no turn that carries loss" in caplog.text and "neither 0 nor 1" in caplog.text


def test_each_spelling_of_thinking_calls_and_results_gives_the_same_tokens(tmp_path):
    def parts(*pairs):
        return [{"type": kind, "value": value} for kind, value in pairs]

    usual = CONVERSATIONS[3]["messages"]
    functions = [each["function"] for each in calls((1, 2), (3, 4))]
    written, thought = list(map(json.dumps, functions)), "<think>\nTwo calls.\n</think>\n\n"
    opening, closing = usual[0], assistant("<think>\nDone.\n</think>\n\n3 and 7.")
    share_gpt = [
        {"from": "gpt", "value": f"{thought}Both."},
        {"from": "function_call", "value": json.dumps(functions)},
        *({"from": "observation", "value": each} for each in "37"),
    ]
    swift = [
        assistant(f"{thought}Both."),
        *({"role": "tool_call", "content": each} for each in written),
        *({"role": "tool_response", "content": each} for each in "37"),
    ]
    hermes = [
        assistant(f"{thought}Both." + "".join(f"\n<tool_call>\n{each}\n</tool_call>" for each in written)),
        result("".join(f"<tool_response>\n{each}\n</tool_response>\n" for each in "37")),
    ]
    typed = [
        assistant(parts(("reasoning", "Two calls."), ("text", "Both."), *(("tool_call", each) for each in written))),
        *(result(parts(("text", each))) for each in "37"),
    ]
    uses = [{"type": "tool_use", "name": "add", "input": each["arguments"]} for each in functions]
    anthropic = [
        assistant([{"type": "thinking", "thinking": "Two calls."}, {"type": "text", "text": "Both."}, *uses]),
        user([{"type": "tool_result", "content": each} for each in "37"]),
    ]
    rows = [
        {"messages": [opening, *each, closing], "tools": TOOLS} for each in (share_gpt, swift, hermes, typed, anthropic)
    ]
    older = [WITH_A_CALL[0], assistant(None, function_call=calls((2, 3))[0]["function"]), *WITH_A_CALL[2:]]
    rows += [CONVERSATIONS[3], {"messages": older, "functions": [ADD]}, CONVERSATIONS[2]]
    found = demonstrations(tmp_path, model_with(tmp_path, "qwen3"), rows, prompt_max_length=4000)
    assert found == [found[5]] * 6 + [found[7]] * 2


def test_calls_are_trained_on_only_as_a_run_reads_them(tmp_path, caplog):
    beside = assistant("I add.", reasoning_content="Hm.", tool_calls=calls((2, 3)))
    rows = [{"messages": [user("2+3?"), beside], "tools": TOOLS}, CONVERSATIONS[3]]
    ((_, response),) = demonstrations(tmp_path, model_with(tmp_path, "gptoss"), rows, prompt_max_length=4000)
    assert response.startswith("<|channel|>analysis<|message|>Hm.\n\nI add.<|end|><|start|>assistant to=functions.add")
    assert "1 row(s) with several calls in one turn" in caplog.text


def test_thinking_may_hold_code_but_must_end(tmp_path, caplog):
    trace = "Try.\n```python\n1\n```\n```output\n1\n```\nGood.\n</think>\n\nOne."
    rows = [
        {"prompt": "So?", "completion": each, "tools": TOOLS}
        for each in (trace, f"<think>\n{trace}", "<think>\nCut of")
    ]
    found = demonstrations(tmp_path, model_with(tmp_path, "deepseek_r1_distill"), rows)
    expected = "Try.\n```python\n1\n```«\n```output\n1\n```\n»Good.\n</think>\n\nOne.<｜end▁of▁sentence｜>"
    assert [response for _, response in found] == [expected] * 2
    assert "1 row(s) with thinking that never ends" in caplog.text


def test_a_solution_follows_the_prompt_of_rl_and_answers_as_that_asks(tmp_path, caplog):
    model, rows = model_with(tmp_path, "smollm2"), [{"question": "2+3?", "answer": "2+3=5\n#### 5"}]
    rl_prompt = inputs_for(tmp_path, model, rows).problems.prompt(0, 0).text
    assert demonstrations(tmp_path, model, rows) == [(rl_prompt, "2+3=5\n\\boxed{5}<|im_end|>")]
    assert demonstrations(tmp_path, model, rows, answer_format="hashes")[0][1] == "2+3=5\n#### 5<|im_end|>"
    assert demonstrations(tmp_path, model, rows, prompt_template="plain")[0][1].startswith(" 2+3=5\n")
    ((prompt, response),) = demonstrations(tmp_path, model, [{"prompt": "Hi.", "completion": "Hello."}])
    assert ("boxed" not in prompt, response) == (True, "Hello.<|im_end|>")
    assert not caplog.text
    demonstrations(tmp_path, model, [{"problem": "2+3?", "answer": "5", "solution": "It is five."}])
    assert "1 solution(s) state no answer as boxed" in caplog.text


def test_what_cannot_be_trained_on_whole_is_dropped_and_counted(tmp_path, caplog):
    model = model_with(tmp_path, "qwen2_5")
    endings = [[assistant(text)] for text in ("x" * 9, "x" * 10, "a<|im_end|>b", "")]
    endings += [[], [assistant("a"), result("5"), assistant("b")]]
    rows = [{"messages": [user("So?"), *ending]} for ending in endings]
    problems = inputs_for(tmp_path, model, rows, preset="sft", generate_max_length=10).problems
    assert problems.summary() == "1 of 6 rows; dropped: 1 with too long a response, 4 without a usable solution"
    assert "the longest has 11 tokens" in caplog.text
    with pytest.raises(UserError, match=r"nothing to train on.*--generate_max_length 5"):
        inputs_for(tmp_path, model, rows[:1], preset="sft", generate_max_length=5)
    with pytest.raises(UserError, match="--val_size measures accuracy"):
        inputs_for(tmp_path, model, CONVERSATIONS[:2], preset="sft", val_size=1)


def test_the_flags_of_sampling_are_named_as_idle():
    flags = {"pretrain": "a/model", "prompt_data": "rows.jsonl", "preset": "sft"}
    config = resolve(flags | {"num_samples": 8, "fast": True, "temperature": 0.6, "lora_rank": 4})
    assert notes(config) == [
        "No effect: --fast, --num_samples, --temperature (--preset sft trains on the data's own responses)."
    ]
    assert (config.responses_per_step, config.rollout.temperature, config.optimiser.learning_rate) == (32, 1, 2e-4)
    with pytest.raises(UserError, match="--teacher"):
        resolve(flags | {"teacher": "a/model"})


def our_gradient(world, flags):
    with open_run(resolve(flags), world) as run:
        _, gradients = record_updates(run.learner)
        run.execute()
    return {name: each.numpy() for name, each in gradients[0].items()}, run.clock.metrics["train/nll"]


def trl_gradient(model, template, folder):
    """TRL's templates also count the line break after a turn's closing token, which a model never samples."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    tokenizer = byte_tokenizer(real_template(f"{template}_training"))
    tokenizer.pad_token = tokenizer.eos_token
    rows = [row | {"tools": json.dumps(row.get("tools"))} for row in CONVERSATIONS]
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    config = SFTConfig(folder, assistant_only_loss=True, max_length=None, **settings)
    data = Dataset.from_list(rows, on_mixed_types="use_json")
    trainer = SFTTrainer(
        AutoModelForCausalLM.from_pretrained(model), config, train_dataset=data, processing_class=tokenizer
    )
    batch = trainer.data_collator(list(trainer.train_dataset))
    batch["labels"][:, 1:][batch["input_ids"][:, :-1] == tokenizer.convert_tokens_to_ids("<|im_end|>")] = -100
    loss = trainer.compute_loss(trainer.model, batch)
    loss.backward()
    return {f"policy/model.{name}": each.grad for name, each in trainer.model.named_parameters()}, loss.item()


@pytest.mark.slow
@pytest.mark.parametrize(("template", "ranks"), [("qwen3", 1), ("qwen3", 2), ("qwen2_5", 1)])
def test_the_gradient_is_that_of_trl(world, tmp_path, monkeypatch, template, ranks):
    if template == "qwen2_5":  # it has no place for thinking, which TRL then leaves out
        monkeypatch.setattr(f"{__name__}.CONVERSATIONS", CONVERSATIONS[:3])
    model = write_reciter(tmp_path / "model", ["x"], real_template(template))
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model, initializer_range=0.08)).save_pretrained(model)
    flags = PLAIN | {"pretrain": model, "prompt_data": write_rows(tmp_path / "rows.jsonl", CONVERSATIONS)}
    flags |= {"preset": "sft", "rollout_batch_size": len(CONVERSATIONS), "adam_beta_1": 0, "max_norm": 0}
    flags |= {"max_tokens_per_device": 1024, "device": "cpu", "run_dir": str(tmp_path / "run")}
    ours, nll = our_gradient(world, flags) if ranks == 1 else on_two_ranks(our_gradient, flags)
    expected, loss = trl_gradient(model, template, str(tmp_path / "trl"))
    assert nll == pytest.approx(loss, rel=1e-5)
    assert relative_error({name: torch.tensor(each) for name, each in ours.items()}, expected) < TOLERANCE


@pytest.fixture
def supervised(flags, tmp_path):
    data = write_rows(tmp_path / "worked.jsonl", worked_rows(8))
    return flags | {"preset": "sft", "prompt_data": data, "reward_fn": "math", "generate_max_length": 24}


@pytest.mark.parametrize("lora", [{}, pytest.param({"lora_rank": 2}, marks=pytest.mark.slow)], ids=["full", "lora"])
def test_a_run_learns_evaluates_and_resumes(world, supervised, lora):
    flags = supervised | lora | {"max_steps": 6, "val_size": 2, "eval_steps": 3}
    train(world, flags, run_dir=flags["run_dir"] + "-whole")
    interrupt(world, flags, 2)
    train(world, flags)
    assert_same_run(flags["run_dir"], flags["run_dir"] + "-whole")
    history = metrics_of(flags["run_dir"])
    assert history[-1]["train/nll"] < history[1]["train/nll"]
    assert [each["step"] for each in history if "eval/validation/accuracy" in each] == [0, 3, 6]
    assert not any("actor/rewards" in each for each in history)
    assert Path(flags["run_dir"], "saved_models", "step_00006").is_dir()


def test_other_solutions_do_not_resume_a_run(world, supervised):
    interrupt(world, supervised, 1)
    write_rows(Path(supervised["prompt_data"]), [row | {"solution": "d" + row["solution"]} for row in worked_rows(8)])
    with pytest.raises(UserError, match="a worked solution has changed"):
        train(world, supervised)


@pytest.mark.slow
def test_an_export_teaches_and_hints_another_model(world, tmp_path):
    script = ["Two.\n", "Add them.\n", "So 3+4 = ", "\\boxed{7}", "<|im_end|>"]
    teacher = write_reciter(tmp_path / "teacher", script, real_template("qwen2_5"))
    data, export = write_rows(tmp_path / "sums.jsonl", [{"problem": "3+4?", "answer": "7"}]), tmp_path / "sft.jsonl"
    flags = {"pretrain": teacher, "eval_only": True, "eval_data": data, "export_sft": str(export)}
    train(world, PLAIN | flags | {"eval_generate_max_length": 8, "run_dir": str(tmp_path / "run")})
    (evaluated,) = json.loads((tmp_path / "run" / "eval_results" / "0_sums.json").read_text())
    student = model_with(tmp_path, "qwen2_5")
    assert demonstrations(tmp_path, student, read_jsonl(export)) == [(evaluated["format_input"], "".join(script))]
    inputs = inputs_for(tmp_path, student, read_jsonl(export), hints=True)
    hint = inputs.hint_cutter.hint(inputs.problems[0], inputs.problems.prompt(0, 0), 1.0)
    assert inputs.chat_format.spell(list(hint.token_ids)) == "Two.\nAdd them.\n"


@pytest.mark.vllm
def test_vllm_wakes_only_to_evaluate(supervised, tmp_path):
    flags = supervised | {"max_steps": 20, "eval_data": supervised["prompt_data"], "eval_steps": 10}
    Command(flags | {"sampler": "vllm", "eval_generate_max_length": 24}, tmp_path / "log").succeed()
    history = metrics_of(flags["run_dir"])
    assert [each["step"] for each in history[1:] if each["misc/weight_sync_elapse"]] == [1, 11]
    assert history[0]["eval/worked/frac_truncated"] > history[-1]["eval/worked/frac_truncated"] == 0


@pytest.mark.slow
@pytest.mark.sweep
def test_the_manuals_walk_from_a_supervised_start_to_rl(tmp_path):
    """It downloads the 135M model."""
    (script,) = re.findall(
        r"^```bash\n(.*?)^```", (ROOT / "docs" / "solutions.md").read_text(), re.DOTALL | re.MULTILINE
    )
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "0"}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert metrics_of(tmp_path / "runs" / "sft")[0]["eval/validation/accuracy"] < 0.1
    assert metrics_of(tmp_path / "runs" / "rl")[1]["actor/rewards"] > 0.3
