"""Tell a name for a value, as in `m + n = 12`, from an equation that is yet to be solved, as in `3x = 21`."""

import re
from string import ascii_lowercase

from grpocli.answers.normalise import unwrap_text
from grpocli.answers.patterns import any_of, verbose
from grpocli.answers.sides import Side
from grpocli.answers.syntax import enclosed, items_of, letters_of
from grpocli.answers.units import split_unit
from grpocli.answers.vocabulary import is_qualifier, only_introduces, words_of

_GREEK_NAMES = "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi rho sigma tau phi chi psi omega ell"
GREEK = f"(?:var)?(?i:{any_of(_GREEK_NAMES)})"  # theta, Delta or varphi
_GREEK_LETTER = verbose(rf"\\(?P<name>{GREEK}) (?![a-z]) \s?")  # \theta
_COMMANDS_IN_NAMES = """
    frac sqrt cdot times angle triangle overline overrightarrow vec hat bar mathbb sum lim max min gcd det
    sin cos tan cot log ln to infty limits
"""
_COMMAND_IN_NAME = verbose(rf"\\{any_of(_COMMANDS_IN_NAMES)} (?![a-z])")  # the \sin of \sin x = 1
_SYMBOL = verbose(
    r"""
    [A-Za-z]'*                          # x or f'
    | \\angle [A-Z\d\s]*                # \angle ABC
    | \|? [A-Z]{2,3} \|?                # |PQ|
    | \\frac \{d\s?\w\} \{d\s?\w\}      # \frac{dy}{dx}
    """
)
_SUBSCRIPT_OR_ARGUMENT = verbose(
    r"""
    _(?: \w | \{[^{}]*\} )                          # the _{10} of a_{10}
    | (?: (?<=[A-Zfgh']) (?:\^\{-1\})?              # the ^{-1}(x + 1) of f^{-1}(x + 1)
        | (?<=^[a-z]) (?=\(-?[\w,\s]+\)$)           # the (x, t) of u(x, t)
      ) \([^()]*\)
    """
)
_NO_VARIABLE = verbose(rf"\\(?!{GREEK}|angle)[A-Za-z]+ | [ei]")  # \sqrt, \pi, e or i
_CAPITALS = re.compile("[A-Z]{2,}")  # the AB of AB + CD
_ONLY_WORDS = re.compile("[A-Za-z ]+")  # Total cost
_FORMULA = verbose(r"[-+*/:^'|.,\w\s(){}\[\]]* [\w|')}\]]")  # a^2 + b^2, but not n! or "x +"
_FUNCTION_OF_ONE_LETTER = verbose(
    r"""
    (?: \\(?!frac|sqrt|log|ln)      # \sin x
      | \|.*\|                      # |z|
      | [A-Z] )                     # E[X]
    [^-+]*
    """
)
_COORDINATE = re.compile("[xyz]")
_SUM_POWER_OR_PRODUCT = re.compile(r"[-+^]|xy")  # x + y, x^2 or xy


def is_constant(text: str) -> bool:
    """Whether the text has no variable, once its unit is set aside."""
    return not re.search("[A-Za-z]", _NO_VARIABLE.sub("", split_unit(text).amount))


def is_name(left: str, value: str, side: Side) -> bool:
    """Whether `left = value` gives the value a name: a symbol, harmless words, or an expression such as m + n."""
    plain = unwrap_text(left)
    in_latin_letters = _GREEK_LETTER.sub(lambda letter: letter["name"][0], plain)
    symbols = _SUBSCRIPT_OR_ARGUMENT.sub("", in_latin_letters).strip()
    if all(map(_SYMBOL.fullmatch, items_of(enclosed(symbols).inside))) and symbols not in ("NO", "NOT"):
        return True

    bare = _COMMAND_IN_NAME.sub(" ", symbols)
    if any(is_qualifier(word) for word in words_of(bare) if word != "least"):
        return False
    # Letters that run in the alphabet's order, such as abc, are a product and no word.
    has_words = any(len(word) > 2 and word not in ascii_lowercase for word in words_of(_CAPITALS.sub("", bare)))
    if "\\text" in left or has_words:
        return bool(_ONLY_WORDS.fullmatch(plain)) if side.is_gold else only_introduces(bare, side)

    if is_constant(left) or not is_constant(value) or not _FORMULA.fullmatch(bare):
        return False
    if len(letters_of(bare)) < 2 and plain.count("_") < 2:
        # 3x = 21 is yet to be solved, whereas sin θ or |z| may be what was asked for.
        return bool(_FUNCTION_OF_ONE_LETTER.fullmatch(symbols))
    # As a gold, x + y = 5 is a line.
    is_curve = side.is_gold and _COORDINATE.search(bare) and _SUM_POWER_OR_PRODUCT.search(bare)
    return value != "0" and not is_curve
