"""The work that both trainers are given: prompts, a reward that skips nothing, and a model."""

import json
import random
import zlib
from pathlib import Path
from typing import Any

CASES = {
    "short": {"prompts": 8, "samples": 8, "tokens": 32},
    "long": {"prompts": 2, "samples": 8, "tokens": 256},
    "tool": {"prompts": 2, "samples": 8, "tokens": 160, "tool": True},
    "pictures": {"prompts": 2, "samples": 8, "tokens": 32, "model": "HuggingFaceTB/SmolVLM-256M-Instruct"},
}
RANDOM_MODEL = "random-1.5b"

_STORIES = (
    "A bakery sells {0} loaves on each weekday and {1} loaves on each day of the weekend. Every loaf costs ${2}, and"
    " the flour for a whole week costs ${3}. How much money is left after paying for the flour in one week?",
    "There are {0} pupils in a class and {1} in another. Each pupil plants {2} trees in the spring, but {3} of the"
    " trees do not survive the summer. How many of the trees are still growing at the end of the year?",
    "On Monday a courier rides {0} miles, and on Tuesday she rides {1} miles more than that. She is paid ${2} for"
    " each mile and spends ${3} on repairs. What does she earn over the two days, after the repairs are paid?",
    "The library bought {0} novels and {1} atlases last month. Shelves hold {2} books each, and {3} books were lent"
    " out before they could be shelved. How many shelves are needed for the new books that remain there?",
)


def questions(count: int, data: str | None) -> list[str]:
    """The first rows of `data`, or word problems of about GSM8K's length."""
    if data is None:
        rng = random.Random(0)
        numbers = [[rng.randint(3, 60) for _ in range(4)] for _ in range(count)]
        return [f"Problem {i + 1}. " + _STORIES[i % len(_STORIES)].format(*each) for i, each in enumerate(numbers)]
    from grpocli.prompts.arrow import HubDatasets
    from grpocli.prompts.columns import ANSWER_NAMES, QUESTION_NAMES, ColumnSpec, cell
    from grpocli.prompts.sources import Reading, open_source

    question = ColumnSpec("", None, QUESTION_NAMES)
    rows = next(
        iter(open_source(data, Reading(question, ColumnSpec("", None, ANSWER_NAMES), None, HubDatasets())).values())
    )
    first = [row for (_, row), _ in zip(rows, range(count), strict=False)]
    return [cell(row, question.require(first, data)) for row in first]


def write_prompts(path: Path, texts: list[str]) -> None:
    path.write_text("".join(json.dumps({"problem": text}) + "\n" for text in texts))


def write_picture_prompts(path: Path, count: int) -> None:
    """The demo's circles. Each step gets new ones, so that no feature is left over from the step before."""
    from grpocli.prompts.demo_pictures import splits

    rows = []
    for number, row in enumerate(splits()["train"][:count]):
        (picture := path.with_name(f"{number}.png")).write_bytes(row["image"])
        rows.append({"problem": "Describe each circle: its colour, and where it is.", "image": str(picture)})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def hashed(completions: list[Any], **_: Any) -> list[float]:
    """Differs within every group, so that no response can be skipped."""
    return [zlib.crc32(str(each).encode()) / 2**32 for each in completions]


def half_silent(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
    """The same, but constant for every other prompt, as when problems are too easy or too hard."""
    silent = sorted(set(prompts))[::2]
    return [0.0 if prompt in silent else reward for prompt, reward in zip(prompts, hashed(completions), strict=True)]


def write_random_model(folder: Path) -> None:
    """Qwen2.5-1.5B's shape with random weights, for machines that cannot download."""
    import torch

    from grpocli.checkup import bench

    bench.write_random_model(folder, bench.QWEN_1_5B, torch.bfloat16, torch.device("cpu"))
