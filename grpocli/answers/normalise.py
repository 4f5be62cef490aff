"""Reduce the many spellings of an answer to one dialect of LaTeX, in linear time."""

import re
import unicodedata
from itertools import pairwise

from grpocli.answers.patterns import Rewrite, rewritten, verbose
from grpocli.answers.syntax import group_end

# Each spelling of the dialect, with those that it replaces.
_SYNONYMS = {
    "-": "− – — ‐",
    "/": "⁄",
    "<": r"\lt",
    ">": r"\gt",
    r"\%": "%",
    r"\{": r"\lbrace",
    r"\}": r"\rbrace",
    r"^\circ": r"° º \degree",
    r"\approx": "≈",
    r"\binom": r"\dbinom \tbinom",
    r"\cap": "∩",
    r"\cdot": "· ⋅ ∙",
    r"\cup": "∪",
    r"\div": "÷",
    r"\emptyset": r"∅ \varnothing",
    r"\frac": r"\dfrac \tfrac \cfrac",
    r"\ge": r"≥ ⩾ \geq \geqslant",
    r"\in": "∈",
    r"\infty": "∞",
    r"\le": r"≤ ⩽ \leq \leqslant",
    r"\ne": r"≠ \neq",
    r"\pi": "π",
    r"\pm": "±",
    r"\sqrt": "√",
    r"\text": r"\textbf \textit \textrm \textsf \texttt \textnormal \mathrm \mbox",
    r"\times": "×",
}
_LAYOUT_COMMANDS = r"""
    $ \( \) \[ \] \! \left \right \left. \right. \displaystyle \textstyle
    \rm \bf \big \Big \bigg \Bigg \bigl \bigr \Bigl \Bigr \biggl \biggr
""".split()
_SPACES = ["~", r"\,", r"\;", r"\:", r"\quad", r"\qquad", "\\ "]
_DECORATIONS = {r"\mathbf", r"\mathit", r"\mathsf", r"\boldsymbol", r"\bm", r"\underline", r"\boxed", r"\fbox"}
_RESPELLED = {
    **{synonym: spelling for spelling, synonyms in _SYNONYMS.items() for synonym in synonyms.split()},
    **dict.fromkeys(_LAYOUT_COMMANDS, ""),
    **dict.fromkeys(_SPACES, " "),
}
# The space keeps a command's name apart from a letter after it, as in πr.
_UNICODE_SIGNS = {
    ord(sign): f"{spelling} " if spelling[-1].isalpha() else spelling
    for sign, spelling in _RESPELLED.items()
    if not sign.isascii()
}

_SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿ]+")  # the ¹⁰ of 2¹⁰
_SUBSCRIPT = re.compile("[₀-₉]+")  # the ₁ of x₁
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")  # ½
_ROOT_SIGN = verbose(r"√[ ]? (?: (?P<number>\d+(?:\.\d+)?) | \( (?P<bracketed>[^()]*) \) )")  # √12 or √(x + 1)
_ZERO_WIDTH = re.compile("[\u200b\ufeff]")
# NFKC alone would flatten 2³ to 23 and 1½ to 11/2.
_BEFORE_NFKC: list[Rewrite] = [
    (_SUPERSCRIPT, r"^{\g<0>}"),
    (_SUBSCRIPT, r"_{\g<0>}"),
    (_VULGAR_FRACTION, lambda sign: "\\frac{" + unicodedata.normalize("NFKC", sign[0]).replace("⁄", "}{") + "}"),
    (_ROOT_SIGN, r"\\sqrt{\g<number>\g<bracketed>}"),
    (_ZERO_WIDTH, ""),
]

_UPRIGHT_NAME = verbose(
    r"""
    \\(?:mathrm|text|operatorname) \{
    (?: (?P<letter>[eid])                                       # \mathrm{e}
      | (?P<function> (?:arc)?(?:sin|cos|tan|cot) |log|ln|exp)  # \operatorname{arctan}
    ) \}
    """
)
_TIGHT_COMMA = re.compile(r",\\! ?")  # the comma of 10,\!080
_TOKEN = verbose(
    r"""
    \\(?:left|right)\. | \\[a-zA-Z]+ | \\.      # a command: \frac or \,
    | [{}$%~]                                   # a character that LaTeX treats specially
    | [^\\{}$%~]+ | \\                          # other text: 12 + x
    """,
    re.DOTALL,
)
_RAISED_ORDINAL = verbose(
    r"""
    (?<=\d) \^
    (?: \{\\text\{ (?:st|nd|rd|th) \}\}         # 5^{\text{th}}
      | (?:\\text)? \{ (?:st|nd|rd|th) \} )     # 5^{th}
    """
)
_SHORT_FRACTION = verbose(
    r"""
    \\frac \s? (?: (\d | \\pi(?![A-Za-z]))         | \{([^{}]{1,40})\} )    # \frac12, \frac\pi4 or \frac{p + q}r
           \s? (?: ([\dA-Za-z] | \\pi(?![A-Za-z])) | \{([^{}]{1,40})\} )
    """
)
_CONJUNCTION_AFTER_UNIT = verbose(r"(?<=[a-z]) ,? \s (and|or) \s? \}")  # the "and }" of 7 \text{ goats and } 4
_REGROUPINGS: list[Rewrite] = [
    (_SHORT_FRACTION, r"\\frac{\1\2}{\3\4}"),
    (_CONJUNCTION_AFTER_UNIT, r"}\\text{ \1 }"),
]
_NUMBER_SET_AS_TEXT = verbose(r"^\\text\{ \s? ( (?:\\\$|[-+\d€£¥]) [^{}]* ) \}$")  # \text{19 marbles}
_IDLE_SPACE = verbose(r"(?<!\d)[ ] | [ ](?!\d)")  # the spaces of x + 1, but not that of 1 000
_TEXT = verbose(r"\\text [ ]? \{ ([^{}]*) \}")  # \text{ cm}
_HIDDEN = verbose(
    r"""
    \\(?:[hv]?phantom | [bx]?cancel | sout | textcolor\{white\}) (?![a-z])
    \s* (?:\\[A-Za-z]+ | .)?        # with the start of what is hidden: \phantom{ or \cancel 5
    """
)
_MOST_OUTER_BRACES = 8  # a bound keeps the time linear


def normalise(answer: str) -> str:
    """The same text in the dialect, whose only whitespace is single spaces."""
    text = rewritten(answer, _BEFORE_NFKC).translate(_UNICODE_SIGNS)
    text = unicodedata.normalize("NFKC", text).translate(_UNICODE_SIGNS)
    text = _UPRIGHT_NAME.sub(_without_font, text)
    text = _respell(_TIGHT_COMMA.sub(",", text)).replace("<=", "\\le ").replace(">=", "\\ge ")
    text = single_spaced(_RAISED_ORDINAL.sub("", text).replace("{,}", ",").replace("^{\\circ}", "^\\circ "))
    text = rewritten(text, _REGROUPINGS).strip("*` ").removesuffix(".").strip("*` ")
    for _ in range(_MOST_OUTER_BRACES):
        if text.startswith("{") and group_end(text, 1) == len(text) - 1:
            text = text[1:-1]
    return _NUMBER_SET_AS_TEXT.sub(r"\1", text.strip()).strip()


def single_spaced(text: str) -> str:
    return " ".join(text.split())


def compact(text: str) -> str:
    """The text without the spaces that carry no meaning, which are all but those between digits."""
    return _IDLE_SPACE.sub("", text)


def unwrap_text(text: str) -> str:
    """The text with each `\\text{…}` replaced by what it holds."""
    return single_spaced(_TEXT.sub(r" \1", text))


def without_hidden(text: str) -> str:
    """The text without what LaTeX would hide or strike out, since that states nothing."""
    shown, start = [], 0
    while hidden := _HIDDEN.search(text, start):
        shown.append(text[start : hidden.start()])
        start = hidden.end()
        if hidden[0].endswith("{"):
            start = (group_end(text, start) or len(text)) + 1
    return " ".join([*shown, text[start:]])


def _without_font(name: re.Match[str]) -> str:
    return f" {name['letter']}" if name["letter"] else f" \\{name['function']} "


def _respell(text: str) -> str:
    """Swap commands for their synonyms, and drop decorations such as bold with their braces."""
    pieces: list[str] = []
    closers: list[str] = []
    for previous, token in pairwise(["", *_TOKEN.findall(text)]):
        if token == "{":
            # After ^, _ or a command the braces still group an argument.
            droppable = previous in _DECORATIONS and not (pieces and pieces[-1].endswith(("^", "_", "\\sqrt")))
            pieces.append(" " if droppable else "{")
            closers.append("" if droppable else "}")
        elif token == "}":
            pieces.append(closers.pop() if closers else "}")
        elif token not in _DECORATIONS:
            pieces.append(_RESPELLED.get(token, token))
    return "".join(pieces)
