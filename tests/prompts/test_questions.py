"""Nothing that a question needs is dropped, and nothing is added twice."""

import json
from pathlib import Path

import pytest
from datasource import contents, load, loader, saved
from harness import metrics_of, train
from hypothesis import given
from hypothesis import strategies as st
from reciters import byte_tokenizer, real_template, write_reciter
from tiny import REWARDS

from grpocli.errors import UserError
from grpocli.uncertainty import accuracy_interval

LETTERED = "Pick.\n\nA. red\nB. green\nC. blue\n\nAnswer with the letter of the right option."
COLOURS = ["red", "green", "blue"]


def rows_file(folder, rows):
    return saved(folder, "rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    "options",
    [
        {"choices": COLOURS},
        {"options": dict(zip("ABC", COLOURS, strict=True))},
        {"options": ["A) red", "B) green", "C) blue"]},
        {"choices": {"text": COLOURS, "label": ["A", "B", "C"]}},
        {"choices": [{"label": label, "text": text} for label, text in zip("abc", COLOURS, strict=True)]},
        {"Options": str(COLOURS)},
        dict(zip("ABC", COLOURS, strict=True)),
    ],
    ids=str,
)
def test_options_are_lettered_into_the_question(tmp_path, options):
    assert contents(load(rows_file(tmp_path, [{"question": "Pick.", "answer": "B"} | options]))) == [(LETTERED, ("B",))]


@given(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.sampled_from([0, 1]))
def test_an_index_becomes_its_letter_or_is_refused(tmp_path_factory, places, first):
    rows = [{"question": "Pick.", "choices": COLOURS, "answer": first + place} for place in places]
    path = rows_file(tmp_path_factory.mktemp("rows"), rows)
    if all(row["answer"] in (1, 2) for row in rows):
        with pytest.raises(UserError, match="could be an index from 0 or an index from 1"):
            load(path)
    else:
        assert contents(load(path)) == [(LETTERED, ("ABC"[place],)) for place in places]


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ({"image": "figure.png"}, "has a picture"),
        ({"images": [{"path": "figure.png"}]}, "has a picture"),
        ({"tools": [{"name": "add"}]}, "'tools'"),
        ({"problem": "<image>Find x."}, "has a picture"),
    ],
)
def test_what_a_text_model_cannot_be_shown_is_refused(tmp_path, extra, named):
    plain = {"problem": "Find x.", "answer": 1, "image": None, "images": [], "tools": ""}
    assert len(load(rows_file(tmp_path, [plain]))) == 1
    with pytest.raises(UserError, match=f"row 151.*{named}"):
        load(rows_file(tmp_path, [plain] * 150 + [plain | extra]))


def prompt_text(tmp_path, row, template="llama3", **flags):
    tokenizer = byte_tokenizer(real_template(template))
    prompt = load(rows_file(tmp_path, [row]), tokenizer=tokenizer, **{"prompt_template": "auto"} | flags).prompt(0, 0)
    return prompt.text, prompt.answers


def test_sharegpt_turns_read_as_messages_do(tmp_path):
    turns = [{"from": "human", "value": "Halve 8."}, {"from": "gpt", "value": "It is \\boxed{4}."}]
    expected = prompt_text(tmp_path, {"messages": [{"role": "user", "content": "Halve 8."}], "answer": 4})
    assert prompt_text(tmp_path, {"conversations": turns}) == expected
    assert prompt_text(tmp_path, turns) == expected


@pytest.mark.parametrize("template", ["llama3", "gemma3", "qwen2_5", "deepseek_r1_distill", "mistral"])
def test_a_templated_question_is_wrapped_once(tmp_path, template):
    once = prompt_text(tmp_path, {"problem": "Halve 8.", "answer": 4}, template)
    assert prompt_text(tmp_path, {"problem": once[0], "answer": 4}, template) == once


def test_another_familys_turns_are_put_in_this_models(tmp_path):
    chatml = "<|im_start|>user\nHalve 8.<|im_end|>\n<|im_start|>assistant\n"
    expected = prompt_text(tmp_path, {"problem": "Halve 8.", "answer": 4})
    assert prompt_text(tmp_path, {"problem": chatml, "answer": 4}) == expected


@pytest.mark.parametrize(
    ("question", "flags", "added"),
    [
        ("Halve 8.", {"prompt_template": "chat"}, "within \\boxed{}"),
        ("Halve 8.", {"answer_format": "answer_line"}, 'after "Answer: "'),
        ("Fill in \\boxed{\\phantom{4}}.", {}, "within \\boxed{}"),
        ("Halve 8, and put it in \\boxed{}.", {}, None),
        ("Halve 8.", {"prompt_template": "no"}, None),
        (
            "Halve 8.",
            {"reward_fn": f"{REWARDS}:sevens"},
            "within \\boxed{}",
        ),  # the grader still decides
        ("Halve 8.", {"reward_fn": f"{REWARDS}:sevens", "accuracy_from": "sevens"}, None),
        ([{"role": "user", "content": "Halve 8."}], {"reward_fn": f"{REWARDS}:sevens"}, None),
    ],
)
def test_a_prompt_that_asks_for_no_format_gets_the_instruction(tmp_path, question, flags, added):
    text, _ = prompt_text(tmp_path, {"problem": question, "answer": 4}, **flags)
    assert added in text if added else "step by step" not in text


def test_the_format_that_the_training_prompts_ask_for_is_graded_and_asked_of_benchmarks(tmp_path):
    path = rows_file(tmp_path, [{"problem": 'Halve 8. Give the answer after "####".', "answer": 4}])
    held = saved(tmp_path, "held.csv", "problem,answer\nHalve 6.,3\n")
    data = loader(prompt_data=str(path), eval_data=str(held), prompt_template="auto")
    data.training(room=2000)
    assert data.tasks.answer_format == "hashes"
    assert 'after "#### "' in data.benchmarks()["held"].prompt(0, 0).text


@pytest.mark.parametrize(("encoding", "word"), [("gbk", "二加二"), ("cp1251", "Сколько"), ("cp1252", "café")])
def test_other_encodings_are_named_and_never_guessed(tmp_path, encoding, word):
    path = saved(tmp_path, "a.csv", f"problem,answer\nplain,1\n{word},2\n".encode(encoding))
    with pytest.raises(UserError, match=r"line 3: .*--encoding"):
        load(path)
    assert contents(load(path, encoding=encoding))[1] == (word, ("2",))


def test_training_on_problems_jsonl_gives_the_same_prompts_and_golds(world, flags, tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"task": "ab", "problem": "1+1", "answer": 123456789012345678.5}\n')
    train(world, flags, prompt_data=path, instruction_key="task", rollout_batch_size=1, max_steps=1)
    again = load(Path(flags["run_dir"], "problems.jsonl"), instruction_key="task")
    assert contents(again) == [("ab\n\n1+1", ("123456789012345678.5",))]


def test_repeated_benchmark_rows_are_samples_of_one_problem(world, tmp_path):
    model = write_reciter(tmp_path / "model", ["\\boxed{7}", "<|endoftext|>"])
    once = [{"problem": f"Puzzle {number}", "answer": 7 + number % 3} for number in range(6)]
    path = rows_file(tmp_path, once * 4 + once[:1] * 8)
    train(world, {"eval_only": True, "pretrain": model, "eval_data": path, "run_dir": tmp_path / "run"})
    (metrics,) = metrics_of(tmp_path / "run")
    interval = metrics["eval/rows/accuracy_low"], metrics["eval/rows/accuracy_high"]
    assert (metrics["eval/rows/eval_count"], metrics["eval/rows/accuracy"]) == (6, pytest.approx(1 / 3))
    assert interval == pytest.approx(accuracy_interval([1, 0, 0] * 2, 1))
    assert metrics["eval/rows/pass@4"] == pytest.approx(1 / 3)


def test_evaluation_is_as_long_as_training_or_as_the_context_allows(world, flags, tmp_path):
    def limit(**changes):
        train(world, flags | {"eval_generate_max_length": None, "eval_data": flags["prompt_data"]}, **changes)
        return json.loads(Path(changes["run_dir"], "config.json").read_text())["flags"]["eval_generate_max_length"]

    assert limit(generate_max_length=11, max_steps=1, run_dir=tmp_path / "training") == 11
    del flags["generate_max_length"]
    assert limit(eval_only=True, max_model_len=40, run_dir=tmp_path / "evaluating") == 39


@pytest.mark.parametrize(
    ("row", "golds"),
    [
        ({"instruction": "Pick.", "input": "", "answer": "2"}, ("2",)),
        ({"question": "Pick.", "answer": None, "label": "2"}, ("2",)),
        ({"question": "Pick.", "label": False}, ("False",)),
    ],
)
def test_a_column_that_is_always_empty_is_passed_over(tmp_path, row, golds):
    ((question, found),) = contents(load(rows_file(tmp_path, [row])))
    assert (question, [each.lower() for each in found]) == ("Pick.", [each.lower() for each in golds])


@pytest.mark.parametrize(("question", "golds"), [("Pick. A. -2 B. 2", ("-2", "A")), ("What is 1 - 3?", ("-2",))])
def test_a_second_column_gives_the_letter_of_options_in_the_question(tmp_path, question, golds):
    row = {"question": question, "answer": "-2", "choice_answer": "A"}
    assert contents(load(rows_file(tmp_path, [row]))) == [(question, golds)]


def test_a_preference_label_is_no_gold(tmp_path):
    with pytest.raises(UserError, match="rates that response"):
        load(rows_file(tmp_path, [{"prompt": "1+1?", "completion": "3", "label": False}]))


def test_the_format_that_the_user_asks_for_outranks_the_system_messages(tmp_path):
    turns = [("system", "Use \\boxed{} if applicable."), ("user", "Pick. End with 'ANSWER: $LETTER'.")]
    row = {"prompt": [{"role": role, "content": text} for role, text in turns], "answer": "A"}
    data = loader(prompt_data=str(rows_file(tmp_path, [row])), prompt_template="auto")
    data.training(room=2000)
    assert data.tasks.answer_format == "answer_line"


def test_alpacas_question_is_its_instruction_and_any_input(tmp_path):
    rows = [{"instruction": "Add.", "input": details, "output": "3", "answer": 3} for details in ("1, 2", "")]
    assert [question for question, _ in contents(load(rows_file(tmp_path, rows)))] == ["Add.\n\n1, 2", "Add."]
