"""Reduce the many spellings of an answer to one dialect of LaTeX, in linear time."""

import re
import unicodedata
from functools import partial

from grpocli.answers.syntax import group_end

# Each group is one spelling of the dialect, and then those that it replaces.
_SYNONYMS = r"""
    -,−,–,—,‐ /,⁄ \cdot,·,⋅,∙ \times,× \div,÷ \pm,± \sqrt,√ \pi,π \infty,∞ ^\circ,°,º,\degree \approx,≈ \ne,≠,\neq
    \le,≤,⩽,\leq,\leqslant \ge,≥,⩾,\geq,\geqslant <,\lt >,\gt \cup,∪ \cap,∩ \in,∈ \emptyset,∅,\varnothing
    \{,\lbrace \},\rbrace \frac,\dfrac,\tfrac,\cfrac \binom,\dbinom,\tbinom
    \text,\textbf,\textit,\textrm,\textsf,\texttt,\textnormal,\mathrm,\mbox
"""
_LAYOUT = r"$ \( \) \[ \] \! \left \right \left. \right. \displaystyle \textstyle \rm \bf".split()
_LAYOUT += r"\big \Big \bigg \Bigg \bigl \bigr \Bigl \Bigr \biggl \biggr".split()
_RESPELLED = {other: group.split(",")[0] for group in _SYNONYMS.split() for other in group.split(",")[1:]}
_SYMBOLS = {ord(sign): name + " " * name[-1].isalpha() for sign, name in _RESPELLED.items() if len(sign) == 1}
_RESPELLED |= (
    {"%": r"\%"} | dict.fromkeys(_LAYOUT, "") | dict.fromkeys([*r"~ \, \; \: \quad \qquad".split(), "\\ "], " ")
)
_SCRIPTS = re.compile("(?P<raised>[⁰¹²³⁴-⁹⁺⁻ⁿ]+)|[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_RADICAL = re.compile(r"√ ?(?:(\d+(?:\.\d+)?)|\(([^()]*)\))")
_TOKEN = re.compile(r"\\(?:left|right)\.|\\[a-zA-Z]+|\\.|[{}$%~]|[^\\{}$%~]+|\\", re.DOTALL)
_UPRIGHT_NAME = re.compile(r"\\(?:mathrm|text|operatorname)\{(?:([eid])|((?:arc)?(?:sin|cos|tan|cot)|log|ln|exp))\}")
_TIGHT_COMMA = re.compile(r",\\! ?")
_BARE_FRACTION = re.compile(r"\\frac ?(\d|\{[^{}]{1,40}\}) ?([\dA-Za-z]|\{[^{}]{1,40}\})")
_RAISED_ORDINAL = re.compile(r"(?<=\d)\^(?:\{\\text\{(?:st|nd|rd|th)\}\}|(?:\\text)?\{(?:st|nd|rd|th)\})")
_LAST_WORD_JOINS = re.compile(r"(?<=[a-z]),? (and|or) ?\}")  # as in 7 \text{ goats and } 4
_IDLE_SPACE = re.compile(r"(?<!\d) | (?!\d)")
_DECORATIONS = {r"\mathbf", r"\mathit", r"\mathsf", r"\boldsymbol", r"\bm", r"\underline", r"\boxed", r"\fbox"}
_MOST_OUTER_BRACES = 8  # a bound keeps the time linear
_fold = partial(unicodedata.normalize, "NFKC")


def normalise(answer: str) -> str:
    text = _UPRIGHT_NAME.sub(lambda name: f" {name[1]}" if name[1] else f" \\{name[2]} ", _from_unicode(answer))
    text = _respell(_TIGHT_COMMA.sub(",", text)).replace("<=", "\\le ").replace(">=", "\\ge ")
    text = " ".join(_RAISED_ORDINAL.sub("", text).replace("{,}", ",").replace("^{\\circ}", "^\\circ ").split())
    text = _BARE_FRACTION.sub(lambda match: "\\frac{%s}{%s}" % tuple(g.strip("{}") for g in match.groups()), text)  # noqa: UP031
    text = _LAST_WORD_JOINS.sub(r"}\\text{ \1 }", text)
    text = text.strip("*` ").removesuffix(".").strip("*` ")
    for _ in range(_MOST_OUTER_BRACES):
        text = text[1:-1].strip() if text.startswith("{") and group_end(text, 1) == len(text) - 1 else text
    # A number set wholly as text, such as \text{19 marbles}, reads like a bare one.
    whole_text = re.fullmatch(r"\\text\{ ?((?:\\\$|[-+\d€£¥])[^{}]*)\}", text)
    return whole_text[1].strip() if whole_text else text


def compact(text: str) -> str:
    """Without the spaces that carry no meaning: all but those between digits."""
    return _IDLE_SPACE.sub("", text)


def unwrap_text(text: str) -> str:
    return " ".join(re.sub(r"\\text ?\{([^{}]*)\}", r" \1", text).split())


def _from_unicode(text: str) -> str:
    # Before NFKC, which would flatten 2³ to 23 and 1½ to 11/2.
    text = _SCRIPTS.sub(lambda match: ("^{" if match["raised"] else "_{") + _fold(match[0]) + "}", text)
    text = _VULGAR_FRACTION.sub(lambda match: "\\frac{" + _fold(match[0]).replace("⁄", "}{") + "}", text)
    text = _RADICAL.sub(lambda match: "\\sqrt{" + (match[1] or match[2]) + "}", text)
    return _fold(re.sub("[\u200b\ufeff]", "", text).translate(_SYMBOLS)).translate(_SYMBOLS)


def _respell(text: str) -> str:
    """Swap commands for their synonyms, and drop decorations such as bold with their braces."""
    pieces: list[str] = []
    closers: list[str] = []
    decorating = False
    for token in _TOKEN.findall(text):
        if token == "{":
            # After ^, _ or a command the braces still group an argument.
            droppable = decorating and not (pieces and pieces[-1].endswith(("^", "_", "\\sqrt")))
            pieces.append(" " if droppable else "{")
            closers.append("" if droppable else "}")
        elif token == "}":
            pieces.append(closers.pop() if closers else "}")
        elif token not in _DECORATIONS:
            pieces.append(_RESPELLED.get(token, token))
        decorating = token in _DECORATIONS
    return "".join(pieces)
