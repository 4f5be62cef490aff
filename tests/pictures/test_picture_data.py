"""Pictures as data sets publish them, and what is done about those that no model can be shown."""

import base64
import json
import random
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasource import load as load_for_text_model
from PIL import Image
from seeing import encoded, inputs_of, noise

from grpocli import pictures
from grpocli.errors import UserError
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


def test_pictures_under_another_name_or_in_another_form_do_not_go_unnoticed(read, caplog):
    read({"problem": "Q", "diagram": A})
    read({"problem": "Q", "image": [[0, 255], [255, 0]]}, {"problem": "R"})
    assert "--image_key diagram shows them" in caplog.text and "row 1 (a picture that is no bytes" in caplog.text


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


def test_rows_whose_pictures_cannot_be_shown_are_dropped_and_named(read, tmp_path, caplog):
    faulty = {
        "damaged": A[:-200],
        "none of PNG": b"%!PS-Adobe-3.0 EPSF-3.0",
        "over 50,000,000 pixels": encoded(Image.new("1", (8000, 8000))),
        "over 100 times as long": encoded(Image.new("1", (404, 2))),
    }
    for number, data in enumerate(faulty.values()):
        (tmp_path / f"{number}.png").write_bytes(data)
    rows = [{"problem": "Q", "image": name} for name in ("0.png", "1.png", "2.png", "3.png", "4.png", "A.png")]
    rows += [{"problem": "<image><image>", "image": "A.png"}, {"problem": "<image>", "image": None}]
    assert len(read(*rows).problems) == 1
    reasons = [*faulty, f"no file '4.png' in {tmp_path}", "2 marks for 1", "and no picture"]
    assert [each for each in reasons if each not in caplog.text] == []


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"problem": "Q", "image": "https://pictures.test/1.png"}, "nothing is fetched.*Download"),
        ({"problem": "<image>Q", "figure": "A.png"}, "Name the column with --image_key"),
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
