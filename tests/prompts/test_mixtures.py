"""Sources of different layouts and rewards in one command."""

import json

import pytest
from datasource import contents, load, loader, saved
from tiny import REWARDS

from grpocli.errors import UserError
from grpocli.prompts.tasks import Prompting

OWN = f"{REWARDS}:sevens"
MATHS = {"question": "1 + 1?", "answer": 2}
CODE = {"text": "Write f.", "test_list": ["assert f()"]}


def file(tmp_path, name, *rows):
    return str(saved(tmp_path, f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows)))


def verl(source, gold):
    return {"data_source": source, "prompt": f"A problem of {source}.", "reward_model": {"ground_truth": gold}}


@pytest.mark.parametrize("joined", [False, True], ids=["two files", "one table"])
def test_a_named_column_is_read_in_the_sources_that_have_it(tmp_path, joined):
    maths = {"question": "1 + 1?", "answer": "Count on.", "final": 2}
    if joined:
        empty = dict.fromkeys(maths | CODE)
        sources = file(tmp_path, "all", empty | maths | {"data_source": "m"}, empty | CODE | {"data_source": "code"})
    else:
        sources = f"{file(tmp_path, 'm', maths)},{file(tmp_path, 'code', CODE)}"
    problems = load(sources, input_key="text", output_key="final", reward_fn=[f"code={OWN}"])
    assert contents(problems) == [("1 + 1?", ("2",)), ("Write f.", ())]


@pytest.mark.parametrize("flag", ["input_key", "output_key"])
def test_a_named_column_that_no_source_has_is_refused(tmp_path, flag):
    sources = f"{file(tmp_path, 'a', MATHS)},{file(tmp_path, 'b', verl('b', 1))}"
    with pytest.raises(UserError, match=f"No training source has the column 'reward_model.truth'.*--{flag}"):
        load(sources, **{flag: "reward_model.truth"})


@pytest.mark.parametrize(
    ("row", "rewards", "message"),
    [
        ({"prompt": "Write f."}, [f"cod={OWN}"], "The flags name 'cod', which is not this source"),
        ({"prompt": "Write f."}, ["math", f"code={OWN}"], "math names no source, so it also applies to code"),
        (verl("taco", '{"inputs": []}'), ["math", f"taco={OWN}"], "math names no source, so it also applies to taco"),
    ],
)
def test_code_that_falls_to_the_built_in_grader_is_refused_with_the_cause(tmp_path, row, rewards, message):
    with pytest.raises(UserError, match=message):
        load(f"{file(tmp_path, 'm', MATHS)},{file(tmp_path, 'code', row)}", reward_fn=rewards)


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], {"org_sums": {"sevens": 1}, "other": {"math": 1}}),
        ([f"test={OWN}@2"], {"org_sums": {"sevens": 2}, "other": {"sevens": 2}}),
        (["org/sums=math"], {"org_sums": {"sevens": 1, "math": 1}, "other": {"math": 1}}),
    ],
)
def test_a_data_source_has_the_rewards_of_its_training_file_in_a_benchmark(tmp_path, more, expected):
    flags = {
        "prompt_data": file(tmp_path, "train", verl("org/sums", 1)),
        "eval_data": file(tmp_path, "test", verl("org/sums", 2), verl("other", 3)),
        "reward_fn": [f"train={OWN}", *more],
    }
    training, later = loader(**flags), loader(**flags)
    training.training(room=2000)
    later.tasks.trained = [Prompting.from_json(json.loads(json.dumps(p.to_json()))) for p in training.tasks.trained]
    for each in (training, later):
        assert {task.name: task.rewards for task in each.benchmarks()["test"].by_task()} == expected


def test_a_spreadsheet_names_its_sources_in_any_case_and_its_errors_are_no_golds(tmp_path):
    table = "Data Source,Problem,Answer\na,1 + 1?,2\na,1 / 0?,#DIV/0!\nb,2 + 1?,3\nb,Who?,#NAME?\nb,What?,#N/A\n"
    problems = load(saved(tmp_path, "table.csv", table))
    assert contents(problems) == [("1 + 1?", ("2",)), ("2 + 1?", ("3",))]
    assert [task.name for task in problems.by_task()] == ["a", "b"]


def test_a_question_is_the_same_however_its_accents_and_punctuation_are_typed(tmp_path):
    typed = load(file(tmp_path, "a", {"problem": "Zo\u00eb's sum is 5 - 3.", "answer": 2}))
    pasted = load(file(tmp_path, "b", {"problem": "Zoe\u0308\u2019s sum is 5 \u2212 3.", "answer": 2}, MATHS))
    assert pasted.count_asked_in(typed) == 1
