"""Settle what an answer claims, before its value is compared with anything.

The invariant: a response states one value. `settle` takes one path through the text and returns one `Claim`. Whatever
else the text holds, such as further links of a chain, can make it wrong and is never offered as a second guess.
"""

import re
from typing import NamedTuple

from grpocli.answers.clauses import split_clause
from grpocli.answers.names import is_constant, is_name
from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.options import read_option
from grpocli.answers.patterns import verbose
from grpocli.answers.prose import without_wording
from grpocli.answers.question import counted_in, options_in
from grpocli.answers.rounding import Same, is_long_decimal, rounds_to
from grpocli.answers.sides import Side
from grpocli.answers.syntax import OR, SIGNS, enclosed, items_of, split, without_commas
from grpocli.answers.units import split_unit
from grpocli.answers.vocabulary import SCALES, is_qualifier, may_be_counted, singulars, words_of

_LABELLED_VALUE = verbose(r"(?P<label> [A-Za-z]{3,} (?:\s[A-Za-z]+){0,3} ) \s?:\s? (?P<value>.+)")  # Total cost: 3
_LENGTH = re.compile(r"\|([A-Z]{2})\|")  # |PQ|, which names the same as PQ
_CHAIN_SIGNS = rf"{SIGNS}|\\in ?(?=\\\{{)"  # those of a relation, and the \in of x \in \{3, 8\}
_MOST_COUNTED_WORDS = 3
_MOST_LAYERS = 4  # of words around a value


class Claim(NamedTuple):
    """What a text states, less the words around it."""

    statement: str
    name: str = ""  # as in x, f(n), Maximum or (D)
    value: str = ""  # what the name or the chain stands for; empty where the statement is itself the value
    rounded: str = ""  # an answer's closing rounding, of three figures or more
    clause: str = ""  # such as "for all real x"
    links: tuple[str, ...] = ()  # the chain's other forms of the value, without its roundings
    is_option: bool = False  # whether the statement is an option's letter, and the value what follows it

    @property
    def stated(self) -> str:
        """The text that is compared in the end."""
        return self.value or self.statement


def answer_side(gold: str, question: str) -> Side:
    """An answer may use the gold's words, and the first few of those for what the question counts."""
    gold_words, counted = words_of(gold), counted_in(question)
    # Asked for dozens, `7 dozen` states 7, unless the gold is itself written as `7 dozen`.
    gold_scales = SCALES.keys() & {each for word in gold_words for each in singulars(word)}
    asked = [word for phrase in counted for word in words_of(phrase)[:_MOST_COUNTED_WORDS] if may_be_counted(word)]
    words = [word for word in gold_words if not is_qualifier(word)]
    words += [word for word in asked if not singulars(word) & gold_scales]
    return Side(
        is_gold=False,
        trusted_words=frozenset(each for word in words for each in singulars(word)),
        counted=counted,
        may_paraphrase=len(items_of(gold)) > 1,  # in a list, what describes a noun only has to tell the items apart
        options=options_in(question),
    )


def settle(text: str, same: Same, side: Side) -> Claim:
    """The one claim that a canonical text makes. `same` checks the links of a chain."""
    clause = ""
    for _ in range(_MOST_LAYERS):
        if option := read_option(text, side):
            letter = f"({option.letter})"
            return Claim(letter, name=letter.upper(), value=option.text, clause=clause, is_option=True)
        statement = text
        if not clause:
            statement, clause = split_clause(text)
        statement = without_wording(statement, side)
        if statement == text:
            break
        text = statement

    brackets, inside = enclosed(text)
    if brackets == "{}" and len(items_of(inside)) == 1 and not re.search(SIGNS, inside):
        return Claim(text, value=inside, clause=clause)
    labelled = _LABELLED_VALUE.fullmatch(unwrap_text(text))
    if labelled and is_name(f"\\text{{{labelled['label']}}}", labelled["value"], side):
        return Claim(text, name=compact(labelled["label"]), value=labelled["value"], clause=clause)
    return _chain(_alternatives_as_links(text, same), same, side)._replace(clause=clause)


def _alternatives_as_links(text: str, same: Same) -> str:
    """`1/2 or 0.5` is one value in two forms. Any other alternatives stay a list."""
    first, *others = items_of(text, OR) or [text]
    value = split(first, "=").parts[-1]
    are_constants = others and all(map(is_constant, [value, *others]))
    is_one_value = are_constants and all(same(_as_share(other), _as_share(value)) for other in others)
    return " = ".join([first, *others]) if is_one_value else text


def _chain(text: str, same: Same, side: Side) -> Claim:
    """Read `x = 2 + 3 = 5` or `√2 ≈ 1.41` as names, a first form of the value, and links.

    A chain states its first form, provided that every link agrees with it. Otherwise it is a mere equation.
    """
    parts, signs = split(text, _CHAIN_SIGNS)
    is_chain = signs and set(signs) <= {"=", "\\approx", "\\in"} and all(parts[1:])
    if not is_chain or len(items_of(without_commas(text))) > 1:
        return Claim(text)
    name_count = 0
    while name_count < len(signs) and (not parts[name_count] or is_name(parts[name_count], parts[-1], side)):
        name_count += 1
    name = compact(_LENGTH.sub(r"\1", unwrap_text(parts[0]))) if name_count else ""
    first, *links = parts[name_count:]
    if enclosed(name).brackets == "()":
        return Claim(text) if links else _point(text, items_of(enclosed(name).inside), first)
    if side.is_gold and all(map(is_constant, [first, *links])):
        return Claim(text, name=name, value=first, links=tuple(links))

    rounded, may_round, equal_links = "", False, [first]
    for sign, link in zip(signs[name_count:], links, strict=True):
        may_round = may_round or sign == "\\approx"
        if same(_as_share(link), _as_share(first)):
            equal_links.append(link)
            if _adds_a_unit(link, first, side):
                first = link
        elif not (may_round and rounds_to(first, link, same, side)):
            return Claim(text)
        elif is_long_decimal(link):
            rounded = link if split_unit(first).share != 1 else _as_share(link)
    return Claim(
        text, name=name, value=first, rounded=rounded, links=tuple(link for link in equal_links if link != first)
    )


def _as_share(text: str) -> str:
    """Beside another form of the same value, a percentage is only ever a share: 12% is 0.12, and not 12."""
    quantity = split_unit(text)
    return f"\\frac{{{quantity.amount}}}{{100}}" if quantity.share != 1 and quantity.scale == 1 else text


def _adds_a_unit(link: str, first: str, side: Side) -> bool:
    """In `10/4 = 2.5 cm` the unit is the value's too, and must not be at odds with the gold's."""
    units = split_unit(link, side).units
    return bool(units) and not units & {"percent", "degree"} and not split_unit(first, side).units


def _point(text: str, names: list[str], value: str) -> Claim:
    """`(x, y) = (1, 2)` names each coordinate; `(x, y) ∈ {…}` lists points."""
    brackets, inside = enclosed(value)
    coordinates = items_of(inside)
    if brackets == "()" and len(names) == len(coordinates):
        named = (f"{name} = {coordinate}" for name, coordinate in zip(names, coordinates, strict=True))
        return Claim(f"({', '.join(named)})")
    if brackets == "{}" and names == sorted(names):
        return Claim(text, value=value)
    return Claim(text)
