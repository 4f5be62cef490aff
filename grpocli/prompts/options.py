"""Multiple choice: letter a row's options into its question, and turn its gold into the right option's letter."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations
from string import ascii_uppercase
from typing import Any

from grpocli.errors import UserError
from grpocli.prompts.columns import ColumnPath, Row, cell, fold
from grpocli.prompts.distractors import distractors, lettered_with_distractors
from grpocli.prompts.turns import UnusableQuestion

GOLD_NAMES = ("answerkey", "answer_key", "correct", "correct_answer", "correct_option", "answer_index", "answer_idx")
_LIST_NAMES = ("choices", "options", "answer_choices", "answer_options")
_ONE_OPTION = re.compile(r"([A-Z])|(?i:(?:option|choice)[ _-]?([a-z]|\d))")  # a column for each, as spreadsheets have
_LABEL = re.compile(r"\(?([A-Za-z]|\d{1,2})[).:]?")
_LETTER = re.compile("[A-J]")
_OPTION_IN_TEXT = re.compile(r"(?<![A-Za-z])([A-J]) ?[).:．、）}]")  # as in "(A) 11" or "B. 12"
_NAMES_A_GOLD = re.compile("answer|correct|gold|label|letter|target", re.IGNORECASE)
# A gold that names several options by letter, as in "AD", "A, D", "(A) and (D)" or a table's "['A', 'D']".
_LETTERS = re.compile(r"\W*[A-J](?:(?:\W*|\W+and\W+)[A-J])+\W*")
_NUMBERS = re.compile(r"\[\s*\d{1,2}(?:[\s,]+\d{1,2})+\s*\]")  # the same by index, as in a table's "[0, 3]"
_MOST_LETTERS_TO_PERMUTE = 4
_ROWS_OF_EVIDENCE = 1000
# What a gold that is a number can mean.
_FROM_0, _FROM_1, _OWN_TEXT = "an index from 0", "an index from 1", "an option's own text"


@dataclass(frozen=True)
class Options:
    """One row's options, in order."""

    texts: tuple[str, ...]
    labels: tuple[str, ...] = ()  # the data's own, if it has any
    numbering: str = _OWN_TEXT  # what a number means in this source's golds
    right: int | None = None  # its place, where the columns' names give it and the gold is only its text

    def shown_after(self, question: str, gold: Any) -> str:
        """What to add to the question; nothing if it lists the options itself."""
        if len(self.texts) > len(ascii_uppercase):
            raise UnusableQuestion("more options than there are letters")
        if len(self.texts) == 1:  # all of them in one text, which has its own letters if it has any
            return "" if self.texts[0] in question else f"\n\n{self.texts[0]}"
        lettered = list(zip(ascii_uppercase, self.texts, strict=False))
        if all(text in question and re.search(rf"\b{letter} ?[).:}}]", question) for letter, text in lettered):
            return ""
        if len(self.places_of(gold)) > 1:
            request = "\n\nAnswer with the letters of all the right options."
        else:
            request = "" if self.place_of(gold) is None else "\n\nAnswer with the letter of the right option."
        return "\n\n" + "\n".join(f"{letter}. {text}" for letter, text in lettered) + request

    def golds(self, gold: Any) -> Any:
        """The right option's letter. A gold that is the option's own text stays right as well."""
        if len(places := self.places_of(gold)) > 1:
            return _all_of([ascii_uppercase[place] for place in places])
        place, text = self.place_of(gold), _gold_text(gold)
        if len(self.texts) == 1 and (letters := _several_letters(gold, self.texts[0])):
            return _all_of(letters)
        if place is None:
            if _is_index(text) and (
                self.numbering != _OWN_TEXT or (len(self.texts) == 1 and text not in self.texts[0])
            ):
                raise UnusableQuestion("an index that names no option")
            return gold
        letter = ascii_uppercase[place]
        is_own_text = text == self.texts[place] and self.numbering == _OWN_TEXT and not re.fullmatch("[A-Za-z]", text)
        return [letter, text] if is_own_text else letter

    def is_named_otherwise(self, gold: Any) -> bool:
        """Whether the gold gives the right options by index or by the data's own labels."""
        if self.right is not None or gold == (letters := self.golds(gold)):
            return False
        return isinstance(letters, str) or len(self.places_of(gold)) > 1

    def places_of(self, gold: Any) -> list[int]:
        """The options that a gold of several parts names, in order. Empty unless each part names one."""
        if self.right is not None or _gold_text(gold).casefold() in map(str.casefold, self.texts):
            return []
        places = {self.place_of(part) for part in _parts(gold)}
        return [] if None in places else sorted(place for place in places if place is not None)

    def place_of(self, gold: Any, numbering: str | None = None) -> int | None:
        """Which option the gold names, from 0."""
        text, numbering = _gold_text(gold), numbering or self.numbering
        if self.right is not None:
            return self.right
        if len(self.texts) == 1:
            return None
        if (place := self.labelled(text)) is not None:
            return place
        if numbering == _OWN_TEXT or not _is_index(text):
            return self.texts.index(text) if text in self.texts else None
        place = int(float(text)) - (numbering == _FROM_1)
        return place if 0 <= place < len(self.texts) else None

    def labelled(self, gold: str) -> int | None:
        labels = [label.upper() for label in self.labels] or list(ascii_uppercase[: len(self.texts)])
        found = _LABEL.fullmatch(gold)
        is_an_option = gold in self.texts and not self.labels and not gold.isupper()  # such as x or e
        return labels.index(found[1].upper()) if found and found[1].upper() in labels and not is_an_option else None


class OptionReader:
    """Reads the options of one source's rows."""

    def __init__(self, question: ColumnPath, answer: ColumnPath | None, source: str) -> None:
        self._question, self._answer, self._source = question, answer, source
        self._numbering: str | None = None

    def of(self, row: Row, rows_from_here: Callable[[], Iterator[Row]]) -> Options | None:
        """The first gold that is a number makes it read ahead, to see what numbers mean."""
        answer, options = self._answer, read_options(row, self._question)
        if options is None:
            lettered = answer and lettered_with_distractors(row, self._question, answer)
            return Options(lettered[0], right=lettered[1]) if lettered else None
        if answer and self._numbering is None and any(map(_is_index, _open_golds(row, options, answer))):
            self._numbering = _numbering(rows_from_here(), self._question, answer, self._source)
        return Options(options.texts, options.labels, self._numbering or _OWN_TEXT)


def has_options(row: Row, question: ColumnPath) -> bool:
    return bool(read_options(row, question) or distractors(row))


def with_its_letter(gold: Any, row: Row, question: str) -> Any:
    """Where the question lists its own options and a second column has the right one's letter, that is right too.

    A gold of several of those letters asks for them all.
    """
    if letters := _several_letters(gold, question):
        return _all_of(letters)
    if not isinstance(gold, str | int | float) or _LETTER.fullmatch(str(gold).strip()):
        return gold
    for name, value in row.items():
        is_letter = isinstance(value, str) and _LETTER.fullmatch(value) and _NAMES_A_GOLD.search(name)
        if is_letter and all(
            re.search(rf"(?<![A-Za-z]){letter} ?[).:．、）}}]", question) for letter in {"A", "B", value}
        ):
            return [gold, value]
    return gold


def _parts(gold: Any) -> list[Any]:
    """Those of a gold that may name several options; else the gold alone."""
    if isinstance(gold, list | tuple):
        return list(gold)
    if isinstance(gold, str) and _LETTERS.fullmatch(gold):
        letters = _LETTER.findall(gold)
        return letters if len(set(letters)) == len(letters) else [gold]
    if isinstance(gold, str) and _NUMBERS.fullmatch(gold.strip()):
        return re.findall(r"\d+", gold)
    return [gold]


def _several_letters(gold: Any, listing: str) -> list[str]:
    """The gold's letters in order, if it has several and the text letters its options with them."""
    parts = [str(part).strip() for part in _parts(gold)]
    if len(set(parts)) < max(2, len(parts)) or not all(map(_LETTER.fullmatch, parts)):
        return []
    if isinstance(gold, str) and gold.isalpha() and gold in listing:  # as the segment AD is, in geometry
        return []
    return sorted(parts) if {"A", "B", "C", *parts} <= set(_OPTION_IN_TEXT.findall(listing)) else []


def _all_of(letters: list[str]) -> list[str]:
    """The ways to write a whole set of options. The grader itself takes a list in any order."""
    orders = permutations(letters) if len(letters) <= _MOST_LETTERS_TO_PERMUTE else [tuple(letters)]
    return [", ".join(letters), *map("".join, orders)]


def read_options(row: Row, question: ColumnPath) -> Options | None:
    """From a column beside the question's, or from one column for each option."""
    beside = cell(row, question[:-1])
    for holder in [beside, row] if isinstance(beside, dict) and beside is not row else [row]:
        listed, separate = _option_columns(tuple(holder))
        found = (_parse(holder[name]) for name in listed)
        if options := next(filter(None, found), None) or _labelled({label: holder[name] for label, name in separate}):
            return options
    return None


@lru_cache(64)
def _option_columns(names: tuple[str, ...]) -> tuple[list[str], list[tuple[str, str]]]:
    """Those that hold a list of options, and those that hold one each, with its label."""
    matches = [(_ONE_OPTION.fullmatch(name.strip()), name) for name in names]
    separate = sorted(((found[1] or found[2]).upper(), name) for found, name in matches if found)
    labels = "".join(label for label, _ in separate)
    # Columns named A and B alone may be a problem's operands, and Q and A a question and its answer.
    is_a_run = len(labels) > 2 and any(run.startswith(labels) for run in (ascii_uppercase, "0123456789", "123456789"))
    return [name for name in names if fold(name) in _LIST_NAMES], separate if is_a_run else []


def _parse(value: Any) -> Options | None:
    if isinstance(value, str):
        value = _from_text(value.strip())
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # the columns of a table, as in ARC
        value = dict(zip(value["label"], value["text"], strict=False)) if value.get("label") else value["text"]
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        texts = [each.get("text", each.get("content", each.get("value"))) for each in value]
        labels = [each.get("label", each.get("key")) for each in value]
        value = dict(zip(labels, texts, strict=True)) if all(labels) else texts
    if isinstance(value, dict):
        return _labelled(value)
    if not isinstance(value, list) or not value:
        return None
    texts = [str(each).strip() for each in value]
    prefixed = [
        re.match(rf"(?is)\(?{letter} ?[).:]\s*(.+)", text) for letter, text in zip(ascii_uppercase, texts, strict=False)
    ]
    return Options(tuple(found[1] for found in prefixed if found) if len(texts) > 1 and all(prefixed) else tuple(texts))


def _labelled(options: dict[Any, Any]) -> Options | None:
    texts = {str(label): str(text).strip() for label, text in options.items() if text not in (None, "")}
    labels = [found[1] if (found := _LABEL.fullmatch(label)) else None for label in texts]
    if not texts:
        return None
    if not all(labels):
        return Options(("\n".join(f"{label}: {text}" for label, text in texts.items()),))
    in_order = sorted(zip(map(str, labels), texts.values(), strict=True), key=lambda pair: (len(pair[0]), pair[0]))
    return Options(tuple(text for _, text in in_order), tuple(label for label, _ in in_order))


def _from_text(text: str) -> Any:
    """A table's cell spells a list as JSON, Python or numpy does. Other text is shown as it is."""
    if text.startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
            return ast.literal_eval(re.sub(r"(?<=[^\[,\s]['\"])\s+(?=['\"])", ", ", text))
    return [text] if text.lower() not in ("", "none", "null", "nan") else None


def _gold_text(gold: Any) -> str:
    if isinstance(gold, list) and len(gold) == 1:
        gold = gold[0]
    return "" if gold is None else str(gold).strip()


def _is_index(text: str) -> bool:
    return re.fullmatch(r"-1|\d{1,2}(?:\.0)?", text) is not None


def _open_golds(row: Row, options: Options, answer: ColumnPath) -> list[str]:
    """The parts of the row's gold, but for those where a label already settles which option they name."""
    gold = cell(row, answer)
    parts = [gold] if _gold_text(gold) in options.texts else _parts(gold)
    texts = [] if len(options.texts) == 1 else map(_gold_text, parts)
    return [text for text in texts if options.labelled(text) is None and text not in ("", "-1")]  # -1 is withheld


def _numbering(rows: Iterable[Row], question: ColumnPath, answer: ColumnPath, source: str) -> str:
    """The one meaning of a number under which every gold names an option."""
    places: dict[str, list[int | None]] = {_OWN_TEXT: [], _FROM_0: [], _FROM_1: []}
    possible = list(places)
    for row in rows:
        if (options := read_options(row, question)) is None:
            continue
        for gold in _open_golds(row, options, answer):
            for numbering, found in places.items():
                is_readable = numbering == _OWN_TEXT or _is_index(gold)
                found.append(options.place_of(gold, numbering) if is_readable else None)
            possible = [each for each in possible if places[each][-1] is not None]
        if len(possible) <= 1 and len(places[_OWN_TEXT]) >= _ROWS_OF_EVIDENCE:
            break
    if possible and all(places[each] == places[possible[0]] for each in possible):
        return possible[0]
    named = {numbering: len(found) - found.count(None) for numbering, found in places.items()}
    if not possible and max(named[_FROM_0], named[_FROM_1]) <= max(named[_OWN_TEXT], len(places[_OWN_TEXT]) / 2):
        return _OWN_TEXT  # the golds are values, of which some are written otherwise among the options
    doubt = f"could be {' or '.join(possible)}" if possible else "do not all count the options from 0, nor all from 1"
    raise UserError(f"{source}: the numbers in {'.'.join(answer)!r} {doubt}. Write each gold as its option's letter.")
