"""Split an answer into its amount and the unit, currency or noun that comes with it."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import NamedTuple

from grpocli.answers.normalise import compact, single_spaced, unwrap_text
from grpocli.answers.numbers import exact_value
from grpocli.answers.patterns import Rewrite, rewritten, verbose
from grpocli.answers.sides import ANSWER, Side
from grpocli.answers.vocabulary import FILLERS, NUMBER_WORDS, SCALES, leaves_value_alone, singulars

# Each group spells one unit. Plurals are found by rule.
_UNITS = """
    mm,millimeter,millimetre cm,centimeter,centimetre m,meter,metre km,kilometer,kilometre nm,nanometer inch,in,inches
    foot,ft,feet yard,yd mile,mi acre hectare mg,milligram g,gram kg,kilogram,kilo ounce,oz pound,lb ton,tonne
    ml,milliliter,millilitre l,L,liter,litre gallon,gal quart pint cup tablespoon teaspoon ms,millisecond s,sec,second
    minute,min h,hr,hour day week month year,yr mile/h,mph km/h,kph,kmh degree,deg radian,rad celsius,C fahrenheit,F
    kelvin,K newton,N joule,J kj watt,W kw volt,V ampere,A ohm,Ω hz,hertz khz mhz ev pa kpa mol dollar,usd cent euro yen
    yuan rupee ruble kcal,kilocalorie cal,calorie percent atm psi rpm
    tesla,T henry,H angstrom,Å
"""
_CANONICAL = {name: group.split(",")[0] for group in _UNITS.split() for name in group.split(",")}
_CURRENCIES = {"\\$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3"}
# They tell values apart, and leave the sign as it is. "Loss" or "south" may not, so the gold must have them too.
_DIRECTIONS = {"north", "east", "left", "increase", "gain", "profit"}
# No one of these is a paraphrase of another.
_CONTRASTS = set("black blue brown green pink purple red white yellow big large small new male female odd even".split())
_ORDINAL_ENDINGS = ("st", "nd", "rd", "th")
_ONE_LETTER_UNITS = "mgshL"  # those that an answer may write without \text
_LONGEST_TAIL = 80  # characters

_CURRENCY = re.compile("|".join(map(re.escape, _CURRENCIES)))  # \$ or €
# The tail is whatever follows the amount.
_TAIL_START = verbose(
    r"""
    \\text\s?\{ | \^\\circ | \\%        # 5 \text{ cm}, 5^\circ or 5\%
    | \\mu(?=\s?\\text) | \\Omega       # 5 \mu\text{m} or 5 \Omega
    | (?<=[\d}\s]) [^\W\d_]             # 5 cm or 5cm
    """
)
# A lone capital in brackets is more likely an option's letter than a unit.
_BRACKETED_TAIL = verbose(
    r"""
    (?: \\text\s?\{ \s? \( (?![A-Z]\)) (?P<within_text>[^(){}]+) \) \s? \}                 # \text{ (fish)}
      | \( \s? (?P<around_text> \\text\s?\{ (?![A-Z]\}) [^(){}]+ \} [^()]{0,9} ) \)        # (\text{cm}^2)
      | (?: (?<=\s) | (?=.[^\x00-\u03ff]) ) \( (?![A-Za-z]\)) (?P<plain>[^\W\d_]+) \)       # 7 (fish), but not 3(mg)
    ) $
    """
)
_END_OF_AMOUNT = verbose(r"[\w})\]!] \s? $")  # the last character of 12 or \sqrt{2}, but not of "2 +"
_HAN_OR_KANA = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]")  # the 个 of 12个, which needs no space before it
_LOOKS_LIKE_A_WORD = verbose(r"(?=\w*[aeiouа-я]) \w{4,} | [b-df-hj-np-tw][aeiou][a-z]")  # fish or men, but not abc
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")  # \sin
_EULERS_NUMBER = re.compile(r"[eE] [-+]")  # 2e - 1 is not 0.2

_DEGREE_SIGN = re.compile(r"\^\\circ")  # 30^\circ
_PERCENT = re.compile(r"\\%|per cent\b")  # 5\% or 5 per cent
_MICRO = re.compile(r"\\mu ?")  # \mu m
_OHM = re.compile(r"\\Omega")  # k\Omega
_BRACKETED_DIVISOR = verbose(r"/ \s? \( ([^()]*) \)")  # J/(kg K)
_SLASH = re.compile(" ?/ ?")  # km/h
_LETTER_PREFIX = verbose(r"\b[A-Za-z]-(?=[a-z]{3})")  # the t- of t-shirts, which is no unit
_UNIT_JOINT = verbose(r"\\cdot | -(?=[a-z]{3})")  # N \cdot m or kilowatt-hours
_SQUARED = re.compile(r"(?<=\w) +squared")  # cm squared
_CUBED = re.compile(r"(?<=\w) +cubed")  # cm cubed
_IDLE_WORD = verbose(
    r"""
    \bin[ ](?=all|total|each|the)       # 5 in all, which is no inch
    | ^[ ]*more[ ](?=\w)                # 5 more apples
    | \bo['’](?=clock)                  # 5 o'clock
    """
)
_TAIL_SPELLINGS: list[Rewrite] = [
    (_DEGREE_SIGN, " degree "),
    (_PERCENT, " percent "),
    (_MICRO, "μ"),
    (_OHM, "Ω"),
    (_BRACKETED_DIVISOR, r"/\1"),
    (_SLASH, " per "),
    (_LETTER_PREFIX, ""),
    (_UNIT_JOINT, " "),
    (_SQUARED, "^2"),
    (_CUBED, "^3"),
    (_IDLE_WORD, ""),
]
_WORD = verbose(
    r"""
    (?: (?P<power>square|sq|cubic) \.? \s )?        # square feet
    (?P<spelling>[^\W\d_]+) (?:\.|'s)? \s?          # in. or day's
    (?: \^ \{? (?P<exponent>-?[1-4]) \}? )? \s?     # s^{-1}
    """
)
_PLURAL_S = re.compile("(?<=..)s$")  # the s of lbs, but not of ms
_INFLECTION = re.compile("(?:ie|e|y)?s?$")  # the endings of both berry and berries


@dataclass(frozen=True)
class Quantity:
    """A number or an expression, with what it measures or counts."""

    amount: str
    units: frozenset[str] = frozenset()  # at most one measure, one noun, and what describes them
    scale: int = 1  # from a word such as "million"

    @cached_property
    def number(self) -> Fraction | None:
        """Its exact value, if the amount is one number in digits or words."""
        if _EULERS_NUMBER.search(self.amount):
            return None
        words = single_spaced(unwrap_text(self.amount).lower().replace("-", " "))
        value = Fraction(NUMBER_WORDS.index(words)) if words in NUMBER_WORDS else exact_value(compact(self.amount))
        return None if value is None else value * self.scale

    @property
    def kind(self) -> str:
        """A description for people, such as "the number 5 in cm"."""
        amount = "an expression" if self.number is None else f"the number {self.amount}"
        if self.scale != 1:
            amount += f" times {self.scale:,}"
        return " in ".join([amount, *sorted(self.units)])

    @property
    def share(self) -> Fraction:
        """What one of its units is as a share: a hundredth for a percentage, and otherwise 1."""
        return Fraction(1, 100 if "percent" in self.units else 1)

    @property
    def formula(self) -> str:
        """The amount with its scale, for algebra."""
        return self.amount if self.scale == 1 else f"{self.scale} \\cdot ({self.amount})"

    @property
    def is_in_degrees(self) -> bool:
        return self.units == {"degree"}

    @property
    def is_in_radians(self) -> bool:
        return self.units <= {"radian"} and "\\pi" in self.amount

    @property
    def formula_in_radians(self) -> str:
        """The formula of an angle in degrees, converted."""
        return f"\\frac{{({self.formula}) \\pi}}{{180}}"

    def conflicts_with(self, other: "Quantity") -> bool:
        """Whether each names a unit that the other lacks. One of them may say less than the other."""
        return not (self.units <= other.units or other.units <= self.units)


class _Word(NamedTuple):
    """One word of a tail, with the "square" before it or the exponent after it."""

    power: str
    spelling: str
    exponent: str

    @property
    def scale(self) -> int | None:
        return None if self.power or self.exponent else SCALES.get(self.spelling.lower().removesuffix("s"))


@lru_cache(maxsize=4096)
def split_unit(text: str, side: Side = ANSWER) -> Quantity:
    """The text as a quantity. If no unit can be split off, all of it is the amount."""
    currency = " ".join(sorted({_CURRENCIES[sign] for sign in _CURRENCY.findall(text)}))
    text = _CURRENCY.sub(" ", text).strip()
    opened = _with_tail_unbracketed(text)
    for start in _TAIL_START.finditer(opened, max(1, len(opened) - _LONGEST_TAIL)):
        amount, tail = opened[: start.start()], opened[start.start() :]
        if not _may_follow(amount, tail, side):
            continue
        if quantity := _read_tail(amount, tail, currency, side):
            return quantity
        phrase = unwrap_text(tail).lower()
        if phrase in side.counted and " " in phrase:  # such as "more cats than dogs"
            return Quantity(amount.strip(), frozenset({phrase}))
    return Quantity(text, frozenset({currency} - {""}))


def _with_tail_unbracketed(text: str) -> str:
    """`7 (fish)` as `7 fish`."""
    tail = _BRACKETED_TAIL.search(text, max(1, len(text) - _LONGEST_TAIL))
    if not tail:
        return text
    words = tail["around_text"] or tail["plain"] or f"\\text{{ {tail['within_text']}}}"
    return f"{text[: tail.start()].rstrip()} {words}"


def _may_follow(amount: str, tail: str, side: Side) -> bool:
    """Whether the tail may be a unit, rather than more of the formula.

    The m of `5 m` and the cm of `5cm` are units in an answer; in a gold they may be variables.
    """
    if tail.startswith("^") and _TRIGONOMETRY.search(amount):
        return False  # those degrees are the angle's
    if tail.startswith("\\Omega"):
        return not side.is_gold and amount.endswith(" ") and exact_value(compact(amount)) is not None
    if tail.startswith(("\\", "^")):
        return "\\text" not in amount and bool(_END_OF_AMOUNT.search(amount))
    if exact_value(compact(amount)) is None:
        return False
    word = re.split(r"[\W\d_]", tail)[0]
    if _HAN_OR_KANA.match(word):
        return True
    is_spaced = amount.endswith(" ")
    if len(word) == 1:
        return not side.is_gold and is_spaced and word in _ONE_LETTER_UNITS
    if _unit(word) or word in _POWERS:
        return not side.is_gold or is_spaced
    return word in _ORDINAL_ENDINGS or (is_spaced and bool(_LOOKS_LIKE_A_WORD.fullmatch(word)))


def _unit(word: str) -> str | None:
    """The usual spelling of a unit of measure; None for any other word."""
    spelled = word if len(word) == 1 else word.lower()  # M may be a million, and is no metre
    return _CANONICAL.get(spelled) or _CANONICAL.get(_PLURAL_S.sub("", spelled))


def _read_tail(amount: str, tail: str, currency: str, side: Side) -> Quantity | None:
    """The amount with what its tail says of it; None if a word there might deny, bound or change it."""
    tail = single_spaced(rewritten(unwrap_text(tail), _TAIL_SPELLINGS))
    if not tail or _WORD.sub("", tail):
        return None
    words, scale = [_Word(*groups) for groups in _WORD.findall(tail)], 1
    while words and (factor := words[0].scale) and not singulars(words[0].spelling.lower()) & side.trusted_words:
        scale *= factor
        del words[0]
    units = _units_named(words, currency, side)
    return None if units is None else Quantity(amount.strip(), units, scale)


def _units_named(words: list[_Word], currency: str, side: Side) -> frozenset[str] | None:
    # All the units make one measure, and all the other words one phrase, so that naming many of them matches none.
    measure, phrase, aspects, is_dividing = currency, [], set(), False
    for power, spelling, exponent in words:
        word, unit = spelling.lower(), _unit(spelling)
        raised = f"^{exponent}" if exponent else _POWERS.get(power, "")
        if word == "per":
            is_dividing = True
        elif unit in ("celsius", "fahrenheit") or word in _DIRECTIONS:
            aspects.add(unit or word)
        elif unit:
            if is_dividing and measure == currency:  # $5 a day answers "how much each day?"
                aspects.add(f"per {unit}{raised}")
            elif unit + raised != measure.strip():  # $5 dollars names its unit twice
                measure += ("/" if is_dividing else " ") + unit + raised
        elif word in FILLERS:
            continue
        elif not _may_be_unit(_Word(power, spelling, exponent), words, side):
            return None
        elif not is_dividing:
            phrase.append(word + raised)
    return frozenset({measure.strip(), *_noun_and_description(phrase, side), *aspects} - {""})


def _may_be_unit(word: _Word, tail: list[_Word], side: Side) -> bool:
    """A lone letter may be a variable or a scale, as the k of `5 k` is, and `5 square` may be 25."""
    spelling = word.spelling.lower()
    is_lone_letter = len(spelling) == 1 and not _HAN_OR_KANA.match(spelling)
    is_operation = spelling in _POWERS.keys() - side.trusted_words or (word.power and spelling in ("root", "roots"))
    return not is_lone_letter and not is_operation and leaves_value_alone(spelling, side, is_alone=len(tail) == 1)


def _noun_and_description(phrase: list[str], side: Side) -> list[str]:
    """What is counted, which is the first plural or else the last word, and the rest of the phrase as one text."""
    if not phrase:
        return []
    noun = next((word for word in phrase if _PLURAL_S.search(word)), phrase[-1])
    describing = [word for word in phrase if word != noun]
    if side.may_paraphrase:
        describing = [word for word in describing if word in side.trusted_words or word in _CONTRASTS]
    description = " ".join(describing)
    return [_INFLECTION.sub("", noun) or noun, description and f"({description})"]
