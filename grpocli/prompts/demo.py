"""The demo's generated arithmetic."""

import operator
import random
from itertools import cycle, islice

from grpocli.prompts.columns import Row

_LARGEST_OPERAND = 19
_HELD_OUT = 128
_EXAMPLE_SUM = (3, "+", 4)
_REQUEST = "Use Python."

# Without a worked example, a model this small does not box its answers, or call a tool.
WORKED_EXAMPLES = {
    "demo": ("What is 3 + 4?", "3 + 4 = \\boxed{7}"),
    "tool_demo": (
        f"What is 312 times 45? {_REQUEST}",
        "```python\nprint(312 * 45)\n```\n```output\n14040\n```\n\\boxed{14040}",
    ),
}
TEMPLATES = {
    name: f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
    "<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    for name, (question, answer) in WORKED_EXAMPLES.items()
}
_STORIES = {
    "What is {0} times {1}?": operator.mul,
    "{0} crates hold {1} nails each. How many nails is that?": operator.mul,
    "A hall is {0} cm long and {1} cm wide. What is its area?": operator.mul,
    "What is the remainder when {0} is divided by {1}?": operator.mod,
    "What is {0} divided by {1}, rounded down?": operator.floordiv,
    "How many full boxes of {1} can be filled from {0} eggs?": operator.floordiv,
}


def splits() -> dict[str, list[Row]]:
    """The same split in every run. A problem and its mirror image always fall on the same side."""
    facts = [
        (small, sign, large)
        for small in range(1, _LARGEST_OPERAND + 1)
        for large in range(small, _LARGEST_OPERAND + 1)
        for sign in "+-"
        if (small, sign, large) != _EXAMPLE_SUM
    ]
    random.Random(0).shuffle(facts)
    held_out = [_row(large, sign, small) for small, sign, large in facts[:_HELD_OUT]]
    train = [_row(large, sign, small) for small, sign, large in facts[_HELD_OUT:]]
    train += [_row(small, sign, large) for small, sign, large in facts[_HELD_OUT:] if sign == "+" and small != large]
    return {"train": train, "held_out": held_out}


def _row(left: int, sign: str, right: int) -> Row:
    return {"problem": f"What is {left} {sign} {right}?", "answer": str(left + right if sign == "+" else left - right)}


def large_number_splits() -> dict[str, list[Row]]:
    """Short stories whose numbers are too large for a small model to work out in its head."""
    rng, rows = random.Random(0), []
    for story, solve in islice(cycle(_STORIES.items()), 600):
        numbers = rng.randrange(10_000, 100_000), rng.randrange(101, 1000)
        rows.append({"problem": f"{story.format(*numbers)} {_REQUEST}", "answer": str(solve(*numbers))})
    return {"train": rows[60:], "held_out": rows[:60]}
