"""Settle what an answer claims, before its value is compared with anything.

The invariant: a response states one value. `settle` takes one path through the text and returns one `Claim`. Whatever
else the text holds, such as further links of a chain, can make it wrong and is never offered as a second guess.
"""

import re
from functools import lru_cache, partial
from typing import NamedTuple

from grpocli.answers import chains, clauses
from grpocli.answers.extraction import without_hidden
from grpocli.answers.normalise import compact, normalise, unwrap_text
from grpocli.answers.prose import without_wording
from grpocli.answers.syntax import OR, SIGNS, enclosed, items_of, letters_of, rewritten, split, without_commas
from grpocli.answers.units import split_unit
from grpocli.answers.vocabulary import is_qualifier, singulars, words_of

_STYLE = re.compile(
    r"\\(?:(?:text)?color(?:box)? ?\{(?!(?i:white|#f{3}))#?\w+\}|bbox\[[^]]{0,40}\]|hspace\{[^{}]{1,9}\}"
    r"|(?:(?i:large|huge)|small|mathtt|pmb|emph|checkmark)(?![a-z]))(\{?)"
)
_ROWS = re.compile(r"(?:\\\{ ?)?\\begin\{(cases|align(?:ed|\*)?|gathered|array)\}(?:\{[lcr ]+\})?(.*?)\\end\{\1\}")
_RESPELLINGS = {
    r"≡|\\equiv": "=",
    r",? ?\( ?(?:\\text\{ ?mod ?\}|\\?b?mod) ?(\w+) ?\)| ?\\[pb]?mod ?\{?(\w+)\}?$": r"\\pmod{\1\2}",
    r"\((\w ?\\in ?\\mathbb\{\w\})\)$": r", \1",
    r"(\([^()]*,[^()]*\)) ?(?=\([^()]*,[^()]*\))": r"\1, ",  # (1, 2)(3, 4)
    r"(?:\( ?(?:\\text\{ ?)?|\\text\{ ?\()or\b(?! equiv) ?\}?([^()]*?)(?:\\text\{ ?)?\)\}?$": r" or \1",
    r"\( ?(\\approx[^()]*)\)$": r" \1",
}
_CHOICE = re.compile(r"(?:\(([A-J]|[a-e](?=\) ))\) ?+|([A-J])[).:] )(?![+*/=^])(.+)")
_LABEL = re.compile(r"([A-Za-z]{3,}(?: [A-Za-z]+){0,3}) ?: ?(.+)")
_MOST_LAYERS = 4  # of words around a value


class Claim(NamedTuple):
    """What a text states, less the words around it."""

    statement: str
    name: str = ""  # as in x, f(n), Maximum or (D)
    value: str = ""  # what the name or the chain stands for; empty where the statement is itself the value
    rounded: str = ""  # an answer's closing rounding, of three figures or more
    clause: str = ""  # such as "for all real x"
    other_forms: tuple[str, ...] = ()  # only a gold has any


@lru_cache(maxsize=4096)
def canonical(text: str) -> str:
    """Normalised, with no colour, and with rows as a list or a chain."""
    text = normalise(_STYLE.sub(r"\\mathbf\1 ", without_hidden(text)))
    text = _ROWS.sub(lambda rows: _listed(rows[2]) if rows[0] == text else f"({_listed(rows[2])})", text)
    text = _listed(text) if "\\\\" in text and "\\begin" not in text else text
    return " ".join(rewritten(text, _RESPELLINGS).split())


def _listed(rows: str) -> str:
    aligned = re.sub(rf"& ?(?={SIGNS})|(?:^|(?<==)|(?<=\\\\)) ?&", " ", rows)
    return re.sub(r", (?==|\\approx)", " ", ", ".join(row.strip(",.; ") for row in items_of(aligned, r"\\\\")))


def vouched_words(answer: str, gold: str) -> frozenset[str]:
    """The words that an answer may use though they are unknown: the gold's, and the names in `Ann: 3, Bo: 4`."""
    labels = [re.match(r"([A-Z][a-z]+) ?[:=]", unwrap_text(item)) for item in items_of(answer)]
    names = {label[1].lower() for label in labels if label}
    words = [*words_of(gold), *(names if len(names) == len(labels) > 1 else [])]
    return frozenset(each for word in words if not is_qualifier(word) for each in singulars(word))


def settle(text: str, same: chains.Same, vouched: frozenset[str] | None) -> Claim:
    """`same` checks the links of a chain. `vouched` is None for a gold, whose author is trusted."""
    clause = ""
    for _ in range(_MOST_LAYERS):
        if choice := _choice(text, vouched):
            return choice._replace(clause=clause)
        statement, clause = (text, clause) if clause else clauses.split_clause(text)
        statement = without_wording(statement, vouched)
        if statement == text:
            break
        text = statement
    brackets, inside = enclosed(text)
    if brackets == "{}" and len(items_of(inside)) == 1 and not re.search(SIGNS, inside):
        return Claim(text, value=inside, clause=clause)
    if (label := _LABEL.fullmatch(unwrap_text(text))) and chains.is_name(f"\\text{{{label[1]}}}", label[2], vouched):
        return Claim(text, compact(label[1]), label[2], clause=clause)
    return _chain(_alternatives_as_links(text, same), same, vouched)._replace(clause=clause)


def _choice(text: str, vouched: frozenset[str] | None) -> Claim | None:
    """An option's letter with its value. In an answer that must be mathematics, since words could reject the option."""
    choice = _CHOICE.fullmatch(unwrap_text(text))
    if not choice or re.search(r"\b[A-J]\b|\([a-e]\)", amount := split_unit(choice[3], vouched).amount):
        return None
    is_mathematics = not words_of(amount) and re.search(r"\d|\\pi|\b[a-z]\b", amount) and "?" not in amount
    letter = f"({choice[1] or choice[2]})"
    return Claim(letter, letter.upper(), choice[3]) if vouched is None or is_mathematics else None


def _alternatives_as_links(text: str, same: chains.Same) -> str:
    """`1/2 or 0.5` is one value in two forms. Any other alternatives stay a list."""
    first, *others = items_of(text, OR) or [text]
    value = split(first, "=")[0][-1]
    are_constants = others and all(map(chains.is_constant, [value, *others]))
    is_one_value = are_constants and all(same(chains.in_full(other), chains.in_full(value)) for other in others)
    return " = ".join([first, *others]) if is_one_value else text


def _chain(text: str, same: chains.Same, vouched: frozenset[str] | None) -> Claim:
    """A chain states its first form, provided that every later one agrees with it. Else it is a mere equation."""
    sides, signs = split(text, rf"{SIGNS}|\\in ?(?=\\\{{)")
    is_chain = signs and set(signs) <= {"=", "\\approx", "\\in"} and all(sides[1:])
    if not is_chain or len(items_of(without_commas(text))) > 1:
        return Claim(text)
    count = 0
    while count < len(signs) and (not sides[count] or chains.is_name(sides[count], sides[-1], vouched)):
        count += 1
    name = compact(re.sub(r"\|([A-Z]{2})\|", r"\1", unwrap_text(sides[0]))) if count else ""
    first, *links = sides[count:]
    if enclosed(name)[0] == "()":
        return _point(text, items_of(enclosed(name)[1]), first) if not links else Claim(text)
    if vouched is None and all(map(chains.is_constant, sides[count:])):
        return Claim(text, name, first, other_forms=tuple(links))
    rounded = ""
    for at, link in enumerate(links, start=count + 1):
        if same(chains.in_full(link), chains.in_full(first)):
            # In 10/4 = 2.5 cm the unit is the value's too, and must not be at odds with the gold's.
            units = split_unit(link, vouched).units
            if units and not units & {"percent", "degree"} and not split_unit(first, vouched).units:
                first = link
        elif "\\approx" not in signs[count:at] or not chains.rounds_to(first, link, same, vouched):
            return Claim(text)
        elif chains.is_long_decimal(link):
            rounded = link if split_unit(first).share != 1 else chains.in_full(link)
    return Claim(text, name, first, rounded)


def _point(text: str, names: list[str], value: str) -> Claim:
    """`(x, y) = (1, 2)` names each coordinate; `(x, y) ∈ {…}` lists points."""
    brackets, inside = enclosed(value)
    if brackets == "()" and len(names) == len(cells := items_of(inside)):
        return Claim(f"({', '.join(map(' = '.join, zip(names, cells, strict=True)))})")
    return Claim(text, value=value if brackets == "{}" and names == sorted(names) else "")


def in_golds_letters(ours: Claim, theirs: Claim) -> Claim:
    """The answer with the gold's names for a function's argument, a free constant or the whole number in kπ."""
    mine, yours = letters_of(ours.statement), letters_of(theirs.statement)
    old, new = [each for each in mine if each not in yours], [each for each in yours if each not in mine]
    pairs = dict(zip(old, new, strict=False))
    constants = set("abcdkCK" if re.match(r"\w\(", theirs.name) else "")
    for a, b in pairs.items():
        # In a family of functions, one side's word that a constant is free is enough.
        needed = any if {a, b} <= constants else all
        if len(old) != len(new) or not needed([_is_free(a, ours), _is_free(b, theirs)]):
            return ours
    renamed = partial(re.sub, r"\\[A-Za-z]+|[A-Za-z]", lambda letter: pairs.get(letter[0], letter[0]))
    return Claim(renamed(ours.statement), renamed(ours.name), renamed(ours.value), ours.rounded, renamed(ours.clause))


def _is_free(letter: str, claim: Claim) -> bool:
    arguments = "".join(re.findall(r"^\w\(([a-z,]+)\)", claim.name))
    is_constant = letter in "cCkK" and (arguments or re.search(rf"x.*\+ ?{letter}$", claim.statement))
    is_multiple_of_pi = letter in "kn" and "\\pi" in claim.statement
    return bool(is_constant) or is_multiple_of_pi or letter in {*arguments, *clauses.declared_in(claim.clause)}
