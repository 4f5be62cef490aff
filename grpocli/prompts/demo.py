"""The demo's generated arithmetic."""

import random

from grpocli.prompts.columns import Row

_LARGEST_OPERAND = 19
_HELD_OUT = 128
_EXAMPLE_SUM = (3, "+", 4)

# Without a worked example, a model this small does not box its answers.
WORKED_EXAMPLE = ("What is 3 + 4?", "3 + 4 = \\boxed{7}")
TEMPLATE = (
    f"<|im_start|>user\n{WORKED_EXAMPLE[0]}<|im_end|>\n"
    f"<|im_start|>assistant\n{WORKED_EXAMPLE[1]}<|im_end|>\n"
    "<|im_start|>user\n{question}<|im_end|>\n"
    "<|im_start|>assistant\n"
)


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
