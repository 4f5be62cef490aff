"""--reward_fn math --reward_fn grpocli.reward.examples.format:one_box@0.1"""

from typing import Any

from grpocli.answers.extraction import after_thinking
from grpocli.answers.syntax import group_end


def one_box(completions: list[Any], final_text: list[str] | None = None) -> list[float]:
    """1 for exactly one box after any thinking, if it is closed, whatever it holds."""
    boxes = (text.split("\\boxed{")[1:] for text in final_text or final_texts(completions))
    return [float(len(each) == 1 and group_end(each[0], 0) is not None) for each in boxes]


def final_texts(completions: list[Any]) -> list[str]:
    """For a caller that passes no `final_text`, such as TRL or a function that wraps an example."""
    return [after_thinking(each if isinstance(each, str) else each[0]["content"]) for each in completions]
