"""Pictures as data sets publish them, and what is done about those that no model can be shown."""

import base64
import json
import random
import zipfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasource import load as load_for_text_model
from PIL import Image
from seeing import encoded, inputs_of, noise

from grpocli import pictures
from grpocli.errors import UserError
from grpocli.prompts import validation
from grpocli.prompts.picture_cells import listed
from grpocli.prompts.picture_folders import PictureFolders
from grpocli.prompts.picture_marks import with_plain_marks
from grpocli.prompts.turns import UnusableQuestion

A, B = encoded(noise(1)), encoded(noise(2))
AS_BASE64 = base64.b64encode(A).decode()


@pytest.fixture
def read(flags, tmp_path):
    """Start-up's inputs for these rows, with A and B as files beside them."""
    (tmp_path / "A.png").write_bytes(A)
    (tmp_path / "B.png").write_bytes(B)

    def inputs(*rows, **changes):
        rows = [{"answer": "7"} | row for row in rows]
        if "b'" in repr(rows):
            pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
        else:
            (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return inputs_of(flags | {"prompt_data": str(path), "rollout_batch_size": 1} | changes)

    return inputs


def shown(inputs, index=0):
    """The question, and its pictures by their letters."""
    prompt, letters = inputs.problems.prompt(index, 0), {noise(1).tobytes(): "A", noise(2).tobytes(): "B"}
    return prompt.question, "".join(letters[inputs.pictures.store.open(each).tobytes()] for each in prompt.pictures)


def asking(*parts):
    return {
        "prompt": [
            {
                "role": "user",
                "content": [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts],
            }
        ]
    }


LAYOUTS = {
    "geometry3k": ({"problem": "<image>Find x.", "images": [{"bytes": A, "path": "0.png"}]}, "<image>Find x.", "A"),
    "MathVista": (
        {"question": "How far?", "query": "Hint: in cm.\nHow far?", "image": "gone.jpg", "decoded_image": {"bytes": A}},
        "<image>Hint: in cm.\nHow far?",
        "A",
    ),
    "MathVision": ({"question": "Is <image1> in <image2>?", "image": A}, "Is <image> in image 2?", "A"),
    "MMMU": (
        {"question": "<image 2> or <image 1>? See <image 2>.", "image_1": "A.png", "image_2": "B.png", "image_3": None},
        "<image> or <image>? See image 2.",
        "BA",
    ),
    "missing marks": ({"question": "Like <image>?", "images": ["A.png", "B.png"]}, "<image>Like <image>?", "AB"),
    "a list as text": ({"question": "Q", "images": "['A.png', '.\\\\B.png']"}, "<image><image>Q", "AB"),
    "a data URL": ({"question": "Q", "image_url": f"data:image/png;base64,{AS_BASE64}"}, "<image>Q", "A"),
    "base64": ({"question": "Q", "img": AS_BASE64}, "<image>Q", "A"),
    "Qwen's mark": ({"question": "Q<|vision_start|><|image_pad|><|vision_end|>", "image": "A.png"}, "Q<image>", "A"),
    "TRL": (asking("Q", {"type": "image"}, "R", "S") | {"images": ["A.png", "B.png"]}, "<image>Q<image>R\nS", "AB"),
    "OpenAI": (asking({"type": "image_url", "image_url": {"url": "B.png"}}, "<image>Q"), "<image>Q", "B"),
    "a part and its copy": (asking({"type": "image", "image": "A.png"}, "Q") | {"image": "A.png"}, "<image>Q", "A"),
    "the hub's folder of images": ({"question": "Q", "file_name": "A.png"}, "<image>Q", "A"),
    "ChartQA": ({"query": "Q", "imgname": "B.png"}, "<image>Q", "B"),
    "a name that is no picture's": ({"question": "Q", "file_name": "gone.png", "path": "rows.jsonl"}, "Q", ""),
    "XTuner": (asking({"type": "image_url", "image_url": {"url": "B.png"}}, "<IMG_CONTEXT>Q"), "<image>Q", "B"),
    "ms-swift's tags": ({"query": "<img>B.png</img> or <img>A.png</img>?"}, "<image> or <image>?", "BA"),
    "LLaMA-Factory": (asking({"type": "text", "value": "Q"}, {"type": "image_url", "value": "B.png"}), "Q<image>", "B"),
    "pandas' array": ({"question": "Q", "images": "['B.png'\n 'A.png']"}, "<image><image>Q", "BA"),
    "JSON as text": ({"question": "Q", "image": '{"bytes": null, "path": "A.png"}'}, "<image>Q", "A"),
    "an empty cell as text": ({"question": "Q", "image": "{'bytes': None, 'path': None}"}, "Q", ""),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_published_layout(read, layout):
    row, *expected = LAYOUTS[layout]
    assert shown(read(row)) == tuple(expected)


def test_a_path_is_relative_to_its_own_file_and_may_lead_into_an_archive(flags, tmp_path):
    for name in "12":
        (tmp_path / name).mkdir()
        (tmp_path / name / "rows.jsonl").write_text('{"problem": "Q", "figure": "images/0.png", "answer": "7"}')
    (tmp_path / "1" / "images").mkdir()
    (tmp_path / "1" / "images" / "0.png").write_bytes(A)
    with zipfile.ZipFile(tmp_path / "2" / "images.zip", "w") as archive:
        archive.writestr("images/0.png", B)
    flags |= {"prompt_data": f"{tmp_path}/*/rows.jsonl", "rollout_batch_size": 1}
    inputs = inputs_of(flags | {"image_key": "figure"})
    assert [shown(inputs, index)[1] for index in (0, 1)] == ["A", "B"]
    with pytest.raises(UserError, match="No row has a picture in a column 'figur'"):
        inputs_of(flags | {"image_key": "figur"})


def test_a_table_may_hold_the_bytes_as_pandas_writes_them():
    cells = [{"bytes": each, "path": None} for each in (A, b"' \"} {", B)]
    assert listed(str(cells[0])) == [A]
    assert listed(str(np.array(cells))) == listed(str(cells)) == [A, b"' \"} {", B]


def test_a_misspelt_image_key_is_refused_also_beside_a_usual_column(read):
    with pytest.raises(UserError, match="No row has a picture in a column 'imgs'"):
        read({"problem": "Q", "image": "A.png"}, image_key="imgs")


def test_the_named_column_may_begin_after_many_rows_of_text(read):
    inputs = read(*[{"problem": "R"}] * 100, {"problem": "Q", "scan": "B.png"}, image_key="scan")
    assert shown(inputs, 100) == ("<image>Q", "B")


@pytest.mark.parametrize("folder", ["set", "set/data/png", "set/images", "working"])
def test_paths_may_start_near_the_data_file(tmp_path, monkeypatch, folder):
    for each in ("set/data", "working", folder):
        (tmp_path / each).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(tmp_path / "working")
    (tmp_path / folder / "1.png").write_bytes(A)
    assert PictureFolders("rows").of((tmp_path / "set/data",), "1.png") == (tmp_path / folder,)


def test_a_missing_picture_is_not_replaced_by_a_namesake(read, tmp_path, caplog):
    for folder in ("images", "png"):
        (tmp_path / folder).mkdir()
    (tmp_path / "images" / "1.png").write_bytes(B)
    inputs = read({"problem": "Q", "image": "1.png"}, {"problem": "R", "image": "A.png"})
    assert len(inputs.problems) == 1 and "row 1 (no file '1.png'" in caplog.text
    (tmp_path / "png" / "1.png").write_bytes(A)
    with pytest.raises(UserError, match=r"'1\.png' is in both"):
        read({"problem": "Q", "image": "1.png"})


def test_rows_may_be_keyed_by_their_ids(flags, tmp_path):
    (tmp_path / "A.png").write_bytes(A)
    rows = {name: {"question": name, "image": "A.png", "answer": "7"} for name in "12"}
    (path := tmp_path / "testmini.json").write_text(json.dumps(rows, indent=2))
    inputs = inputs_of(flags | {"prompt_data": str(path), "rollout_batch_size": 1})
    assert [shown(inputs, index) for index in (0, 1)] == [("<image>1", "A"), ("<image>2", "A")]


def test_pictures_under_another_name_or_in_another_form_do_not_go_unnoticed(read, caplog):
    read({"problem": "Q", "scan": A})
    read({"problem": "Q", "image": [[0, 255], [255, 0]]}, {"problem": "R"})
    assert "--image_key scan shows them" in caplog.text and "row 1 (a picture that is no bytes" in caplog.text


def test_every_picture_gets_exactly_one_mark():
    rng = random.Random(0)
    for _ in range(500):
        marks = rng.choices(["<image>", "<image0>", "<image 1>", "<image_2>", "<image3>", "Q"], k=rng.randint(0, 5))
        count = rng.randint(1, 4)
        try:
            question, order = with_plain_marks(" ".join(marks), count)
        except UnusableQuestion:
            assert "<image>" in marks
            continue
        assert question.count("<image") == question.count("<image>") == count and sorted(order) == [*range(count)]


def test_a_picture_is_turned_upright_and_put_on_white():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise
    upright = pictures.decoded(encoded(noise(1), exif=exif))
    assert np.array_equal(upright, np.rot90(noise(1), -1)) and not upright.getexif()
    diagram = Image.new("RGBA", (2, 1))
    diagram.putpixel((0, 0), (0, 0, 0, 255))
    for stored in (diagram, diagram.convert("LA"), diagram.convert("P")):
        assert np.asarray(pictures.decoded(encoded(stored))).tolist() == [[[0] * 3, [255] * 3]]
    assert pictures.decoded(encoded(Image.new("I;16", (1, 1), 128 * 257))).getpixel((0, 0)) == (128,) * 3


def test_no_drawing_vanishes_into_its_background_or_its_range():
    chalk = Image.new("RGBA", (2, 1))
    chalk.putpixel((0, 0), (255, 255, 255, 255))
    assert np.asarray(pictures.decoded(encoded(chalk))).tolist() == [[[255] * 3, [0] * 3]]
    for levels in (np.uint16([[0, 819, 4095]]), np.int32([[0, 13107, 65535]]), np.float32([[0, 0.2, 1]])):
        assert np.asarray(pictures.decoded(encoded(Image.fromarray(levels), "TIFF")))[0, :, 0].tolist() == [0, 51, 255]


def test_rows_whose_pictures_cannot_be_shown_are_dropped_and_named(read, tmp_path, caplog):
    faulty = {
        "damaged": A[:-200],
        "none of PNG": b"%!PS-Adobe-3.0 EPSF-3.0",
        "over 50,000,000 pixels": encoded(Image.new("1", (8000, 8000))),
        "over 100 times as long": encoded(Image.new("1", (404, 2))),
    }
    faulty["run git lfs pull"] = b"version https://git-lfs.github.com/spec/v1\n"
    for number, data in enumerate(faulty.values()):
        (tmp_path / f"{number}.png").write_bytes(data)
    rows = [{"problem": "Q", "image": name} for name in ("0.png", "1.png", "2.png", "3.png", "4.png", "5.png", "A.png")]
    rows += [{"problem": "<image><image>", "image": "A.png"}, {"problem": "<image>", "image": None}]
    assert len(read(*rows).problems) == 1
    reasons = [*faulty, f"no file '5.png' in {tmp_path}", "2 marks for 1", "and no picture"]
    assert [each for each in reasons if each not in caplog.text] == []


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": "Q", "image": "https://pictures.test/1.png"}, "nothing is fetched.*Download"),
        ({"problem": "<image>Q", "scan": "A.png"}, "Name the column with --image_key"),
        ({"problem": "Q", "figure": "A.png", "chart": "B.png"}, "both 'figure' and 'chart'.*--image_key"),
        ({"problem": "Q", "image": "gone.png"}, "none of its pictures was found.*'gone.png'"),
        ({"problem": "Q", "video": "A.mp4"}, "would never see"),
    ],
)
def test_what_is_refused(read, row, message):
    with pytest.raises(UserError, match=message):
        read(row)


def test_a_model_of_another_family_is_refused(flags):
    with pytest.raises(UserError, match=r"row 1 has a picture, which cannot be shown to a llama model.*Qwen2\.5-VL"):
        load_for_text_model(flags["prompt_data"])


def test_a_picture_is_part_of_its_problem(read):
    rows = [{"problem": "Q", "image": name} for name in ("A.png", "B.png", AS_BASE64)]
    assert len(read(*rows, dedup=True).problems) == 2
    data = read(*rows, val_size=1).data
    assert {*data.problems.question_keys, *data.held_out.question_keys} == {*read(*rows).problems.question_keys}
    assert not set(data.problems.question_keys) & set(data.held_out.question_keys)


def test_a_benchmark_takes_the_training_rows_instruction_and_not_their_marks(read, tmp_path):
    (tmp_path / "test.jsonl").write_text('{"problem": "Bare?", "answer": "1"}')
    rows = [{"problem": f"<image>\nUse \\boxed{{}}.\n{words}", "image": "A.png"} for words in ("One?", "Two?")]
    (benchmark,) = read(*rows, eval_data=str(tmp_path / "test.jsonl")).data.benchmarks.values()
    assert benchmark.prompt(0, 0).messages[0]["content"] == "\nUse \\boxed{}.\nBare?"


@pytest.mark.parametrize("family", ["idefics3", "mistral3"])
def test_a_wide_picture_that_fits_is_not_shrunk(read, seeing, tmp_path, family):
    noise(0, 800, 40).save(tmp_path / "wide.png")

    def prompt(limit):
        changes = {"pretrain": seeing(family), "max_image_tokens": None, "prompt_max_length": limit}
        return read({"problem": "Q", "image": "wide.png"}, **changes).problems.prompt(0, 0).token_ids.tolist()

    whole = prompt(900)
    assert prompt(len(whole)) == whole


def test_held_out_rows_keep_their_pictures_cells_for_a_reward(read, tmp_path):
    cells = [[{"bytes": each, "path": "0.png"}] for each in (A, B)]
    inputs = read(*({"problem": "Q", "images": each} for each in cells))
    paths = partial(inputs.pictures.store.paths, folder=tmp_path / "images")
    (tmp_path / validation.VALIDATION_FILE).write_text(validation.validation_text(inputs.problems, paths))
    run = SimpleNamespace(path=tmp_path, flags={"prompt_data": inputs.config.data.prompt_data})
    tasks = SimpleNamespace(for_benchmark=lambda *_: inputs.problems[0].task)
    stored = validation._StoredSource(run, SimpleNamespace(tasks=tasks, encoder=inputs.encoder))
    assert [stored.problem_at(index).columns["images"] for index in (0, 1)] == cells


def test_pictures_shrink_to_fit_and_a_row_that_still_does_not_is_dropped_whole(read, seeing, tmp_path):
    noise(0, 640, 480).save(tmp_path / "large.png")
    rows = [{"problem": "x" * words, "images": ["large.png"] * count} for words, count in ((1, 1), (1, 2), (280, 1))]
    qwen = {"pretrain": seeing("qwen3_vl"), "prompt_max_length": 400}

    def slots(**changes):
        problems = read(*rows, **qwen | changes).problems
        prompts = [problems.prompt(index, 0) for index in range(len(problems))]
        assert all(len(each.token_ids) <= 400 for each in prompts)
        return [[len(shown.slots) for shown in each.input.pictures] for each in prompts]

    # The model's own limit is 200 tokens, which at 4:3 is 16 × 12. The template and the instruction take 92.
    assert slots(max_image_tokens=None) == [[16 * 12], [14 * 10] * 2]
    assert slots(max_image_tokens=16) == [[4 * 3], [4 * 3] * 2, [4 * 3]]
