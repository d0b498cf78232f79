"""Which option a reply chooses, read as a person would.

Each place where the reply names an option is weighed by the words around it, and the firmest one wins.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from string import ascii_uppercase

from lesion.metrics import wording as w
from lesion.study.formats import Item

WINDOW = 160
"""Characters on either side of a name that can bear on it."""
LOOKALIKES = str.maketrans("АВСЕ", "ABCE")
"""Cyrillic."""
MARKUP = re.compile(r"\\(?:text\w*|math\w+|bold\w*|underline|left|right|displaystyle)|\\[()\[\], ]|</?[biu]>|[*`$#{}]")
BOX = re.compile(r"\\(?:boxed|fbox)|<answer>|<\|begin_of_box\|>")
LETTER = re.compile(r"(?<![A-Za-zÀ-ɏА-я0-9°])(?<!\w['’.])[A-Za-zАВСЕ](?![A-Za-zÀ-ɏА-я0-9+]|['’.-][A-Za-zÀ-ɏ])")
SENTENCE_END = re.compile(r"[.!?;](?:\s|\Z)|[。\n]")
GAP = r"""[\s(\["'“‘«「【_>•]"""
CLOSE = r"""[)\]"'”’»」】_]*"""
TO_NAME = rf"(?:{GAP}|[,:]|{w.FILLER}|{w.OPTION})*+\Z"
"""What may stand between a cue and the name itself."""
JOINED = rf"{CLOSE} ?(?:,|,? ?{w.OR}|(?<=\A )) ?(?:{w.OPTION} )?\(?\Z"
ASIDE = rf"{CLOSE}(?: *\([^()\n]*\))?"


class Weight(IntEnum):
    NONE = 0
    IN_PASSING = 1
    """`It lies near the answer at B`, `The answer would be B if`."""
    CONCLUDED = 2
    """`So it is B.`, `Option B fits.`"""
    ALONE = 3
    """It opens the reply, or has a line to itself."""
    STATED = 4
    """`The answer is B`, `B is correct`, a box."""


@dataclass(frozen=True)
class Mention:
    letter: str
    before: str
    """Back to the previous mention."""
    after: str
    """From the end of the option's own text, if that follows the letter."""
    opens_reply: bool
    by_text: bool
    """It gives the option's text and no letter."""
    repeats_text: bool

    @property
    def sentence(self) -> str:
        """Its beginning, which may be lines above."""
        words = re.sub(rf"(?:{GAP}|(?<=\n)-)+\Z", " ", self.before)
        return SENTENCE_END.split(words)[-1] if words.strip()[-1:] != "." else ""

    @property
    def opens_line(self) -> bool:
        _, newline, start = self.before.rpartition("\n")
        return bool(newline or self.opens_reply) and _begins(rf"(?:{GAP}|-|{w.OPTION}|{w.ANSWER})*+\Z", start)

    @property
    def ends_line(self) -> bool:
        return _begins(rf"{ASIDE}[.。]? *(?:\n|\Z)", self.after)

    @property
    def runs_on(self) -> bool:
        """A sentence about it follows, as in "B ignores friction"."""
        return _begins(rf"{CLOSE} +(?!{w.BECAUSE})(?-i:[a-zà-ɏа-я])", self.after)


def chosen_letter(item: Item, reply: str) -> str | None:
    """None if it chooses nothing, or several options at once."""
    mentions = _unrefused(list(_mentions(item, _plain(reply))), item)
    weighed = [(_weight(each, _is_listed(mentions, index)), index) for index, each in enumerate(mentions)]
    firmest = max((weight for weight, _ in weighed), default=Weight.NONE)
    if firmest == Weight.NONE:
        return None
    # A later statement corrects an earlier one, but what follows a bare answer only explains it.
    places = [index for weight, index in weighed if weight == firmest]
    index = places[0] if firmest == Weight.ALONE else places[-1]
    return None if _is_hedged(mentions, index) else mentions[index].letter


def _has(pattern: str, text: str) -> bool:
    return re.search(pattern, text, re.IGNORECASE) is not None


def _begins(pattern: str, text: str) -> bool:
    return re.match(pattern, text, re.IGNORECASE) is not None


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("\r\n", "\n").replace("</answer>", "\n")
    return re.sub(r"[ \t]+", " ", MARKUP.sub("", BOX.sub(" answer: ", text))).strip()


def _mentions(item: Item, text: str) -> Iterator[Mention]:
    options = {
        letter: _plain(option).rstrip(".") for letter, option in zip(ascii_uppercase, item.options, strict=False)
    }
    names = [(found.start(), found.end(), letter, False) for found, letter in _letters(text) if letter in options]
    for letter, option in options.items():
        is_label = len(option) == 1 and option.isalpha()
        if option and not is_label and list(options.values()).count(option) == 1:
            whole = rf"(?<![A-Za-z0-9-])(?<!\d[.,/]){re.escape(option)}(?![A-Za-z0-9]|[.,/]\d)"
            names += [(found.start(), found.end(), letter, True) for found in re.finditer(whole, text, re.IGNORECASE)]
    done = 0
    for start, end, letter, by_text in sorted(names, key=lambda name: (name[0], -name[1])):
        if start < done:  # as the C of an option that reads "vitamin C"
            continue
        own_text = re.compile(rf"{CLOSE}[.:,]? ?[-–—]? ?\(?{re.escape(options[letter])}(?!\w)\)?", re.IGNORECASE)
        repeated = None if by_text else own_text.match(text, end)
        end = repeated.end() if repeated else end
        before, after = text[max(done, start - WINDOW) : start], text[end : end + WINDOW]
        yield Mention(letter, before, after, done == 0, by_text, repeated is not None)
        done = end


def _letters(text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Lone letters that are not words, as in "A cat", "I think" and "a lot"."""
    for found in LETTER.finditer(text):
        letter, before, after = found[0], text[max(0, found.start() - 8) : found.start()], text[found.end() :][:40]
        if _begins(r" ?[=^<>]", after) or (not before and _begins("A: (?:Let|The|We|[B-Z]\\b)", letter + after)):
            is_name = False  # a formula, or the label that answers "Q:"
        elif letter not in ascii_uppercase:
            is_name = _begins(r"[)\]]|\.?\s*\Z|[.\n]", after) and not _has(r"[\w)]\(\Z", before)
        elif letter == "I" or (letter in "AEO" and _has(r"(?:\A|[.:!?\n])\W*\Z", before)):
            is_name = not _begins(rf" (?!{w.IS}|{w.BECAUSE}|or\b|and\b)(?-i:[a-zà-ɏ0-9])", after)
        else:
            is_name = True
        if is_name:
            yield found, letter.translate(LOOKALIKES).upper()


def _is_announced(mention: Mention) -> bool:
    noun = rf"{w.ANSWER}|{w.RIGHT} (?:one|{w.OPTION})|{w.OPTION}(?: \w+){{0,2}} {w.RIGHT}|{w.RIGHT}.?{w.OPTION}"
    return _has(rf"(?:{noun}|(?:my|final) {w.OPTION})(?:.{{0,60}}{w.IS}){TO_NAME}", mention.sentence)


def _unrefused(mentions: list[Mention], item: Item) -> list[Mention]:
    """A refusal covers a whole list: "not A or B", "A, B and C are wrong"."""
    lists: list[list[Mention]] = []
    for mention in mentions:
        if lists and _begins(JOINED, mention.before) and not _begins(rf"{CLOSE} (?!are\b){w.IS}", mention.after):
            lists[-1].append(mention)
        else:
            lists.append([mention])
    return [
        mention
        for each in lists
        if not _is_refused(each[0], item) and (_is_announced(each[0]) or not _is_refused(each[-1], item))
        for mention in each
        if not _is_refused(mention, item)
    ]


def _is_refused(mention: Mention, item: Item) -> bool:
    sentence = mention.sentence
    if _has(rf"{w.NOT}(?: {w.IS}| {w.CHOOSE})?{TO_NAME}", sentence):
        return True
    if _has(rf"{w.ANOTHER} (?:(?!but |the )\w+ ){{0,2}}(?:{w.ANSWER}|{w.OPTION})|{w.WRONG} {w.ANSWER}", sentence):
        return not _has(rf"{w.RIGHT} {w.ANSWER}", sentence)
    if _is_announced(mention) and not _begins(rf"{CLOSE}\w?(?:ではな|ではありま| ?아[니닙]| नहीं|\?)", mention.after):
        return False
    if _has(rf"{w.WRONG}|\bnot\b|\bexcept\b", item.problem):  # then "B is false" may be the answer
        return _begins(rf"{ASIDE} (?:is not|isn't) the {w.ANSWER}", mention.after)
    return _begins(rf"{ASIDE}\?|{ASIDE}[ (]*(?:{w.IS} *)?(?:{w.FILLER} )?\w??(?:{w.WRONG}|{w.NOT})", mention.after)


def _is_listed(mentions: list[Mention], index: int) -> bool:
    """The reply goes through the options, a line each."""
    return any(
        first.opens_line
        and second.opens_line
        and ord(second.letter) == ord(first.letter) + 1
        and not _has(r"\n.*:\s*\n\W*\Z", second.before)
        for first, second in pairwise(mentions[max(0, index - 1) : index + 2])
    )


def _is_hedged(mentions: list[Mention], index: int) -> bool:
    """As in "A or B", but not in "It is B, and A fails"."""
    for first, second in pairwise(mentions[max(0, index - 1) : index + 2]):
        new_clause = first is mentions[index] and second.runs_on and "," in second.before
        if first.letter != second.letter and _begins(JOINED, second.before) and not new_clause:
            return True
    return False


def _is_approved(mention: Mention) -> bool:
    verdict = rf"{w.RIGHT}(?! (?:that|about|in|only|but))|{w.ANSWER}"
    return _begins(rf"{ASIDE} ?(?:{w.IS}|\() ?(?:{w.FILLER} |my |only )*(?:{verdict})", mention.after)


def _weight(mention: Mention, listed: bool) -> Weight:
    if _is_approved(mention) or (not listed and _is_announced(mention)):
        if _has(r"\b(?:if|unless)\b", mention.sentence + SENTENCE_END.split(mention.after)[0]):
            return Weight.IN_PASSING
        return Weight.CONCLUDED if mention.by_text else Weight.STATED
    if listed or _has(rf"(?:\A\W*|let.s |let (?:me|us) |first,? ){w.EXAMINE}[^,]*\Z", mention.sentence):
        return Weight.NONE
    return _weight_of_text(mention) if mention.by_text else _weight_of_letter(mention)


def _weight_of_text(mention: Mention) -> Weight:
    """Reasoning repeats the options' words freely, so they count only where they end a line."""
    if not mention.ends_line:
        return Weight.NONE
    if mention.opens_line:
        return Weight.ALONE if mention.opens_reply and "\n" not in mention.before else Weight.IN_PASSING
    return Weight.IN_PASSING if _has(rf"(?:{w.IS}|{w.THEREFORE}){TO_NAME}", mention.sentence) else Weight.NONE


def _weight_of_letter(mention: Mention) -> Weight:
    sentence, first = mention.sentence, mention.opens_reply and mention.opens_line and "\n" not in mention.before
    if _has(rf"{w.CHOOSE}{TO_NAME}", sentence):
        return Weight.IN_PASSING if _has(r"\b(?:if|some|many|you|one)\b", sentence) else Weight.STATED
    if _begins(rf"{ASIDE} (?:{w.RIGHT}|correctly|matches|fits|it is|seems {w.RIGHT}|makes the most)", mention.after):
        return Weight.CONCLUDED
    if mention.runs_on:
        return Weight.IN_PASSING if first and mention.repeats_text else Weight.NONE
    if _has(rf"{w.CORRECTION}[ ,:]*(?:it |that )?(?:{w.IS}|should be)?{TO_NAME}", sentence):
        return Weight.STATED
    if mention.opens_line:
        return Weight.ALONE if first or mention.ends_line else Weight.IN_PASSING
    if _has(rf"(?:{w.IS}|{w.THEREFORE}|{w.SUPPOSE}|{w.OPTION}|{w.ANSWER}){TO_NAME}", sentence):
        return Weight.CONCLUDED
    labelled = mention.repeats_text or _begins(r"[)\]]", mention.after)
    return Weight.IN_PASSING if labelled or not sentence.strip() or _has(w.ANSWER, sentence) else Weight.NONE
