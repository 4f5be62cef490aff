"""Tell whether the text right beside a box denies the value in it."""

import regex

_REACH = 120  # characters on each side of the box
# The < and > of a tag, an arrow or a quoted line compare nothing.
_MARKUP = regex.compile(r'<+[^\s<>\\]+>+|[-=">]>|\n[ >]*>')
_LAYOUT = regex.compile(
    r"\\(?:text\w*|math[a-z]{2}|q?quad|left|right|[bB]igg?|displaystyle|[][(){},;:!$ ])|[$*{}()&:~]"
)
# A strict bound leaves the value out. One that allows it, as in x ≤ 5 or "no more than 5", is how a maximum is stated.
_SIGN = r"\\(?:neq?|neg|lnot|notin|not ?\\[a-z]+|n(?:[lg]eq|sim|cong)|[lg]t)\b|\\not ?=|(?<!\S)!=|=?/=|<>|[≠≢≉∉¬<>]"
_NOT = r"(?:(?<!\bor )\bnot|n['’]t|\bcannot|\bnever|\bneither|\bnor)"
# With the r flag it is matched backwards from the box, and so costs little where nothing is denied.
_BEFORE = regex.compile(
    rf"(?ri)(?!^>)(?:{_SIGN}|{_NOT}(?: (?:be|equals?|to|ever|exactly|just|simply|possibly|actually|the answer))*"
    r"|\b(?:less|fewer|smaller|more|greater|larger|other|rather) than"
    r"|\b(?:instead of|except(?: for)?|excluding|anything but|unequal to|differ(?:s|ent) from)"
    r"|(?:false|not true|not the case|impossible) that(?: the answer is)?)(?: [a-z] ?=)?$"
)
_DOUBLE_NEGATIVE = regex.compile(rf"(?i)(?:\bno|\bnone|{_NOT})(?: be)? \w+ than$")
_AFTER = regex.compile(
    rf"(?:{_SIGN}) ?[a-z]\b|is (?:wrong|incorrect|impossible)"
    r"|(?:is not|isn['’]t|cannot be|can['’]t be) (?:correct|right|possible|(?:the|a) (?:\w+ )?(?:answer|solution))"
)


def is_denied(text: str, start: int, end: int) -> bool:
    sides = text[max(0, start - _REACH) : start], text[end : end + _REACH]
    before, after = (" ".join(_LAYOUT.sub(" ", _MARKUP.sub(" ", side)).split()) for side in sides)
    return bool((_BEFORE.match(before) and not _DOUBLE_NEGATIVE.search(before)) or _AFTER.match(after))
