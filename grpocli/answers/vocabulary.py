"""The words that may stand beside an answer's value. Any other word might deny, bound or change it, and is refused."""

import re

from grpocli.answers.sides import Side

_ONES = "zero one two three four five six seven eight nine".split()
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen".split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
NUMBER_WORDS = [*_ONES, *_TEENS, *(f"{tens} {one}".removesuffix(" zero") for tens in _TENS for one in _ONES)]
# Things that are counted or measured. None is also an amount, like "score", or a verb of denial, like "break".
_NOUNS = """
    adult age angle animal answer ant apple area arrangement bag ball balloon banana bar barrel base basket batch
    battery bead bean bear bee berry bike bill bird biscuit block board boat bolt bone book bottle bouquet bowl box boy
    bracelet branch brick brownie bucket bug bundle burger bus butter button cake calorie camper can candidate candle
    candy car card carrot carton case cat cell certificate chair chapter cherry chicken child children chip chocolate
    choice circle class clip coin color colour column computer cone container cookie copy cost cow cracker crate crayon
    cube customer day deer degree delegate desk diagonal diameter dice digit dime dish distance divisor dog doll donut
    door dress drink duck edge egg element email employee envelope episode eraser face factor family feather figure
    floor flour flower food friend frog fruit function game geese gift girl glass goal goat graduate grape group guest
    handshake hat height helicopter hen hole home horse hotdog house insect integer item jar jelly jellybean juice key
    kid kitten lap leaves leg lemon length letter level line load loaves lollipop machine magazine mango marble marker
    marshmallow match meal member men mice milk move movie muffin nail necklace nickel night novel number nut object
    onion orange order outcome pack package packet page pair paper parent part passenger path peach pear pebble pen
    pencil penny people perimeter period person pet petal photo picture pie piece pig pill pillow pirate pizza plane
    plant plate player plum point poster potato present price prime prize probability problem product pupil puppy rabbit
    radius rate ratio rectangle region remainder result ribbon rock roll room root rose round row sandwich scoop seat
    seed serving set sheep sheet shell shelves shirt shoe side skate slice slope snack sock soda solution song speed
    spoon square stamp star step stick sticker stone string student subset sugar sum table tank teacher team teeth
    template term ticket tile time tire token tomato towel toy tray tree triangle trip truck tube turn turtle value van
    vegetable vertices video volume vote wall water way weight wheel width window women word worker
"""
# Plurals that only a noun has. The singular could be a verdict on the value, as "contradiction" is.
_PLURAL_NOUN = re.compile(
    r".{2,}(?:[st]ion|ment|itie|ian|ist|[ct]or|ant|.ing|gon|ball|berrie|book|cake|mate|melon|nut|paper|room|shell)s"
)
ADJECTIVES = frozenset("black blue brown green pink purple red white yellow big hard large new small stuffed".split())
# They say nothing about what is counted.
FILLERS = frozenset("a an the of in all each every total different distinct unit units st nd rd th".split())
FILLERS |= frozenset("old long wide tall high deep away apart remaining altogether".split())
# They may introduce a value, as in "the least possible value is".
_LEADS = frozenset("so thus therefore hence final only possible max min maximum minimum least greatest".split())
_LEADS |= frozenset("largest smallest average mean median real such var variance profit amount".split())
# A gold's author is trusted with any word but these, which are part of what the gold says.
_QUALIFIERS = """
    or and to not no never cannot than least most less more maybe perhaps possibly probably otherwise either between
    above below over under if unless but except excluding wrong incorrect false guess plus minus negative factorial sqrt
    pi sin cos tan log ln exp mod modulo am pm is was are were has does fail double doubled triple tripled halved half
    halve third quarter dozen hundred thousand million billion trillion
"""
_QUALIFIER = re.compile(
    rf"(?:{'|'.join([*_QUALIFIERS.split(), *NUMBER_WORDS])})s?"
    r"|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|\w+(?:teen|tie|dred|sand|lion))ths?"
)
_NOUN_SET = frozenset(_NOUNS.split())


def words_of(text: str) -> list[str]:
    """The words of two letters or more, in lower case, without LaTeX's commands."""
    return [word.lower() for word in re.findall(r"(?<![\\A-Za-z])[A-Za-z]{2,}", text)]


def singulars(word: str) -> set[str]:
    """Each spelling that a word might be the plural of, and the word itself."""
    return {word, word.removesuffix("s"), re.sub("(?<=[hosx])es$", "", word), re.sub("ies$", "y", word)}


def is_qualifier(word: str) -> bool:
    return bool(_QUALIFIER.fullmatch(word))


def is_noun(word: str, side: Side) -> bool:
    """Whether it is a known noun, or a word that the gold has too."""
    is_known = side.is_gold or singulars(word) & (_NOUN_SET | side.trusted_words) or _PLURAL_NOUN.fullmatch(word)
    return bool(is_known) and len(word) > 1 and not is_qualifier(word)


def only_introduces(text: str, side: Side) -> bool:
    """Whether the text before a value is made of words that leave the value as it is."""
    figures = {name.lower() for name in re.findall(r"(?<=. )[A-Z]{2,4}\b", text) if [*name] == sorted(name)}  # as ABC
    words = [word for word in words_of(text) if word not in figures or is_qualifier(word)]
    is_known = all(word in _LEADS or word in FILLERS or is_noun(word, side) for word in words)
    return bool(words) and is_known and not re.search("[^A-Za-z,() ]|of (?:the )?(?:answer|result)", text)
