"""Golds of several options, options in columns of wrong answers, placeholders, and downloaded folders."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasource import benchmarks, contents, load, saved

from grpocli.errors import UserError
from grpocli.report.problems_file import as_row

PRIMES = {"question": "Which are prime?", "options": ["11", "12", "15", "17"]}
LISTED = {"question": "Which are prime?\n(A) 11 (B) 12 (C) 15 (D) 17"}


def read(folder, rows, **flags):
    return load(saved(folder, "rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows)), **flags)


def read_again(folder, problems):
    """From the rows that a run writes to problems.jsonl."""
    return read(folder, [as_row(problems[index], names_source=False) for index in range(len(problems))])


@pytest.mark.parametrize(
    "row",
    [
        *(PRIMES | {"answer": gold} for gold in (["A", "D"], ["D", "A"], "AD", "A, D", "['A', 'D']", "(A) and (D)")),
        *(PRIMES | {"answer": gold} for gold in ([0, 3], "[0, 3]", ["11", "17"])),
        *(LISTED | {"answer": gold} for gold in (["A", "D"], "DA", "A,D")),
    ],
    ids=str,
)
def test_only_the_whole_set_of_right_options_is_right(tmp_path, grader, row):
    problems = read(tmp_path, [row])
    ((_, golds),) = contents(problems)
    right, wrong = ["A, D", "D, A", "AD", "DA", "\\text{A and D}"], ["A", "D", "A, B", "A, B, D", "ABD"]
    assert [each for each in right + wrong if grader.grade(f"\\boxed{{{each}}}", golds).correct] == right
    assert contents(read_again(tmp_path, problems)) == contents(problems)


@pytest.mark.parametrize(
    ("row", "golds"),
    [
        ({"question": "Name a root of the list A. B. C.", "answer": ["1", "2"]}, ("1", "2")),
        ({"question": "Which side is longest, AB or AC? Take (A), (B) and (C).", "answer": "AC"}, ("AC",)),
        ({"question": "Which side?", "options": ["AB", "AC", "BC"], "answer": "AC"}, ("B", "AC")),
        ({"question": "How was it?", "options": ["good", "bad", "fair", "poor"], "answer": "BAD"}, ("BAD",)),
    ],
)
def test_alternatives_and_segments_are_no_set_of_options(tmp_path, row, golds):
    assert contents(read(tmp_path, [row]))[0][1] == golds


@pytest.mark.parametrize(
    "columns",
    [
        lambda right, wrong: {"Correct Answer": right} | {f"Incorrect Answer {n + 1}": x for n, x in enumerate(wrong)},
        lambda right, wrong: {"correct_answer": right} | {f"distractor{n + 1}": x for n, x in enumerate(wrong)},
        lambda right, wrong: {"answer": right, "wrong_answers": wrong},
    ],
    ids=["GPQA", "SciQ", "list"],
)
def test_wrong_answers_are_lettered_in_with_the_right_one(tmp_path, columns):
    rows = [{"question": f"Case {n}: pick."} | columns("1", ["2", "3", "A"]) for n in range(80)]
    problems = read(tmp_path, rows)
    for question, (letter, text) in contents(problems):
        assert (text, f"\n{letter}. 1\n" in question, question.count(". A\n")) == ("1", True, 1)
    assert min(Counter(golds[0] for _, golds in contents(problems))[letter] for letter in "ABCD") > 10
    assert contents(read(tmp_path, rows[::-1])) == contents(problems)[::-1]
    assert contents(read_again(tmp_path, problems)) == contents(problems)


@pytest.mark.parametrize("word", ["proof", "notfound", "Proof.", "\\text{proof}", "Not found", "see solution"])
def test_a_word_that_stands_for_no_answer_is_no_gold(tmp_path, caplog, word):
    rows = [{"problem": "Show it.", "answer": word}, {"problem": "Which remain?", "answer": "none"}]
    assert contents(read(tmp_path, rows)) == [("Which remain?", ("none",))]
    assert "row 1 (" in caplog.text and "stands for no answer" in caplog.text


def write_subset(folder, subset, word):
    (folder / subset).mkdir(parents=True)
    for split in ("train", "test"):
        table = pa.table({"question": [f"{word} {split}"], "answer": ["025"]})
        pq.write_table(table, folder / subset / f"{split}-00000-of-00001.parquet")
    files = [{"split": split, "path": f"{subset}/{split}-*"} for split in ("train", "test")]
    return {"config_name": subset, "data_files": files}


def test_a_downloaded_data_set_is_read_as_datasets_would(tmp_path):
    main = write_subset(tmp_path / "set", "main", "Plain")
    assert contents(load(tmp_path / "set")) == [("Plain train", ("025",))]
    subsets = [main, write_subset(tmp_path / "set", "socratic", "Socratic")]
    saved(tmp_path / "set", "README.md", f"---\nconfigs: {json.dumps(subsets)}\n---\n")
    with pytest.raises(UserError, match=r"main.*socratic.*NAME@"):
        load(tmp_path / "set")
    assert contents(load(f"socratic@{tmp_path}/set")) == [("Socratic train", ("025",))]
    assert list(benchmarks(eval_data=f"main@{tmp_path}/set")) == ["train", "test"]


def test_what_the_hub_keeps_beside_the_data_is_no_split(tmp_path):
    saved(tmp_path, "aime.csv", "problem,answer\nFind it.,025\n")
    saved(tmp_path, "dataset_infos.json", '{"default": {"description": ""}}')
    saved(tmp_path, "README.md", "---\nlicense: [\n---\n")
    assert list(benchmarks(eval_data=str(tmp_path))) == ["aime"]
