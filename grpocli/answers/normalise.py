"""Reduce the many spellings of an answer to one dialect of LaTeX, in linear time."""

import re
import unicodedata
from itertools import pairwise

from grpocli.answers.syntax import group_end, rewritten

# Each group is one spelling of the dialect, and then those that it replaces.
_SYNONYMS = r"""
    -,−,–,—,‐ /,⁄ \cdot,·,⋅,∙ \times,× \div,÷ \pm,± \sqrt,√ \pi,π \infty,∞ ^\circ,°,º,\degree \approx,≈ \ne,≠,\neq
    \le,≤,⩽,\leq,\leqslant \ge,≥,⩾,\geq,\geqslant <,\lt >,\gt \cup,∪ \cap,∩ \in,∈ \emptyset,∅,\varnothing
    \{,\lbrace \},\rbrace \frac,\dfrac,\tfrac,\cfrac \binom,\dbinom,\tbinom
    \text,\textbf,\textit,\textrm,\textsf,\texttt,\textnormal,\mathrm,\mbox
"""
_RESPELLED = {other: group.split(",")[0] for group in _SYNONYMS.split() for other in group.split(",")[1:]}
_SYMBOLS = {ord(sign): name + " " * name[-1].isalpha() for sign, name in _RESPELLED.items() if len(sign) == 1}
_RESPELLED |= dict.fromkeys(r"$ \( \) \[ \] \! \left \right \left. \right. \displaystyle \textstyle".split(), "")
_RESPELLED |= dict.fromkeys(r"\rm \bf \big \Big \bigg \Bigg \bigl \bigr \Bigl \Bigr \biggl \biggr".split(), "")
_RESPELLED |= dict.fromkeys([*r"~ \, \; \: \quad \qquad".split(), "\\ "], " ") | {"%": r"\%"}
_UNICODE_FORMS = {  # NFKC alone would flatten 2³ to 23 and 1½ to 11/2
    "[⁰¹²³⁴-⁹⁺⁻ⁿ]+": r"^{\g<0>}",
    "[₀-₉]+": r"_{\g<0>}",
    "[¼-¾⅐-⅞]": lambda match: "\\frac{" + unicodedata.normalize("NFKC", match[0]).replace("⁄", "}{") + "}",
    r"√ ?(?:(\d+(?:\.\d+)?)|\(([^()]*)\))": r"\\sqrt{\1\2}",
    "[\u200b\ufeff]": "",
}
_UPRIGHT_NAME = re.compile(r"\\(?:mathrm|text|operatorname)\{(?:([eid])|((?:arc)?(?:sin|cos|tan|cot)|log|ln|exp))\}")
_TOKEN = re.compile(r"\\(?:left|right)\.|\\[a-zA-Z]+|\\.|[{}$%~]|[^\\{}$%~]+|\\", re.DOTALL)
_RAISED_ORDINAL = re.compile(r"(?<=\d)\^(?:\{\\text\{(?:st|nd|rd|th)\}\}|(?:\\text)?\{(?:st|nd|rd|th)\})")
_GROUPINGS = {
    r"\\frac ?(?:(\d)|\{([^{}]{1,40})\}) ?(?:([\dA-Za-z])|\{([^{}]{1,40})\})": r"\\frac{\1\2}{\3\4}",
    r"(?<=[a-z]),? (and|or) ?\}": r"}\\text{ \1 }",  # as in 7 \text{ goats and } 4
}
_DECORATIONS = {r"\mathbf", r"\mathit", r"\mathsf", r"\boldsymbol", r"\bm", r"\underline", r"\boxed", r"\fbox"}
_MOST_OUTER_BRACES = 8  # a bound keeps the time linear


def normalise(answer: str) -> str:
    text = unicodedata.normalize("NFKC", rewritten(answer, _UNICODE_FORMS).translate(_SYMBOLS)).translate(_SYMBOLS)
    text = _UPRIGHT_NAME.sub(lambda name: f" {name[1]}" if name[1] else f" \\{name[2]} ", text)
    text = _respell(re.sub(r",\\! ?", ",", text)).replace("<=", "\\le ").replace(">=", "\\ge ")
    text = " ".join(_RAISED_ORDINAL.sub("", text).replace("{,}", ",").replace("^{\\circ}", "^\\circ ").split())
    text = rewritten(text, _GROUPINGS).strip("*` ").removesuffix(".").strip("*` ")
    for _ in range(_MOST_OUTER_BRACES):
        text = text[1:-1] if text.startswith("{") and group_end(text, 1) == len(text) - 1 else text
    # A number set wholly as text, such as \text{19 marbles}, reads like a bare one.
    return re.sub(r"^\\text\{ ?((?:\\\$|[-+\d€£¥])[^{}]*)\}$", r"\1", text.strip()).strip()


def compact(text: str) -> str:
    """Without the spaces that carry no meaning: all but those between digits."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def unwrap_text(text: str) -> str:
    return " ".join(re.sub(r"\\text ?\{([^{}]*)\}", r" \1", text).split())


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
