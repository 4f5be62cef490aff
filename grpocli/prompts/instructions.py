"""Ask a model to state its answer in the format that is graded, and see which formats a prompt already asks for."""

import re

_OPENING = "Please reason step by step, and "
INSTRUCTIONS = {
    "boxed": _OPENING + "put your final answer within \\boxed{}.",
    "answer_tags": _OPENING + "put your final answer within <answer></answer>.",
    "hashes": _OPENING + 'put your final answer on the last line, after "#### ".',
    "answer_line": _OPENING + 'put your final answer on the last line, after "Answer: ".',
    "last_number": _OPENING + "end with your final answer as a number.",
}

# A mention is not enough: questions hold boxed blanks and Markdown headings, and base prompts end with "Answer:".
_QUOTE = "[\"'`“‘]"
_REQUESTS = {
    "boxed": re.compile(
        r"\\boxed(?!\s*\{)|\\boxed\s*\{\W*\}|\\boxed\s*\{[^}]*(?:answer|result|number|letter)"
        r"|\b(?:in|within|inside|into|using|format)\W{1,6}boxed(?!\s*\{\s*\\\w*(?:phantom|quad|space))",
        re.IGNORECASE,
    ),
    "answer_tags": re.compile("<answer>"),
    "hashes": re.compile(rf"(?:{_QUOTE}|\b(?:after|with|by|format:?) )####|#### ?[<\[{{]"),
    "answer_line": re.compile(rf"{_QUOTE}Answer:|\bAnswer: ?(?:\$Answer|<[a-z ]*answer|[\[{{][a-z ]*answer)", re.I),
}
_BARE_NUMBER = re.compile(r"\banswer with (?:just |only )?(?:a|one|the) (?:single )?number\b", re.IGNORECASE)


def formats_asked_for(prompt: str) -> set[str]:
    return {name for name, request in _REQUESTS.items() if request.search(prompt)}


def needs_instruction(prompt: str, answer_format: str) -> bool:
    """A request for a bare number does not choose the format. But where that is the format, it says enough."""
    return not (formats_asked_for(prompt) or (answer_format == "last_number" and _BARE_NUMBER.search(prompt)))
