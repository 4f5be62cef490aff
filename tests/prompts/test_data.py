"""Data as people have it, templates and tokens."""

import gzip
import json
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasource import benchmarks, contents, encoder, load, saved
from harness import Command, train
from hypothesis import given
from hypothesis import strategies as st
from sweep import sampled
from tiny import BOS, REWARDS, ROOT, SHARED_DATA, make_tokenizer, write_problems

from grpocli.errors import UserError
from grpocli.prompts import demo, sources, textfiles
from grpocli.prompts.arrow import HubDatasets
from grpocli.prompts.columns import ColumnSpec
from grpocli.prompts.stream import PromptStream
from grpocli.prompts.templates import TEMPLATES

EXAMPLES = ROOT / "data" / "examples"
CSV, JSONL = (EXAMPLES / "table.csv").read_text(), (EXAMPLES / "problem_answer.jsonl").read_text()
ROWS = json.loads((EXAMPLES / "capitalised.json").read_text())
EXPECTED = [(row["Problem"], (row["Answer"],)) for row in ROWS]


@pytest.mark.parametrize(
    "path", sorted(set(EXAMPLES.iterdir()) - {EXAMPLES / "responses.jsonl"}), ids=lambda path: path.name
)
def test_every_layout_reads_alike_and_no_answer_is_retyped(path):
    assert contents(load(path)) == EXPECTED


TSV = (EXAMPLES / "table.tsv").read_text()
SAVED_OTHERWISE = {
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.tsv": TSV.encode("utf-16"),
    "utf16-no-mark.jsonl": JSONL.encode("utf-16-le"),
    "windows.csv": CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + TSV.replace("\t", ";"),
    "tabs.csv": TSV,
    "title.csv": "My problems, week 3\n\n,\n" + CSV.replace("problem,answer", " Problem , ANSWER ,") + "\n,\n",
    "blank-lines.jsonl": "\n" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "indented.jsonl": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}, indent=1),
    "columns.json": json.dumps({key: {index: row[key] for index, row in enumerate(ROWS)} for key in ROWS[0]}),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "CAPITALS [1].CSV": CSV,
}


@pytest.mark.parametrize("name", SAVED_OTHERWISE)
def test_other_ways_of_saving_give_the_same_rows(tmp_path, name):
    assert contents(load(saved(tmp_path, name, SAVED_OTHERWISE[name]))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "problem,answer\nAdd 1, 2,3\n", "line 2: 3 cells under 2 headings"),
        ("a.csv", 'problem,answer\n"open,3\nnext,4\n', "Close each quoted cell"),
        ("a.csv", "problem;answer\nHalf?;0,5\n", "decimal or a list"),
        ("a.csv", "problem,answer,Answer\nq,1,2\n", "two columns"),
        ("a.csv", "problem,answer\nСколько?,1\n".encode("cp1251"), "line 2: the byte 0xd1 is not utf-8.*--encoding"),
        ("a.csv", "text,result\nq,1\n", "Its columns: 'text', 'result'.*--input_key"),
        ("a.jsonl", JSONL + '{"problem": "cut', "line 5: not valid JSON"),
        ("a.jsonl", "", "no rows"),
        ("a.json", "[1, 2]", "expected an object"),
        ("a.parquet", "not parquet", "Cannot read"),
        ("a.xlsx", "PK", "Save it as"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, data, message):
    with pytest.raises(UserError, match=message):
        load(saved(tmp_path, name, data))


def test_limits_on_rows_and_files(tmp_path, monkeypatch):
    long_row = json.dumps({"problem": "x" * textfiles.MAX_ROW_CHARACTERS, "answer": 1})
    with pytest.raises(UserError, match="line 5: a row may hold at most 4 MiB"):
        load(saved(tmp_path, "a.jsonl", JSONL + long_row))
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 10)
    with pytest.raises(UserError, match="16 GiB"):
        load(EXAMPLES / "table.csv")


def test_long_decimals_and_float32_survive(tmp_path):
    path = saved(tmp_path, "a.jsonl", '{"problem": "q", "answer": 0.12345678901234567890123}')
    assert contents(load(path)) == [("q", ("0.12345678901234567890123",))]
    pq.write_table(pa.table({"problem": ["q"], "answer": pa.array([0.1], pa.float32())}), tmp_path / "a.parquet")
    assert contents(load(tmp_path / "a.parquet")) == [("q", ("0.1",))]


def test_rows_are_counted_and_bad_ones_named(tmp_path, caplog):
    rows = [("a", "1"), ("b", ""), ("", "2"), ("c" * 30, "3"), (" A ", "1"), ("d" * 19, "4")]
    path = saved(tmp_path, "a.jsonl", "\n".join(json.dumps({"problem": q, "answer": a}) for q, a in rows))
    problems = load(path, prompt_max_length=20, dedup=True)
    assert problems.summary() == "2 of 6 rows; dropped: 2 unusable, 1 overlong, 1 repeated"
    assert "row 2 (empty answer), row 3 (no question text)" in caplog.text


def test_sources_limits_splits_and_dotted_keys(tmp_path, caplog):
    table = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict({"test": table}).save_to_disk(tmp_path / "disk")
    assert (
        contents(load(f"{tmp_path / 'disk'},{EXAMPLES / 'table.csv'}", max_train="1,2")) == EXPECTED[:1] + EXPECTED[:2]
    )
    assert "training on its only one, 'test'" in caplog.text
    assert contents(load(EXAMPLES / "nested.parquet", output_key="reward_model.style"))[0][1] == ("rule",)
    with pytest.raises(UserError, match="Choose among test"):
        load(tmp_path / "disk", train_split="dev")


def test_a_hub_id_with_a_subset_reaches_datasets(monkeypatch, tmp_path):
    with pytest.raises(UserError, match="the hub did not give it"):
        load("no-such-owner/no-such-data")
    datasets.DatasetDict({"train": datasets.Dataset.from_list(ROWS)}).save_to_disk(tmp_path)
    calls, loaded = [], datasets.load_from_disk(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", lambda *arguments, revision: calls.append(arguments) or loaded)
    assert contents(load("main@openai/gsm8k")) == EXPECTED
    assert calls == [("openai/gsm8k", "main")]


def test_benchmarks_are_named_and_selected(tmp_path):
    saved(tmp_path, "aime.csv", CSV)
    saved(tmp_path, "math.jsonl", JSONL)
    assert list(benchmarks(eval_data=str(tmp_path), eval_input_key="input")) == ["aime", "math"]
    assert (
        len(benchmarks(eval_data=f"{tmp_path}/aime.csv,{tmp_path}/math.jsonl", test_split="math", max_eval=3)["math"])
        == 3
    )
    with pytest.raises(UserError, match="Choose among aime, math"):
        benchmarks(eval_data=str(tmp_path), test_split="aime,amc")


def test_each_epoch_holds_every_prompt_in_a_new_order():
    problems = load("demo:arithmetic", max_train="20")
    stream = PromptStream(problems, seed=1)
    first, second = ([stream.at(position).question for position in range(start, start + 20)] for start in (0, 20))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(question for question, _ in contents(problems))
    assert PromptStream(problems, seed=1).at(27).question == second[7]


def test_the_demo_never_trains_on_a_held_out_problem_or_its_mirror():
    train, held_out = ({tuple(sorted(row["problem"][8:-1].split())) for row in rows} for rows in demo.splits().values())
    assert len(held_out) >= 100
    assert not held_out & (train | {("+", "3", "4")})


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="oat's prompt strings are not beside the checkout")
def test_templates_match_oats_byte_for_byte():
    assert json.loads((SHARED_DATA / "prompt_formats.json").read_text()).items() <= TEMPLATES.items()


@pytest.mark.parametrize("text", ["12", "<s>12", "<s><s>12"])
def test_one_bos_whatever_the_template_holds(text):
    assert encoder().encode(text).token_ids.tolist() == [BOS, 5, 6]
    assert encoder(tokenizer=make_tokenizer(adds_bos=False)).encode("12").token_ids.tolist() == [5, 6]


def test_template_files_chat_and_messages(tmp_path):
    template = saved(tmp_path, "template.txt", "\ufeff{x} {question}\r\n\\boxed{}")
    assert encoder(prompt_template=str(template)).render("{question}{0}", "boxed")[0] == "{x} {question}{0}\n\\boxed{}"
    chat = encoder(prompt_template="chat", system_prompt="S", chat_template_kwargs='{"suffix": "!"}')
    assert chat.render("Q", None)[0] == "<s>[system]S[user]Q[assistant]!"
    messages = [{"role": "user", "content": "Q"}]
    assert encoder(prompt_template="auto").render(messages, None)[0] == "<s>[user]Q[assistant]"
    assert encoder(prompt_template="no").render(messages, None)[0] == "Q"


@given(st.text(min_size=1), st.integers(0, 150), st.sampled_from(["no", "qwen3", "chat"]))
def test_the_length_bound_never_undercounts(question, limit, template):
    prompts = encoder(prompt_template=template)
    exact = len(prompts.encode(prompts.render(question, "boxed")[0]).token_ids)
    bound = prompts.length_bound(question, limit, "boxed")
    assert bound == exact or exact <= bound <= limit


@pytest.mark.slow
def test_loading_is_linear_in_time(tmp_path):
    def seconds_to_load(rows):
        path = write_problems(tmp_path / f"{rows}.jsonl", rows)
        started = time.process_time()
        assert len(load(path)) == rows
        return time.process_time() - started

    assert seconds_to_load(200_000) < 20 * seconds_to_load(20_000)


SYMBOLS = [
    "½ × ¾ ÷ 2?",
    "√2 × π ≈ ?",
    "∑∫∂∇≤≥≠→⇒∈∉⊂∪∩",
    "Größe über Äpfel",
    "“5 €” – ¿y?",
    "二加二等于几？",
    "😀+😀?",
    "2 + 3?",
]
ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()


@given(st.lists(st.sampled_from(SYMBOLS), min_size=1, max_size=12), st.sampled_from(ENCODINGS))
def test_text_full_of_symbols_is_decoded_as_it_was_saved(tmp_path_factory, questions, encoding):
    rows = "".join(json.dumps({"problem": each, "answer": 1}, ensure_ascii=False) + "\n" for each in questions)
    data, given = rows.encode(encoding, "ignore"), encoding if encoding == "cp1252" else None
    assert textfiles.read_text(saved(tmp_path_factory.mktemp("text"), "a.jsonl", data), given) == data.decode(encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("ascii_characters", [2**19 - 2, 2**20 - 2, 2**20 - 1, 3 * 2**20])
def test_an_accent_late_in_a_large_file_survives(tmp_path, encoding, ascii_characters):
    text = ("Add the numbers.\n" * 2**18)[:ascii_characters] + "€ for a café\n"
    assert textfiles.read_text(saved(tmp_path, "a.txt", text.encode(encoding)), "cp1252") == text


@pytest.mark.parametrize(
    ("data", "hint"),
    [
        ("```json\n" + JSONL + "```\n", "line 6.*Markdown fence"),
        (json.dumps(ROWS) + "\n```", "Markdown fence"),
        ("```json\n" + json.dumps(ROWS, indent=2) + "\n```", "line 2.*must start the file"),
        ("// exported\n" + json.dumps({"data": ROWS}, indent=2), "line 2.*must start the file"),
        ('[{"problem": "q", "answer": 1},]', "Remove the comma"),
        (JSONL + '{"problem": "q", "answer": 1, }', "line 5.*Remove the comma"),
        (JSONL + '{"problem": "\\sqrt 4", "answer": 2}', "backslashes doubled"),
        (JSONL + "{'problem': 'q'}", "double quotes"),
        (JSONL + '{"problem": "q", "answer"', "cut off"),
        ('"problem": "q", "answer": "1"}\n["r", "2"]\n' + JSONL, "line 1: .*Line 2 is broken too"),
    ],
)
def test_the_hint_for_bad_json_fits_its_cause(tmp_path, data, hint):
    with pytest.raises(UserError, match=hint) as refusal:
        load(saved(tmp_path, "a.jsonl", data))
    assert ("backslashes" in str(refusal.value)) == ("backslashes" in hint)


@pytest.mark.parametrize("filling", [b"\n", b"\0", b" ", b"\xe9", b'{"problem": "q", "answer": 1}\n'])
@pytest.mark.parametrize("name", sampled(["a.jsonl.gz", "a.json.gz", "a.csv.gz"], "a.jsonl.gz"))
def test_a_gzip_bomb_under_the_file_limit_is_refused_early(tmp_path, name, filling):
    bomb = gzip.compress(filling * (2**22 // len(filling))) * 2**11
    with pytest.raises(UserError, match="expands beyond 200 times"):
        load(saved(tmp_path, name, gzip.compress("é\n".encode()) + bomb))


@pytest.mark.parametrize(
    ("names", "source"),
    [
        ("part-00000.parquet part-00001.parquet", ""),
        ("part-00000-1f3a-c000.snappy.parquet part-00001-1f3a-c000.snappy.parquet", ""),
        ("data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet", ""),
        ("train/0000.parquet train/0001.parquet", ""),
        ("sums_001.parquet sums_002.parquet", ""),
        ("a.parquet b.parquet", "*.parquet"),
        ("one/a.parquet two/a.parquet", "**/a.parquet"),
    ],
)
def test_shards_and_globs_are_read_whole(tmp_path, names, source):
    saved(tmp_path, "_SUCCESS", "")
    for name, rows in zip(names.split(), (ROWS[:1], ROWS[1:]), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    assert contents(load(tmp_path / source)) == EXPECTED


def test_years_in_file_names_are_no_shard_numbers(tmp_path):
    for name in ("aime_2024.csv", "aime_2025.csv"):
        saved(tmp_path, name, CSV)
    found = benchmarks(eval_data=str(tmp_path))
    assert list(found) == ["aime_2024", "aime_2025"]


def prompt_of(tmp_path, row, **flags):
    path = saved(tmp_path, "a.jsonl", json.dumps(row | {"answer": 9}))
    return load(path, **{"prompt_template": "auto", "reward_fn": f"{REWARDS}:sevens"} | flags).prompt(0, 0).text


def test_text_parts_are_joined_and_an_image_is_refused(tmp_path):
    parts = [{"type": "text", "text": "Double 3."}, {"type": "text", "text": "Box it."}]
    row = {"messages": [{"role": "user", "content": parts}]}
    assert prompt_of(tmp_path, row) == "<s>[user]Double 3.\nBox it.[assistant]"
    parts.append({"type": "image", "url": "figure.png"})
    with pytest.raises(UserError, match="row 1 has a picture"):
        prompt_of(tmp_path, row)


def test_parts_of_a_prompt_are_used_or_noted(tmp_path, caplog):
    messages = [{"role": "user", "content": "3 and 6"}, {"role": "assistant", "content": "The sum is"}]
    row = {"system": "Be brief.", "instruction": "Add.", "messages": messages}
    assert prompt_of(tmp_path, row) == "<s>[user]3 and 6[assistant]"
    for advice in ("--system_key system", "--instruction_key instruction", "--continue_final_message"):
        assert advice in caplog.text

    caplog.clear()
    flags = {"system_key": "system", "instruction_key": "instruction", "continue_final_message": True}
    assert prompt_of(tmp_path, row, **flags) == "<s>[system]Be brief.[user]Add.\n\n3 and 6[assistant]The sum is"
    assert "left out" not in caplog.text
    assert prompt_of(tmp_path, row, prompt_template="r1", continue_final_message=True).endswith("<think>The sum is")
    with pytest.raises(UserError, match="Correct or remove --system_key"):
        prompt_of(tmp_path, row, system_key="sytsem")


def test_golds_that_no_rule_can_grade_are_shown_and_can_be_dropped(tmp_path, caplog):
    prose = "It grows until the tank is full and then stays level"
    rows = [{"problem": "a", "answer": "3"}, {"problem": "b", "answer": prose}, {"problem": "c", "answer": "Yes"}]
    path = saved(tmp_path, "a.json", json.dumps(rows))
    assert len(load(path)) == 3
    assert f"1 gold(s) would match only their very words, such as {prose!r}. --drop_unreliable_golds" in caplog.text
    assert [question for question, _ in contents(load(path, drop_unreliable_golds=True))] == ["a", "c"]


def test_a_very_deep_column_drops_its_row(world, flags, capsys):
    with open(flags["prompt_data"], "a") as file:
        file.write('{"problem": "9+9=", "answer": "18", "deep": ' + '{"a": ' * 900 + "1" + "}" * 901 + "\n")
    try:
        train(world, flags, max_steps=1)
    except UserError as refusal:  # the JSON parser's own limit depends on the depth of the stack
        assert "line 9" in str(refusal)
    else:
        is_too_deep = sys.version_info < (3, 12)  # later, C code has a higher limit of its own
        assert ("row 9 (nested too deeply)" if is_too_deep else "9 of 9 rows") in capsys.readouterr().out


def rows_of(path):
    spec = ColumnSpec("", None, ("problem",))
    return sources.open_source(str(path), sources.Reading(spec, spec, None, HubDatasets()))[""]


def test_a_gzip_that_is_damaged_in_the_middle(tmp_path):
    data = bytearray(gzip.compress(Path(write_problems(tmp_path / "plain.jsonl", 5000)).read_bytes()))
    data[20:60] = b"\xff" * 40
    (tmp_path / "rows.jsonl.gz").write_bytes(data)
    with pytest.raises(UserError, match="Cannot read"):
        list(rows_of(tmp_path / "rows.jsonl.gz"))


def test_a_gzip_that_expands_to_64_gib_is_refused_early(tmp_path):
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b"\n" * 2**24) * 2**12)
    with pytest.raises(UserError, match="expands beyond"):
        list(rows_of(tmp_path / "bomb.jsonl.gz"))


def test_a_large_json_list_is_parsed_a_row_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "_MAX_VALUES_AT_ONCE", 1000)
    monkeypatch.setattr(textfiles, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(textfiles, "MAX_DOCUMENT_CHARACTERS", 2**21)
    rows = [{"problem": n} for n in range(50_000)]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    tracemalloc.start()
    assert all(row == expected for (_, row), expected in zip(rows_of(path), rows, strict=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * path.stat().st_size
    path.write_text(json.dumps({"train": rows}))
    with pytest.raises(UserError, match="Save it as JSON Lines"):
        rows_of(path)


def fill_the_temporary_folder():
    tempfile.TemporaryFile = lambda: open("/dev/full", "r+b")  # noqa: SIM115


@pytest.mark.slow
def test_a_full_temporary_folder(flags, tmp_path):
    command = Command(flags, tmp_path / "log", prepare=fill_the_temporary_folder)
    assert command.wait() == 1
    assert "TMPDIR" in command.output
    assert "Traceback" not in command.output


def test_the_overlap_counts_only_rows_that_are_used(world, flags, tmp_path, capsys):
    held = Path(write_problems(tmp_path / "held.jsonl", 7))
    held.write_text(held.read_text() + '{"problem": "7+0=", "answer": "\\ud800"}\n')
    train(world, flags, eval_data=held, max_steps=1, reward_fn="math")
    assert "7 of its 7 questions" in capsys.readouterr().out
