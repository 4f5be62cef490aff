"""Decide whether an answer equals a gold one: exact rules by kind, and algebra for the rest.

Each rule returns None when the pair is not of its kind.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from grpocli.answers.estimate import estimate, plainly_differ
from grpocli.answers.normalise import compact, normalise, unwrap_text
from grpocli.answers.numbers import exact_value, word_value
from grpocli.answers.units import Quantity, split_unit

Algebra = Callable[[str, str], bool]  # (answer, gold), both normalised

MAX_ANSWER_LENGTH = 2000

_TIME = re.compile(r"(\d{1,2})(?::([0-5]\d))?(:[0-5]\d)? ?(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
_IN_BASE = re.compile(r"\(?(\d[\dA-Za-z.]*|[A-F][\dA-F]+)\)?(?:_\{?|\(?base)(\d+|[a-z]{3,})[})]?")
_ASSIGNMENT = re.compile(r"((?:[A-Za-z]|\\[a-z]+)(?:_\w|_\{\w+\})?) ?=([^=]+)")
_LIST_TOKEN = re.compile(r"\\text\{ ?(?:or|and) ?\}| (?:or|and) |\\[{}]|\\.|[][(){},;]")
_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_WORDS = re.compile(r"\(?([^\W\d_]+(?:[ '][^\W\d_]+)*)[.)]?")
_LABELLED_CHOICE = re.compile(r"\(?([A-E])[).:] (.+)")
_INEQUALITY = re.compile(r"[<>]|\\[lg]eq?(?![a-z])")
_OPENERS, _CLOSERS = ("(", "[", "{", "\\{"), (")", "]", "}", "\\}")


def matches_any(answer: str, golds: Sequence[str], algebra: Algebra) -> bool:
    if len(answer) > MAX_ANSWER_LENGTH:
        return False
    answer = normalise(answer)
    alternatives = [normalise(gold) for gold in golds if len(gold) <= MAX_ANSWER_LENGTH]
    return bool(answer) and (answer in alternatives or any(_equal(answer, gold, algebra) for gold in alternatives))


def _equal(answer: str, gold: str, algebra: Algebra) -> bool:
    if compact(answer) == compact(gold):
        return True
    for rule in (_same_time, _same_in_base, _same_choice, _same_words):
        if (verdict := rule(answer, gold)) is not None:
            return verdict
    if _equates_different_integers(answer):
        return False
    for compound_rule in (_same_union, _same_collection, _same_assignment, _same_approximation):
        if (verdict := compound_rule(answer, gold, algebra)) is not None:
            return verdict
    return _same_quantity(split_unit(answer, lenient=True), split_unit(gold, lenient=False), algebra)


def _same_quantity(answer: Quantity, gold: Quantity, algebra: Algebra) -> bool:
    if answer.conflicts_with(gold):
        return False
    first = _value(answer)
    second = _value(gold)
    if first is None or second is None:
        if re.fullmatch(r"[\d ]+", answer.amount) and first is None:
            return False  # several numbers side by side
        amounts = [f"{q.scale} \\cdot ({q.amount})" if q.scale > 1 else q.amount for q in (answer, gold)]
        return compact(amounts[0]) == compact(amounts[1]) or (not plainly_differ(*amounts) and algebra(*amounts))
    # 37% answers both "what percentage?" (37) and "what share?" (0.37).
    hundredths = [100 if "percent" in quantity.units else 1 for quantity in (answer, gold)]
    return first == second or first / hundredths[0] == second / hundredths[1]


def _value(quantity: Quantity) -> Fraction | None:
    if re.search(r"e [-+]", quantity.amount):
        return None  # 2e - 1 is Euler's number, not 0.2
    value = exact_value(compact(quantity.amount))
    if value is None:
        value = word_value(unwrap_text(quantity.amount))
    return None if value is None else value * quantity.scale


def _same_time(answer: str, gold: str) -> bool | None:
    times = [_TIME.fullmatch(unwrap_text(text).replace(" :", ":").replace(": ", ":")) for text in (answer, gold)]
    first, second = times
    if not (first and second) or not all(time[2] or time[4] for time in (first, second)):
        return None
    readings = []
    for time in (first, second):
        hour = int(time[1])
        hours = {hour % 12 + 12 * (time[4].lower() == "p")} if time[4] else {hour}
        if not time[4] and (first[4] or second[4]) and 1 <= hour <= 12:
            hours = {hour % 12, hour % 12 + 12}
        readings.append({(each, time[2] or "00", time[3] or ":00") for each in hours})
    return bool(readings[0] & readings[1])


def _same_in_base(answer: str, gold: str) -> bool | None:
    """The digits must agree, and the bases too where both are written."""
    texts = [compact(unwrap_text(text)) for text in (answer, gold)]
    matches = [_IN_BASE.fullmatch(text) for text in texts]
    if not any(matches) or not all(match or text.isalnum() for match, text in zip(matches, texts, strict=True)):
        return None
    digits = {(match[1] if match else text).lstrip("0").upper() for match, text in zip(matches, texts, strict=True)}
    bases = {exact_value(match[2]) or word_value(match[2]) or match[2] for match in matches if match}
    if matches[1] is None and bases != {10}:
        return False  # the gold is in base ten
    return len(digits) == 1 and len(bases) == 1


def _same_choice(answer: str, gold: str) -> bool | None:
    """`(C) 12` picks C, provided that it names no other choice."""
    letter = re.fullmatch(r"\(?([A-E])\)?", unwrap_text(gold))
    picked = _LABELLED_CHOICE.fullmatch(unwrap_text(answer))
    if not (letter and picked):
        return None
    return picked[1] == letter[1] and not re.search(r"\b(?:[A-E]|or)\b|\([a-e]\)", picked[2])


def _same_words(answer: str, gold: str) -> bool | None:
    first, second = (_WORDS.fullmatch(unwrap_text(text)) for text in (answer, gold))
    if not (first and second):
        return None
    if first[1].casefold() == second[1].casefold():
        return True
    # Algebra would read a word as a product of letters, and accept its anagrams.
    is_prose = "\\text" in answer + gold or re.search(r"[^\W\d_]{4}|^(?i:yes|no|odd)$|^[A-Z][a-z]{2}", second[1])
    return False if is_prose else None


def _equates_different_integers(answer: str) -> bool:
    """Algebra reads only the last side of `x = 5 = 6` or `x = 5 x = 6`, which would reward the hedge."""
    name, *sides = (compact(side) for side in answer.split("="))
    stated = {exact_value(side) for side in [name, *(side.removesuffix(name) for side in sides)]}
    return sum(value is not None and value.denominator == 1 for value in stated) > 1


@dataclass(frozen=True)
class _Collection:
    brackets: str  # "" for a bare list
    items: list[str]


def _split(text: str) -> list[str] | None:
    """The parts between top-level separators; None if the brackets do not balance."""
    items, start, depth = [], 0, 0
    for token in _LIST_TOKEN.finditer(text):
        depth += (token[0] in _OPENERS) - (token[0] in _CLOSERS)
        if depth < 0:
            return None
        if depth == 0 and (token[0] in ",;" or "or" in token[0] or "and" in token[0]):
            items.append(text[start : token.start()].strip())
            start = token.end()
    return [item for item in [*items, text[start:].strip()] if item] if depth == 0 else None


def _collection(text: str) -> _Collection | None:
    if _value(split_unit(text, lenient=True)) is not None and ", " not in text:
        return None  # its commas separate thousands
    brackets = ""
    items = _split(text)
    if items and len(items) == 1 and (enclosed := re.fullmatch(r"(\\\{|[\[(])(.*?)(\\\}|[\])])", text)):
        brackets = enclosed[1] + enclosed[3]
        items = _split(enclosed[2])
    return _Collection(brackets, items) if items and len(items) > 1 else None


def _same_collection(answer: str, gold: str, algebra: Algebra) -> bool | None:
    ours = _collection(answer)
    theirs = _collection(gold)
    if bool(ours) != bool(theirs):
        single = gold if ours else answer
        if _value(split_unit(single, lenient=False)) is not None:
            return False  # a hedge, or one value of several
        if estimate(single) is not None:
            # The same, unless the commas separate thousands, as in 1,000\pi.
            joined = [_THOUSANDS.sub(lambda match: match[0].replace(",", ""), text) for text in (answer, gold)]
            return joined != [answer, gold] and _equal(joined[0], joined[1], algebra)
    if not (ours and theirs) or re.search(r"\\pm|\\mp", answer + gold) or _INEQUALITY.search(answer + gold):
        return None
    kinds = {ours.brackets, theirs.brackets} - {""}
    is_vector = kinds == {"()", "[]"} and len(theirs.items) > 2
    if len(ours.items) != len(theirs.items) or (len(kinds) > 1 and not is_vector):
        return False
    if not kinds <= {"\\{\\}"}:
        # A bare pair may stand for a point, but not for an interval's closed ends.
        comparable = kinds == {"()"} or is_vector or ours.brackets == theirs.brackets
        return comparable and all(_equal(a, b, algebra) for a, b in zip(ours.items, theirs.items, strict=True))
    return _same_in_any_order(ours.items, theirs.items, algebra)


def _same_union(answer: str, gold: str, algebra: Algebra) -> bool | None:
    """`x < 1 or x > 3` answers a union of intervals."""
    parts = _split(answer) or []
    intervals = [each.strip() for each in gold.split("\\cup")]
    if len(parts) < 2 or len(parts) != len(intervals) or "and" in answer or not all(map(_INEQUALITY.search, parts)):
        return None
    return _same_in_any_order(parts, intervals, algebra)


def _same_in_any_order(ours: list[str], theirs: list[str], algebra: Algebra) -> bool:
    unmatched = list(ours)
    for item in theirs:
        partner = next((candidate for candidate in unmatched if _equal(candidate, item, algebra)), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return True


def _same_assignment(answer: str, gold: str, algebra: Algebra) -> bool | None:
    """`n = 16` answers 16, and the reverse."""
    ours = _ASSIGNMENT.fullmatch(answer)
    theirs = _ASSIGNMENT.fullmatch(gold)
    if (ours and theirs and ours[1] == theirs[1]) or (ours and "=" not in gold) or (theirs and "=" not in answer):
        return _equal(ours[2].strip() if ours else answer, theirs[2].strip() if theirs else gold, algebra)
    return None


def _same_approximation(answer: str, gold: str, algebra: Algebra) -> bool | None:
    """Of `exact ≈ rounded`, judge the one side that is written as the gold is, so that it is a single guess."""
    if answer.count("\\approx") != 1 or "\\approx" in gold:
        return None
    exact, rounded = (side.strip() for side in answer.split("\\approx"))
    return _equal(rounded if re.fullmatch("[A-Za-z]?", exact) or re.search(r"\.\d", gold) else exact, gold, algebra)
