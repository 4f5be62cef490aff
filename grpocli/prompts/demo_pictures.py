"""The demo's generated pictures: circles to count."""

import io
import random

from PIL import Image, ImageDraw

from grpocli.prompts.columns import Row

_QUESTION = "How many circles are there? Answer with a number."
_TRAINING, _HELD_OUT = 108, 72
_MOST_CIRCLES = 9
_PLACES_ACROSS, _PLACE, _DIAMETER = 4, 128, 80
_COLOURS = ("red", "green", "blue", "orange", "purple", "black")


def splits() -> dict[str, list[Row]]:
    """The same in every run. Each count is as common as any other, and no picture is drawn twice."""
    rng, counts = random.Random(0), dict[bytes, int]()
    while len(counts) < _TRAINING + _HELD_OUT:
        count = 1 + len(counts) % _MOST_CIRCLES
        counts[_circles(count, rng)] = count
    rows = [{"problem": _QUESTION, "image": picture, "answer": str(count)} for picture, count in counts.items()]
    return {"train": rows[_HELD_OUT:], "held_out": rows[:_HELD_OUT]}


def _circles(count: int, rng: random.Random) -> bytes:
    image = Image.new("RGB", (_PLACES_ACROSS * _PLACE,) * 2, "white")
    for place in rng.sample(range(_PLACES_ACROSS**2), count):
        centre = [(index + 0.5) * _PLACE for index in divmod(place, _PLACES_ACROSS)]
        ImageDraw.Draw(image).circle(centre, _DIAMETER / 2, fill=rng.choice(_COLOURS))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
