"""Find the places at which a solution may be cut, so that what comes before does not give its answer away.

Any mention of the answer counts, also one that is only a coincidence: a short hint costs little, and a spoiler teaches
the model to copy.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction

from grpocli.answers.extraction import FORMATS, extract_answer
from grpocli.answers.numbers import exact_value
from grpocli.answers.patterns import verbose
from grpocli.answers.vocabulary import NUMBER_WORDS
from grpocli.prompts.problem import Problem
from grpocli.prompts.turns import user_text

Atom = Fraction | str  # a number's value, a word, or a letter

_ANNOUNCEMENT = verbose(r"\\boxed | \\fbox | \#{4} | <answer> | \banswer \*{0,2} [ ]? (?: : | is\b )", re.IGNORECASE)
_ATOM = verbose(
    r"""
    \\[dt]?frac \s* (?P<above>\d) \s* (?P<below>\d)                             # \frac12
    | (?P<columns> \d\.? (?: \s*&\s* \d(?!\d)\.? )+ )                            # 3 & 2 & 6. & 5, in a table
    | (?P<number> \d+ (?: (?:,|\{,\}|,\\!) \d{3}(?!\d) )* (?:\.\d+)? | \.\d+ )   # 1,250.5 or .5
    | \\ (?P<symbol> pi | infty | emptyset )
    | \\[A-Za-z]+                                                               # other commands only give a form
    | (?P<word> (?i:[a-z]+ty-(?:one|two|three|four|five|six|seven|eight|nine)) | [^\W\d_]+ )
    """
)
_VALUES_OF_WORDS = {word.replace(" ", "-"): Fraction(value) for value, word in enumerate(NUMBER_WORDS)}
_MOST_DIGITS = 100
# The parts of an answer count as a mention when they stand among this many times their number, as in "x = 1 or x = 2".
_SPREAD = 3

_END_OF_LINE = re.compile(r"(?<=\S)[ \t\r]*\n(?:\s*\n)?(?=\s*\S)")
_END_OF_SENTENCE = re.compile(r"(?<=[.!?])(?=\s+\S)|(?<=[.!?]\$)(?=\s+\S)|(?<=[。！？])(?=.)")
_END_OF_EQUATION = re.compile(r"=\s*-?\d+(?:[.,]\d+)*(?!\d)(?=.)")
_END_OF_TERM = re.compile(r"(?<=\w)(?![.,]\d)(?=\W)")

_LETTERS = re.compile(r"(?:\\text\w*|\W)*[A-Z](?:\W+[A-Z])*\W*")  # B, or \text{(B)}, or A, D
_OPTION = r"(?<![\w.])%s ?[).:}]"


def answers_of(problem: Problem) -> list[str]:
    """Its golds. Where those are letters, the right options' own text gives the answer away as well."""
    letters = {each for gold in problem.golds if _LETTERS.fullmatch(gold) for each in re.findall("[A-Z]", gold)}
    texts = (_text_of_option(letter, user_text(problem.question)) for letter in sorted(letters))
    return [*problem.golds, *filter(None, texts)]


def _text_of_option(letter: str, question: str) -> str:
    """It runs to the next letter or the end of its line. The options come after any "point A." in the question."""
    *before, rest = re.split(_OPTION % letter, question)
    line = rest.strip().partition("\n")[0] if before else ""
    return re.split(_OPTION % "[A-Z]", line)[0].strip(" (")


def safe_cuts(solution: str, golds: Sequence[str]) -> list[int]:
    """Offsets in rising order. Each ends a step, and the solution's last step and its answer come after them all."""
    cuts = _ends_of_steps(solution)
    stated = (extract_answer(solution, name) for name in FORMATS if name != "last_number")
    mentions = [at for answer in {*golds, *filter(None, stated)} for at in _first_mentions(answer, solution)]
    announced = found.start() if (found := _ANNOUNCEMENT.search(solution)) else len(solution)
    count = bisect_right(cuts, min([announced, *mentions]))
    if found and count and min(mentions, default=announced) >= cuts[count - 1]:
        # No earlier step spells the answer out. If this one only announces it, the working has ended in the step
        # before, which then holds the answer in some other form.
        only_announces = not any(map(str.isdigit, solution[cuts[count - 1] : announced]))
        count -= only_announces
    return cuts[:count]


def _ends_of_steps(solution: str) -> list[int]:
    """The steps are the lines where there are several, and else the sentences, the equations or the terms."""
    for pattern in (_END_OF_LINE, _END_OF_SENTENCE, _END_OF_EQUATION, _END_OF_TERM):
        if ends := [found.end() for found in pattern.finditer(solution)]:
            return ends
    return []


def _first_mentions(answer: str, solution: str) -> Iterator[int]:
    """Where the solution first spells the answer out, in each of the ways that it may."""
    parts = {atom for atom, _ in _atoms(answer)}
    numbers: set[Atom] = {atom for atom in parts if isinstance(atom, Fraction)}  # "5 cm" is given away by "5"
    value = exact_value(answer.replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac"))
    if not parts and answer in solution:
        yield solution.index(answer)
    for wanted in (numbers or parts, set() if value is None else {abs(value)}):
        last_seen: dict[Atom, int] = {}
        for place, (atom, offset) in enumerate(_atoms(solution) if wanted else ()):
            if atom in wanted:
                last_seen[atom] = place
                if len(last_seen) == len(wanted) and place - min(last_seen.values()) < _SPREAD * len(parts):
                    yield offset
                    break


def _atoms(text: str) -> Iterator[tuple[Atom, int]]:
    """What is left without signs, brackets and formatting, each with its offset."""
    for found in _ATOM.finditer(text):
        cells = (found["columns"] or "").split("&")
        for digits in filter(None, (*found.group("above", "below", "number", "columns"), *cells)):
            plain = re.sub(r"[^\d.]", "", digits)
            is_a_number = len(plain) <= _MOST_DIGITS and plain.count(".") <= 1
            yield Fraction(plain) if is_a_number else plain, found.start()
        if word := found["symbol"] or found["word"]:
            # The option A is not the article a.
            yield _VALUES_OF_WORDS.get(word.casefold(), word.casefold() if len(word) > 1 else word), found.start()
