"""Split an answer into its amount and the unit, currency or noun that comes with it."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache

from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.numbers import exact_value
from grpocli.answers.syntax import rewritten
from grpocli.answers.vocabulary import ADJECTIVES, FILLERS, NUMBER_WORDS, is_noun

# Each group spells one unit. Plurals are found by rule.
_UNITS = """
    mm,millimeter,millimetre cm,centimeter,centimetre m,meter,metre km,kilometer,kilometre nm,nanometer inch,in,inches
    foot,ft,feet yard,yd mile,mi acre hectare mg,milligram g,gram kg,kilogram,kilo ounce,oz pound,lb ton,tonne
    ml,milliliter,millilitre l,L,liter,litre gallon,gal quart pint cup tablespoon teaspoon ms,millisecond s,sec,second
    minute,min h,hr,hour day week month year,yr mile/h,mph km/h,kph,kmh degree,deg radian,rad celsius,C fahrenheit,F
    kelvin,K newton,N joule,J kj watt,W kw volt,V ampere,A ohm hz,hertz khz mhz ev pa kpa mol dollar,usd cent euro yen
    yuan rupee ruble kcal,kilocalorie cal,calorie percent
"""
_CANONICAL = {name: group.split(",")[0] for group in _UNITS.split() for name in group.split(",")}
_CURRENCIES = {"\\$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_POWERS = {"square": "^2", "sq": "^2", "cubic": "^3"}
# They tell values apart, and leave the sign as it is. "Loss" or "south" may not, so the gold must have them too.
_DIRECTIONS = {"north", "east", "left", "increase", "gain", "profit"}

_CURRENCY = re.compile("|".join(map(re.escape, _CURRENCIES)))
_TAIL_START = re.compile(r"\\text ?\{|\^\\circ|\\%|(?<=[\d} ])[A-Za-z]")
_SPELLINGS = {r"\^\\circ": " degree ", r"\\%|per cent\b": " percent ", " ?/ ?": " per ", r"\\cdot|-(?=[a-z]{3})": " "}
_SPELLINGS |= {r"(?<=\w) +squared": "^2", r"(?<=\w) +cubed": "^3", r"\bin (?=all|total|each|the)|^ *more (?=\w)": ""}
_WORD = re.compile(r"(?:(square|sq|cubic)\.? )?([A-Za-z]+)(?:\.|'s)? ?(?:\^\{?(-?[1-4])\}?)? ?")
_MAX_TAIL = 80


@dataclass(frozen=True)
class Quantity:
    """A number or an expression, with what it measures or counts."""

    amount: str
    units: frozenset[str] = frozenset()  # at most one measure and one noun, and their adjectives
    scale: int = 1  # from a word such as "million"

    @cached_property
    def number(self) -> Fraction | None:
        """Its exact value, if the amount is one number in digits or words."""
        if re.search(r"e [-+]", self.amount):
            return None  # 2e - 1 is Euler's number, not 0.2
        words = " ".join(unwrap_text(self.amount).lower().replace("-", " ").split())
        value = Fraction(NUMBER_WORDS.index(words)) if words in NUMBER_WORDS else exact_value(compact(self.amount))
        return None if value is None else value * self.scale

    @property
    def kind(self) -> str:
        amount = "an expression" if self.number is None else f"the number {self.amount}"
        return " in ".join([amount + f" times {self.scale:,}" * (self.scale != 1), *sorted(self.units)])

    @property
    def share(self) -> Fraction:
        return Fraction(1, 100 if "percent" in self.units else 1)

    def conflicts_with(self, other: "Quantity") -> bool:
        return not (self.units <= other.units or other.units <= self.units)


@lru_cache(maxsize=4096)
def split_unit(text: str, vouched: frozenset[str] | None = frozenset()) -> Quantity:
    """`vouched` are the gold's words, which an answer may use too. It is None when the text is itself a gold.

    The m of `5 m` and the cm of `5cm` are units in an answer; in a gold they may be variables.
    """
    currency = " ".join(sorted({_CURRENCIES[sign] for sign in _CURRENCY.findall(text)}))
    text = _CURRENCY.sub(" ", text).strip()
    for start in _TAIL_START.finditer(text, max(1, len(text) - _MAX_TAIL)):
        amount, tail = text[: start.start()], text[start.start() :]
        if _may_follow(amount, tail, vouched is None) and (found := _read_tail(amount, tail, currency, vouched)):
            return found
    return Quantity(text, frozenset({currency} - {""}))


def _may_follow(amount: str, tail: str, is_gold: bool) -> bool:
    if tail.startswith("^") and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", amount):
        return False  # those degrees are the angle's
    if tail.startswith(("\\", "^")):
        return "\\text" not in amount and re.search(r"[\w})\]!] ?$", amount) is not None
    if exact_value(compact(amount)) is None:
        return False
    word = re.split("[^A-Za-z]", tail)[0]
    spaced = amount.endswith(" ")
    if len(word) == 1:
        return not is_gold and spaced and word in "mgshL"
    if _unit(word) or word in _POWERS:
        return not is_gold or spaced
    return word in ("st", "nd", "rd", "th") or (spaced and len(word) >= 4 and bool(re.search("[aeiou]", word)))


def _unit(word: str) -> str | None:
    spelled = word if len(word) == 1 else word.lower()  # M may be a million, and is no metre
    return _CANONICAL.get(spelled) or _CANONICAL.get(re.sub("(?<=..)s$", "", spelled))


def _read_tail(amount: str, tail: str, currency: str, vouched: frozenset[str] | None) -> Quantity | None:
    """The amount with what its tail says of it; None if a word there might deny, bound or change it."""
    tail = " ".join(rewritten(unwrap_text(tail), _SPELLINGS).split())
    if not tail or _WORD.sub("", tail):
        return None
    words, scale = _WORD.findall(tail), 1
    while words and not words[0][0] and not words[0][2] and words[0][1].lower().removesuffix("s") in _SCALES:
        scale *= _SCALES[words.pop(0)[1].lower().removesuffix("s")]
    # All the units make one measure, so that naming many of them matches none.
    measure, noun, adjectives, is_dividing = currency, "", set(), False
    for power, spelled, exponent in words:
        word, unit = spelled.lower(), _unit(spelled)
        if word == "per":
            is_dividing = True
        elif unit in ("celsius", "fahrenheit") or word in _DIRECTIONS or word in ADJECTIVES:
            adjectives.add(unit or word)
        elif unit:
            unit += f"^{exponent}" if exponent else _POWERS.get(power, "")
            if is_dividing and measure == currency:  # $5 a day answers "how much each day?"
                adjectives.add(f"per {unit}")
            elif unit != currency:
                measure += ("/" if is_dividing else " ") + unit
        elif word in FILLERS:
            continue
        elif power or exponent or word in _POWERS or not is_noun(word, vouched):
            return None
        elif not is_dividing:
            noun = re.sub("(?:ie|e|y)?s?$", "", word)  # the last is what is counted
    return Quantity(amount.strip(), frozenset({measure.strip(), noun, *adjectives} - {""}), scale)
