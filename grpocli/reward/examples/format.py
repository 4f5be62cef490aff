"""--reward_fn math --reward_fn grpocli.reward.examples.format:one_box@0.1"""

from typing import Any


def one_box(completions: list[Any]) -> list[float]:
    """1 for exactly one box after any thinking, whatever it holds."""
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [float(text.rpartition("</think>")[2].count("\\boxed{") == 1) for text in texts]
