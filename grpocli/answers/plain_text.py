"""Rewrite a formula as a program prints it, such as `2*sqrt(x)**3 + pi`, in LaTeX."""

import re

from grpocli.answers.patterns import Rewrite, any_of, rewritten, verbose

_FUNCTIONS = "sin cos tan cot sec csc sinh cosh tanh arcsin arccos arctan exp log ln gcd"
_GREEK_LETTERS = "pi alpha beta gamma delta theta lambda mu rho sigma tau phi omega"
_NAME_START = r"(?<![\\A-Za-z{])"

_MODULE = verbose(r"\b(?:np|numpy|math|sp|sympy) \. (?=[a-z])")  # the np. of np.sqrt(2)
_POWER_SIGN = verbose(r"(?<=[\w)]) \s?\*\*\s? (?=[-\w(])")  # x**2
_LONG_EXPONENT = verbose(r"\^ (-?\d+(?:\.\d+)? (?<!\^\d) | -[A-Za-z])")  # x^10 or x^-1
_INVERSE_FUNCTION = verbose(rf"{_NAME_START} a(sin|cos|tan) (?=\()")  # asin(x)
_FUNCTION = verbose(rf"{_NAME_START} ({any_of(_FUNCTIONS)}) (?= \s?\( | [\^_] | \s[a-z\d]\b )")  # sin(t) or ln 2
_BARE_ROOT = verbose(rf"{_NAME_START} sqrt \s? (?: (\d+) | \{{([^{{}}]*)\}} )")  # sqrt3 or sqrt{3}
_INFINITY = verbose(rf"{_NAME_START} (?:oo|inf) (?![A-Za-z])")  # (0, oo)
_GREEK_LETTER = verbose(rf"{_NAME_START} ({any_of(_GREEK_LETTERS)}) (?![A-Za-z])")  # 18*pi
_SPELLINGS: list[Rewrite] = [
    (_MODULE, ""),
    (_POWER_SIGN, "^"),
    (_LONG_EXPONENT, r"^{\1}"),
    (_INVERSE_FUNCTION, r"arc\1"),
    (_FUNCTION, r"\\\1"),
    (_BARE_ROOT, r"\\sqrt{\1\2}"),
    (_INFINITY, r"\\infty "),
]
_FORMULA_SIGN = re.compile(r"[-+*/^=(\d]")  # without one, "alpha" is a word

_PLAIN_LOGARITHM = verbose(rf"{_NAME_START} log (?=\()")  # log(2), but not \log(2)
_PLAIN_EULER = verbose(r"(?<![\w.\\]) E (?![\w(])")  # the E of 2*E + 1, but not of 2E5 or E_1
_BRACKET = verbose(rf"(?P<call> {_NAME_START}(?:sqrt|cbrt|[aA]bs|floor|ceil|factorial) | \\sqrt | \^ )? \( | \)")
# What replaces the two brackets of each call.
_ENCLOSURES = {
    "sqrt": ("\\sqrt{", "}"),
    "\\sqrt": ("\\sqrt{", "}"),
    "cbrt": ("\\sqrt[3]{", "}"),
    "abs": ("|", "|"),
    "floor": ("\\lfloor ", "\\rfloor "),
    "ceil": ("\\lceil ", "\\rceil "),
    "factorial": ("(", ")!"),
    "^": ("^{", "}"),
}


def meanings_of(gold: str) -> list[str]:
    """The gold itself, and as a program means it: `log(x)` is then the natural logarithm, and `E` Euler's number."""
    with_logarithm = _PLAIN_LOGARITHM.sub("ln", gold)
    is_printed = "*" in gold and "\\" not in gold
    with_euler = _PLAIN_EULER.sub("e", with_logarithm) if is_printed else with_logarithm
    return list(dict.fromkeys([gold, with_logarithm, with_euler]))


def as_latex(text: str) -> str:
    """The normalised text with its plain names as commands. Words in `\\text{…}` show that it is LaTeX already."""
    if "\\text" in text:
        return text
    text = rewritten(text, _SPELLINGS)
    if text == "pi" or _FORMULA_SIGN.search(text):
        text = _GREEK_LETTER.sub(r"\\\1 ", text)
    closers: list[str] = []

    def replace_bracket(bracket: re.Match[str]) -> str:
        if bracket[0] == ")":
            return closers.pop() if closers else ")"
        opener, closer = _ENCLOSURES.get((bracket["call"] or "").lower(), ("(", ")"))
        closers.append(closer)
        return opener

    return _BRACKET.sub(replace_bracket, text)
