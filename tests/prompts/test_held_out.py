"""What is evaluated is prompted as what was trained, and holds no question that was."""

import json
import random
import tempfile
from pathlib import Path

import pytest
from datasource import loader
from harness import read_jsonl, train
from hypothesis import given, settings
from hypothesis import strategies as st
from reciters import byte_tokenizer, real_template, write_reciter
from tiny import REWARDS

from grpocli.prompts.columns import ENV_QUESTION, ENV_SEED
from grpocli.prompts.frames import frame_of
from grpocli.startup.data import only_seeds_differ, read_data

QWEN = byte_tokenizer(real_template("qwen2_5"))
HASHES = ' Think, and give the answer after "####".'
ENV = {"env": "game.py:Game", "prompt_data": None}


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


def data_of(**flags):
    made = loader(**{"rollout_batch_size": 1} | flags)
    return read_data(made.config, made, context=4096, demonstrations=None)


def prompts(problems):
    return [problems.prompt(index, index) for index in range(len(problems))]


LAYOUTS = {
    "text": lambda text: {"problem": text},
    "shouted": lambda text: {"question": f" {text.upper()}\n"},
    "instructed": lambda text: {"problem": text + HASHES},
    "messages": lambda text: {"prompt": turns(text, system="Be brief.")},
    "verl": lambda text: {"data_source": "org/set", "prompt": turns(f"Use \\boxed{{}}.\n\n{text}\n\nGood luck.")},
    "worked example": lambda text: {"prompt": turns("1 + 1?", "2", text, system="Add.")},
    "hinted": lambda text: {"prompt": turns(text, f"Begin with {len(text)}")},
    "templated": lambda text: {"problem": f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"},
}


# No frame holds these: they ask for no format, or vary from row to row.
LOOSE_LAYOUTS = {
    "completion": lambda text: {"problem": f"Question: {text}\nAnswer:"},
    "preamble": lambda text: {"prompt": turns(f"Here is a problem for you.\n\n{text}")},
    "varied": lambda text: {
        "problem": random.Random(text).choice(["{}", "{}" + HASHES, "Go step by step. Use \\boxed.\n{}"]).format(text)
    },
}


@settings(max_examples=40)
@given(
    sources=st.lists(
        st.tuples(st.sampled_from([*LAYOUTS, *LOOSE_LAYOUTS]), st.lists(st.integers(0, 9), max_size=12), st.booleans()),
        min_size=1,
        max_size=3,
    ),
    val_size=st.sampled_from([1, 2, 0.4]),
    dedup=st.booleans(),
    seed=st.integers(0, 99),
)
def test_no_held_out_question_is_trained_on(sources, val_size, dedup, seed):
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for at, (layout, numbers, has_splits) in enumerate(sources):
            numbers = random.Random(seed).sample([*numbers, 0, 1, 2], len(numbers) + 3)
            rows = [
                (LAYOUTS | LOOSE_LAYOUTS)[layout](f"What is {n} squared?") | {"answer": n * n + at} for n in numbers
            ]
            paths.append(write(Path(folder, str(at), "train.jsonl"), rows))
            if has_splits:
                paths[-1] = str(Path(write(Path(folder, str(at), "test.jsonl"), rows[:1])).parent)
        flags = {"prompt_data": ",".join(paths), "val_size": val_size, "dedup": dedup, "seed": seed}
        data = data_of(**flags, continue_final_message=True)

    def numbers_in(problems):
        return [prompt.text.lower().partition("what is ")[2][0] for prompt in prompts(problems)]

    held_out, trained = numbers_in(data.benchmarks["validation"]), set(numbers_in(data.problems))
    assert trained.isdisjoint(held_out)
    assert len(set(held_out)) == len(held_out) >= val_size
    assert {*held_out, *trained} == {str(n) for _, numbers, _ in sources for n in (*numbers, 0, 1, 2)}
    assert not any("Begin with" in prompt.text + prompt.question for prompt in prompts(data.benchmarks["validation"]))


@pytest.mark.parametrize("other", ["", HASHES], ids=["bare", "instructed"])
def test_a_source_of_one_question_loses_it_when_it_is_held_out(tmp_path, other, caplog):
    many = write(tmp_path / "many.jsonl", [{"problem": f"Halve {n}.{other}", "answer": n / 2} for n in range(4)])
    sources = [
        write(tmp_path / f"one{n}.jsonl", [{"problem": f"Halve {n}.{HASHES}", "answer": n / 2}] * 2) for n in range(4)
    ]
    data = data_of(prompt_data=",".join([many, *sources]), val_size=3)
    held_out, trained = ([p.question[6] for p in prompts(each)] for each in (data.held_out, data.problems))
    assert sorted([*held_out, *set(trained)]) == list("0123")
    assert len(trained) == 3
    data_of(prompt_data=sources[0], eval_data=many)
    assert "overlaps the training data: 1 of its 4" in caplog.text


def test_questions_that_differ_in_the_sentence_that_asks_for_a_format_are_distinct(tmp_path):
    texts = [f"{name} has a pie. Put {n} times that in \\boxed{{}}." for name in ("Al", "Bo") for n in range(3)]
    rows = write(tmp_path / "rows.jsonl", [{"problem": text, "answer": 1} for text in texts])
    assert len(data_of(prompt_data=rows, val_size=1).problems) == 5


def test_max_eval_leaves_each_source_its_share_of_the_held_out_problems(tmp_path):
    sources = [
        write(tmp_path / f"{name}.jsonl", [{"problem": f"{name} {n}?", "answer": n} for n in range(size)])
        for name, size in (("large", 41), ("small", 20))
    ]
    data = data_of(prompt_data=",".join(sources), val_size=60, max_eval=6)
    assert [p.task.name for p in prompts(data.benchmarks["validation"])] == ["large"] * 4 + ["small"] * 2


def drawing_from(questions):
    def opener(row, seed):
        return row | {ENV_SEED: seed, ENV_QUESTION: f"Question {random.Random(seed).randrange(questions)}"}

    return opener


@pytest.mark.parametrize("val_size", [None, 1])
@pytest.mark.parametrize("questions", [2, 10, 100, 500, 10**9])
def test_seeds_that_give_a_held_out_question_are_not_trained_on(questions, val_size):
    data = data_of(**ENV, opener=drawing_from(questions), val_size=val_size, max_train=400)
    (benchmark,) = data.benchmarks.values()
    trained = {prompt.question for prompt in prompts(data.problems)}
    assert trained.isdisjoint(prompt.question for prompt in prompts(benchmark))
    assert len(data.problems) > 160
    assert val_size or questions < 500 or len(benchmark) == 128


def test_the_held_out_seeds_do_not_depend_on_what_is_evaluated_or_when():
    flags = ENV | {"opener": drawing_from(100)}
    whole = data_of(**flags, max_train=50)
    assert data_of(**flags, max_train=50, eval_steps=-1).problems.ids == whole.problems.ids
    assert data_of(**flags, eval_only=True).benchmarks["held_out"].ids == whole.benchmarks["held_out"].ids


@pytest.mark.parametrize("val_size", [None, 4])
def test_where_all_seeds_open_alike_only_the_seeds_differ(val_size, caplog):
    data = data_of(**ENV, opener=drawing_from(1), val_size=val_size, max_train=20)
    (benchmark,) = data.benchmarks.values()
    assert (len(data.problems), len(benchmark)) == ((16, 4) if val_size else (20, 128))
    assert only_seeds_differ(benchmark, data.problems)
    assert "overlaps" not in caplog.text


def test_the_split_that_is_trained_on_is_no_benchmark_unless_it_is_named(tmp_path):
    for at, split in enumerate(("train", "test")):
        write(tmp_path / f"{split}.jsonl", [{"problem": f"{at} + 1?", "answer": at + 1}])
    flags = {"prompt_data": str(tmp_path), "eval_data": str(tmp_path)}
    assert list(data_of(**flags).benchmarks) == ["test"]
    assert list(data_of(**flags, test_split="train").benchmarks) == ["train"]


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("shouted", "hinted")])
@pytest.mark.parametrize("asked_as", [str, turns], ids=["text", "one message"])
def test_a_bare_benchmark_is_prompted_as_the_training_rows_are(tmp_path, layout, asked_as, caplog):
    questions = ["What is 2 squared?", "Halve 8.", "Find $x$"]
    rows = write(tmp_path / "rows.jsonl", [LAYOUTS[layout](text) | {"answer": 4} for text in questions])
    held = write(tmp_path / "held.jsonl", [{"problem": asked_as(text), "answer": 4} for text in questions])
    data = data_of(tokenizer=QWEN, prompt_template="auto", prompt_data=rows, eval_data=held)
    trained, evaluated = ([(p.text, p.task.answer_format) for p in prompts(each)] for each in data.sets.values())
    if layout != "templated":  # those rows lack the system message that the model's template would add
        assert evaluated == trained
    assert [prompt.plain_question for prompt in prompts(data.problems)] == questions
    assert "overlaps the training data: 3 of its 3" in caplog.text


def test_sentences_that_generated_questions_share_are_no_instruction():
    stories = [f"Tom has some apples. He eats {n}. How many are left?" for n in range(3)]
    assert frame_of(stories)[2:] == ("", "")
    assert frame_of([story + HASHES for story in stories])[2:] == ("", HASHES)


def test_a_saved_model_is_evaluated_in_its_training_rows_frame(world, flags, tmp_path):
    model = write_reciter(tmp_path / "model", ["#### 4", "<|im_end|>"], real_template("qwen2_5"), "qwen2")
    rows = [{"prompt": turns(f"{n} + {4 - n}?{HASHES}", system="Be brief."), "answer": 4} for n in range(4)]
    held = write(tmp_path / "held.jsonl", [{"problem": "2 * 2?", "answer": 4}])
    flags |= {"pretrain": model, "prompt_template": "auto", "prompt_data": write(tmp_path / "rows.jsonl", rows)}
    train(world, flags, max_steps=1, reward_fn=["math", f"{REWARDS}:sevens"])
    trained = read_jsonl(tmp_path / "run/rollouts/step_00001.jsonl")[0]
    asked = trained["question"].removeprefix("Be brief.\n\n").removesuffix(HASHES)
    for name, pretrain in (("whole", tmp_path / "run"), ("one", tmp_path / "run/saved_models/step_00001")):
        train(world, {"eval_only": True, "pretrain": pretrain, "eval_data": held, "run_dir": tmp_path / name})
        (row,) = json.loads(next((tmp_path / name / "eval_results").iterdir()).read_text())
        assert (row["format_input"], row["reasons"]) == (trained["prompt"].replace(asked, "2 * 2?"), ["correct"])
