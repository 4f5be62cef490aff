"""Tell whether the text right beside a stated value denies it, works on it or offers another."""

import regex

DENIED = "\\text{not } "

_REACH = 120  # characters on each side of the value
# The < and > of a tag, an arrow or a quoted line compare nothing.
_MARKUP = regex.compile(r'<+[^\s<>\\]+>+|[-=">]>|\n[ >]*>|#{4,}')
_LAYOUT = regex.compile(
    r"\\(?:text\w*|math[a-z]{2}|q?quad|left|right|[bB]igg?|displaystyle|[][(){},;:!$ ])|[$*{}()&:~]"
)
# A strict bound leaves the value out. One that allows it, as in x ≤ 5 or "no more than 5", is how a maximum is stated.
_SIGN = r"\\(?:neq?|neg|lnot|notin|not ?\\[a-z]+|n(?:[lg]eq|sim|cong)|[lg]t)\b|\\not ?=|(?<!\S)!=|=?/=|<>|[≠≢≉∉¬<>]"
_NOT = r"(?:(?<!\bor )\bnot|n['’]t|\bcannot|\bnever|\bneither|\bnor)"
# With the r flag it is matched backwards from the value, and so costs little where nothing is denied.
_BEFORE = regex.compile(
    rf"(?ri)(?!^>)(?:{_SIGN}|{_NOT}(?: (?:be|equals?|to|ever|exactly|just|simply|possibly|actually|the answer))*"
    r"|\b(?:less|fewer|smaller|more|greater|larger|other|rather) than"
    r"|\b(?:instead of|except(?: for)?|excluding|anything but|unequal to|differ(?:s|ent) from|rules? out)"
    r"|(?:false|not true|not the case|impossible) that(?: the answer is)?|(?:wrong|incorrect) answer(?: is)?"
    r"|不是|不等于)(?: [a-z] ?=)?$"
)
_DOUBLE_NEGATIVE = regex.compile(rf"(?i)(?:\bno|\bnone|{_NOT})(?: be)? \w+ than$")
_AFTER = regex.compile(
    rf"(?:{_SIGN}) ?[a-z]\b|is (?:wrong|incorrect|impossible)"
    r"|(?:is not|isn['’]t|cannot be|can['’]t be) (?:correct|right|possible|(?:the|a) (?:\w+ )?(?:answer|solution))"
)
# The value is only a part of a formula, as in -23, 1/23 or 23^2. These two read the text with its layout.
_OPERATOR_BEFORE = regex.compile(
    r"(?r)(?:[-−\d]|[$=] ?- |\d ?[-+/^] ?\{?|\\(?:pm|mp) ?|sqrt ?[{(]|frac\{(?:[^{}]*\}\{)?)\Z"
)
_OPERATOR_AFTER = regex.compile(r"\.?\d| ?(?:[-+/^] ?\{?\d|\\(?:pi|sqrt|times|cdot)\b)")
# Only whole numbers can be told apart here: "1/2 or 0.5" and "half of 64, or 32" state one value.
_OR = r"or(?: (?:maybe|perhaps|possibly|else|it (?:could|might|may) be))*"
_RIVAL_BEFORE = regex.compile(rf"(?ri)(?:^|(?:\.|\bis|\bbe|either) )(-?\d+) ?,? {_OR}$")
_RIVAL_AFTER = regex.compile(rf"(?i)(?:[.,]? ?{_OR}|.*\b(?:final|correct) answer(?: is)?) (-?\d+) ?(?:\.(?!\d)|$)")


def as_stated(value: str, text: str, start: int, end: int) -> str:
    """The value that stands from `start` to `end` in the text, marked as `DENIED` unless the text lets it stand."""
    sides = text[max(0, start - _REACH) : start], text[end : end + _REACH]
    before, after = (" ".join(_LAYOUT.sub(" ", _MARKUP.sub(" ", side)).split()) for side in sides)
    is_denied = (_BEFORE.match(before) and not _DOUBLE_NEGATIVE.search(before)) or _AFTER.match(after)
    is_operand = _OPERATOR_BEFORE.match(sides[0]) or _OPERATOR_AFTER.match(sides[1])
    rival = regex.fullmatch(r"-?\d+", value) and (_RIVAL_BEFORE.match(before) or _RIVAL_AFTER.match(after))
    # The reach may have cut the other number short.
    has_rival = rival and not value.lstrip("0").startswith(rival[1].lstrip("0"))
    return DENIED + value if value and (is_denied or is_operand or has_rival) else value
