"""The spelling in which an answer and a gold are compared: normalised, with no colour, and with rows as a list."""

import re
from functools import lru_cache

from grpocli.answers.normalise import normalise, single_spaced, without_hidden
from grpocli.answers.patterns import Rewrite, rewritten, verbose
from grpocli.answers.plain_text import as_latex
from grpocli.answers.syntax import SIGNS, items_of

_STYLE = verbose(
    r"""
    \\(?: (?:text)?color(?:box)? [ ]? \{ (?!(?i:white|\#f{3})) \#?\w+ \}    # \color{red}; white would hide the text
        | bbox\[ [^]]{0,40} \]                                              # \bbox[yellow]
        | hspace\{ [^{}]{1,9} \}                                            # \hspace{1em}
        | (?: (?i:large|huge) |small|mathtt|pmb|emph|checkmark) (?![a-z])   # \Large
    ) (?P<brace>\{?)
    """
)
_ROWS = verbose(
    r"""
    (?:\\\{\s?)?                                        # \begin{cases} x = 6 \\ y = 1 \end{cases}
    \\begin\{ (?P<environment> cases | align(?:ed|\*)? | gathered | array ) \} (?:\{[lcr\s]+\})?
    (?P<rows>.*?)
    \\end\{ (?P=environment) \}
    """
)
_ROW_END = r"\\\\"
_ALIGNMENT_MARK = verbose(rf"&\s?(?={SIGNS}) | (?:^|(?<==)|(?<=\\\\)) \s?&")  # the & of x &= 6
_COMMA_IN_CHAIN = re.compile(r", (?==|\\approx)")  # what two rows leave of one chain: 2 + 3, = 5

_IDENTITY_SIGN = re.compile(r"≡|\\equiv")  # f(x) \equiv 0
_MODULUS = verbose(
    r"""
    ,? \s? \( \s? (?: \\text\{\s?mod\s?\} | \\?b?mod ) \s? (\w+) \s? \)     # (mod 4)
    | \s? \\[pb]?mod \s? \{? (\w+) \}? $                                    # \mod 4
    """
)
_BRACKETED_DOMAIN = verbose(r"\( ( \w \s? \\in \s? \\mathbb\{\w\} ) \) $")  # (k \in \mathbb{Z})
_POINT_BEFORE_POINT = verbose(r"( \([^()]*,[^()]*\) ) \s? (?= \([^()]*,[^()]*\) )")  # (1, 2)(3, 4)
_BRACKETED_ALTERNATIVE = verbose(
    r"""
    (?: \(\s? (?:\\text\{\s?)? | \\text\{\s?\( )        # (\text{or } 0.5) or \text{ (or 0.5)}
    or\b (?!\sequiv) \s? \}? ([^()]*?)
    (?:\\text\{\s?)? \) \}? $
    """
)
_BRACKETED_ROUNDING = verbose(r"\( \s? (\\approx [^()]*) \) $")  # (\approx 1.41)
_RESPELLINGS: list[Rewrite] = [
    (_IDENTITY_SIGN, "="),
    (_MODULUS, r"\\pmod{\1\2}"),
    (_BRACKETED_DOMAIN, r", \1"),
    (_POINT_BEFORE_POINT, r"\1, "),
    (_BRACKETED_ALTERNATIVE, r" or \1"),
    (_BRACKETED_ROUNDING, r" \1"),
]


@lru_cache(maxsize=4096)
def canonical(text: str) -> str:
    # Any style becomes bold, which `normalise` drops together with its braces.
    text = normalise(_STYLE.sub(r"\\mathbf\g<brace> ", without_hidden(text)))
    text = _ROWS.sub(_environment_as_list, as_latex(text))
    if "\\\\" in text and "\\begin" not in text:
        text = _rows_as_list(text)
    return single_spaced(rewritten(text, _RESPELLINGS))


def _environment_as_list(environment: re.Match[str]) -> str:
    listed = _rows_as_list(environment["rows"])
    is_whole_text = environment[0] == environment.string
    return listed if is_whole_text else f"({listed})"


def _rows_as_list(text: str) -> str:
    """Each row becomes an item, but for one that carries on the chain of the row before it."""
    rows = items_of(_ALIGNMENT_MARK.sub(" ", text), _ROW_END)
    return _COMMA_IN_CHAIN.sub(" ", ", ".join(row.strip(",.; ") for row in rows))
