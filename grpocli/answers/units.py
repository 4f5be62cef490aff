"""Split an answer into its amount and the unit, currency or noun that comes with it."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.numbers import NUMBER_WORDS, exact_value, word_value

# Each group spells one unit. Plurals are found by rule.
_UNITS = """
    mm,millimeter,millimetre cm,centimeter,centimetre m,meter,metre km,kilometer,kilometre nm,nanometer
    inch,in,inches foot,ft,feet yard,yd mile,mi acre hectare mg,milligram g,gram kg,kilogram ounce,oz pound,lb
    ton,tonne ml,milliliter,millilitre l,liter,litre gallon,gal quart pint ms,millisecond s,sec,second
    minute,min h,hr,hour day week month year,yr mile/h,mph km/h,kph,kmh degree,deg radian,rad celsius,c fahrenheit,f
    kelvin,K newton,N joule,J kj watt,W kw volt,V ampere,A ohm hz,hertz khz mhz ev pa kpa mol
    dollar,usd cent euro yen yuan rupee ruble kcal,kilocalorie cal,calorie percent
    north south east west increase decrease profit loss
"""
_CANONICAL = {name: group.split(",")[0] for group in _UNITS.split() for name in group.split(",")}
_CURRENCIES = {"\\$": "dollar", "€": "euro", "£": "pound", "¥": "yen", "₹": "rupee"}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_POWERS = {"square": "^2", "sq": "^2", "squared": "^2", "cubic": "^3", "cubed": "^3"}

# A word after an amount is a harmless noun only on evidence: it is a plural, one of these, or in the gold too.
_NOUNS = """
    people children men women mice geese teeth sheep fish deer dice person child man woman unit way solution point time
    piece item apple book box car coin egg ball bag cup student pair group set root side step term value number
    chocolate candidate classmate st nd rd th each total old long wide tall high deep away apart left a an
"""
# Plurals and modifiers that hedge the amount, or change its value.
_QUALIFIERS = """
    or and to not no than least most less maybe perhaps possibly probably otherwise either between above below over
    under if unless but wrong incorrect plus minus factorial sqrt pi sin cos tan log ln exp mod am pm is was are were ha
    doe fail double doubled triple tripled halved half halve third fourth fifth sixth seventh eighth ninth tenth
    hundredth thousandth
"""
_NOT_UNITS = {*_QUALIFIERS.split(), *NUMBER_WORDS}
# A closing s marks a plural, except on a word that is built as verbs are: contradicts, violates, disproves.
_PLURAL = re.compile(r"[a-z]{2,}[^siu]s")
_VERB = re.compile(r"(?:contra|dis[pqam]|mis[lm]|over[sf]|under[sf]|inval).+|.{3,}(?:ate|ifie|ize|ude|eed)s")
# By kind: a unit or a noun, an unknown word before one, or anything after "of" or "per". A verb fits nowhere.
_PHRASE = re.compile(r"(?:U|W{1,2}U|FW{1,2}|FU)+")

_CURRENCY = re.compile("|".join(map(re.escape, _CURRENCIES)))
_TAIL_START = re.compile(r"\\text ?\{|\^\\circ|\\%|(?<=[\d} ])[A-Za-z]")
_TAIL_PIECE = re.compile(r"([A-Za-z]+)(?:\.|'s)? ?(?:\^\{?(-?[1-4])\}?)? ?|(/) ?|(?:\\cdot|-(?=[a-z]{3})) ?")
_MAX_TAIL = 80


@dataclass(frozen=True)
class Quantity:
    amount: str
    units: frozenset[str] = frozenset()  # the recognised ones; nouns such as "marbles" are dropped
    scale: int = 1  # from a word such as "million"

    @cached_property
    def number(self) -> Fraction | None:
        """Its exact value, if the amount is one number in digits or words."""
        if re.search(r"e [-+]", self.amount):
            return None  # 2e - 1 is Euler's number, not 0.2
        value = exact_value(compact(self.amount))
        value = word_value(unwrap_text(self.amount)) if value is None else value
        return None if value is None else value * self.scale

    def conflicts_with(self, other: "Quantity") -> bool:
        return not (self.units <= other.units or other.units <= self.units)


def split_unit(text: str, *, lenient: bool, known_words: str | None = "") -> Quantity:
    """`lenient` takes the m of `5 m` and the cm of `5cm` for units; in a gold answer they may be variables.

    `known_words` vouch for nouns. None vouches for any, as a gold's author does.
    """
    currencies = frozenset(_CURRENCIES[sign] for sign in _CURRENCY.findall(text))
    text = _CURRENCY.sub("", text).strip()
    for start in _TAIL_START.finditer(text, max(1, len(text) - _MAX_TAIL)):
        amount, tail = text[: start.start()], text[start.start() :]
        if _may_follow(amount, tail, lenient) and (reading := _read_tail(tail, known_words)):
            units, scale = reading
            return Quantity(amount.strip(), units | currencies, scale)
    return Quantity(text, currencies)


def _may_follow(amount: str, tail: str, lenient: bool) -> bool:
    if tail.startswith("^") and re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", amount):
        return False  # those degrees are the angle's
    if tail.startswith(("\\", "^")):
        return "\\text" not in amount and re.search(r"[\w})\]!] ?$", amount) is not None
    if exact_value(compact(amount)) is None:
        return False
    word = re.split("[^A-Za-z]", tail)[0]
    spaced = amount.endswith(" ")
    if len(word) == 1:
        return lenient and spaced and word in "mgshL"
    if word in ("st", "nd", "rd", "th"):
        return True
    if _unit(word) or word in _POWERS:
        return lenient or spaced
    return spaced and len(word) >= 4 and re.search("[aeiou]", word) is not None


def _unit(word: str) -> str | None:
    singular = word.lower().removesuffix("s") if len(word) > 2 else word.lower()
    return _CANONICAL.get(word) or _CANONICAL.get(word.lower()) or _CANONICAL.get(singular)


def _kind(word: str, known_words: str) -> str:
    word = word.lower()
    if word in ("of", "per"):
        return "F"
    is_known = word.removesuffix("s") in _NOUNS.split() or re.search(rf"\b{word}s?\b", known_words.lower())
    if is_known or _unit(word) or _unit(word.upper()) or word in _POWERS or word in _SCALES:
        return "U"
    return "V" if _VERB.fullmatch(word) else "U" if _PLURAL.fullmatch(word) else "W"


def _read_tail(tail: str, known_words: str | None) -> tuple[frozenset[str], int] | None:
    """The units and scale that a tail names; None if it holds anything else."""
    prose = " ".join(unwrap_text(tail.replace("^\\circ", " degree ").replace("\\%", " percent ")).split())
    pieces = list(_TAIL_PIECE.finditer(prose))
    if not pieces or not pieces[0][1] or "".join(piece[0] for piece in pieces) != prose:
        return None
    if pieces[0][1] in ("squared", "cubed"):
        return None
    if known_words is not None and not _PHRASE.fullmatch(
        "".join(_kind(piece[1] or "per", known_words) for piece in pieces if piece[1] or piece[3])
    ):
        return None
    units: list[str] = []
    scale, power, dividing = 1, "", False
    for word, exponent, slash in (piece.groups("") for piece in pieces):
        singular = word.lower().removesuffix("s")
        unit = _unit(word)
        if word.lower() in _NOT_UNITS or singular in _NOT_UNITS or (len(word) == 1 and not unit and word != "a"):
            return None
        if slash or word == "per":
            dividing = True
        elif singular in _SCALES and not dividing:
            scale *= _SCALES[singular]
        elif word in ("squared", "cubed") and units:
            units[-1] += _POWERS[word]
        elif word in _POWERS:
            power = _POWERS[word]
        elif unit:
            unit += f"^{exponent}" if exponent else power
            units.append(f"{units.pop()}/{unit}" if dividing and units else unit)
            power, dividing = "", False
    return frozenset(units), scale
