"""The final answer of a worked solution, and whether it equals the gold one. math-verify does the algebra."""

import math
import re
import threading
import unicodedata
from typing import Any

from lesion.metrics import wording as w

SECONDS = 5
DECIMALS = 6
BOX = r"\\(?:boxed|fbox)\s*\{"
BETWEEN_BOXES = re.compile(rf"(?:[ $,]|\\[()]|\\q?quad|\\text\{{[ a-z]*\}}|{w.OR})+")
MATH = r"\$\$(.+?)\$\$|\$([^$\s][^$]*?)(?<!\s)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]"
NUMBER = r"(?<![\w.])[-−]?\d+(?:,\d{3})*(?:[./]\d+)?(?:%| (?:thousand|million|billion))?(?!\d)"
ORDINAL = re.compile(r"(?<=\d)(?:\^\{?)?(?:\\(?:text|mathrm|mbox|textsuperscript)\w*\{)? ?-?(?:st|nd|rd|th)\b\}*\Z")
BASE = re.compile(r"(?<=[0-9A-F])\)?(?:_\{?|\s*(?:\\text\{)?\s*\(?(?:in )?base\s*\}?\s*)(\d+)\)?\}?")
SCALES = {"thousand": 3, "million": 6, "billion": 9, "万": 4, "亿": 8}
WORDS = re.compile(r"(?<!\\)\b[^\W\d_]{2,}\b")


def boxed(text: str) -> str:
    """What the last box to be closed holds. Boxes side by side are one answer in parts."""
    boxes: list[tuple[int, int, str]] = []
    opened = []
    for mark in re.finditer(rf"{BOX}|\\.|[{{}}]", text):
        if mark[0] == "{" or re.match(BOX, mark[0]):
            opened.append(mark)
        elif mark[0] == "}" and opened and (start := opened.pop())[0] != "{":
            boxes.append((start.start(), mark.end(), text[start.end() : mark.start()].strip()))
    boxes = [box for box in boxes if box[2]]
    first = len(boxes) - 1
    while first > 0 and BETWEEN_BOXES.fullmatch(text[boxes[first - 1][1] : boxes[first][0]]):
        first -= 1
    return ", ".join(dict.fromkeys(content for _, _, content in boxes[first:]))


def final_answer(reply: str) -> str:
    """A box, or else a value that the reply calls its answer or ends on. Never just any value in unfinished work."""
    if found := boxed(reply):
        return found
    text = re.sub(r"\*\*|</answer>", "", reply.replace("\r\n", "\n")).strip()
    cue = rf"(?:{w.ANSWER}[^\n.\d$]{{0,40}}?{w.IS}|<answer>|^####(?= *[-\d.,]+$))[\s:]*"
    for statement in reversed(list(re.finditer(cue, text, re.IGNORECASE | re.MULTILINE))):
        rest = text[statement.end() :][:500]
        if value := re.match(rf"(?:{MATH})", rest, re.DOTALL):
            return value[value.lastindex or 0]
        if found := _only_value(re.split(r"\.\s|[。\n]", rest)[0], must_lead=True):
            return found
    last = re.split(r"(?<=\.)\s+|\n\n", text)[-1][-500:]
    if re.match(w.THEREFORE, last, re.IGNORECASE) and last.endswith((".", "。")):
        return _only_value(last, must_lead=False)
    return _only_value(text, must_lead=True) if len(text) < 80 and not WORDS.search(text) else ""


def _only_value(sentence: str, must_lead: bool) -> str:
    """Empty if there are several, or if the sentence denies it."""
    if re.search(rf"{w.NOT}|{BOX}", re.split(w.BECAUSE, sentence)[0], re.IGNORECASE) and not sentence[:1].isdigit():
        return ""
    sentence = re.split(rf"{w.BECAUSE}|, (?=[a-z]{{3}})", sentence)[0] if must_lead else sentence
    if must_lead and not WORDS.search(sentence) and re.search(r"\d", sentence):
        return sentence.strip(" $").removeprefix("\\(").removesuffix("\\)")
    if must_lead and re.match(r"(?!that )(?:[^\W\d]+ ){3}", sentence):  # it goes on with the work
        return ""
    values = [found[found.lastindex or 0] for found in re.finditer(f"{MATH}|{NUMBER}", sentence.rpartition(" = ")[2])]
    return values[0] if len(values) == 1 else ""


def equal(gold: str, given: str, question: str) -> bool | None:
    """None if `given` cannot be read. Raises math-verify's TimeoutException."""
    from math_verify import parse, verify

    gold, given = _tidy(gold), _tidy(given)
    if _differ_in_notation(gold, given, question):
        return False
    numerals = [re.fullmatch(r"\(?([0-9A-F.]+)", BASE.sub("", each)) for each in (gold, given)]
    if numerals[0] and numerals[1] and BASE.search(gold + given):
        return numerals[0][1].lstrip("0") == numerals[1][1].lstrip("0")
    # Its clock is a signal, which only the main thread can set.
    seconds = SECONDS if threading.current_thread() is threading.main_thread() else 0
    for scaled in (True, False):
        # "5 million" is 5 where the question counts in millions.
        texts = [_scaled(each) if scaled else each for each in (gold, given)]
        right = parse(f"\\boxed{{{texts[0]}}}", parsing_timeout=seconds)
        read = parse(f"\\boxed{{{texts[1]}}}", parsing_timeout=seconds, raise_on_error=True)
        if verify(right, read, _decimals(right), timeout_seconds=seconds, raise_on_error=True):
            return True
        if not any(word in given and word in question for word in SCALES):
            break
    return False if read else None


def _tidy(text: str) -> str:
    """Without the ways of writing a value that math-verify misreads."""
    text = re.sub(r"\d", lambda digit: str(unicodedata.decimal(digit[0])), text).replace("**", "^").strip("^ ")
    text = re.sub("[₀-₉]+", lambda digits: f"_{{{unicodedata.normalize('NFKC', digits[0])}}}", text)
    text = ORDINAL.sub("", text.rstrip(".。").replace("°", r"^\circ"))
    space = r"(?:\\[,; !]|[~\s])+"
    text = re.sub(rf"(?<![\d_^.])\d{{1,3}}(?:{space}\d{{3}})+(?!\d)", lambda found: re.sub(space, "", found[0]), text)
    if re.fullmatch(r"[\d ]+", text):  # else "1 2" is read as a mixed number, 3
        return text.replace(" ", "")
    return re.sub(r"(?<=\d) ?(?![万亿千百])[\u3040-\u9fff\uac00-\ud7af]+\Z", "", text)  # a counting word


def _scaled(text: str) -> str:
    for word, power in SCALES.items():
        if found := re.fullmatch(rf"(?:\\?\$)?([-\d.,]+)(?:\s|\\[, ]|\\text\{{)*{word}.*", text):
            return rf"{found[1]} \cdot 10^{{{power}}}"
    return text


def _differ_in_notation(gold: str, given: str, question: str) -> bool:
    """math-verify drops a numeral's base, and a.m. or p.m. Either may be left out, but not changed."""
    ours, theirs = ({*re.findall(r"\b([ap])\.?m\b", each.lower())} for each in (gold, given))
    if ours and theirs and ours != theirs:
        return True
    ours, theirs = ({*BASE.findall(each)} if not re.search(r"\\log|[g-z]_", each) else set() for each in (gold, given))
    if theirs and not ours:
        return theirs != {"10"} and not re.search(r"base|binary|octal|hex|\d_", question, re.IGNORECASE)
    return bool(theirs) and ours != theirs


def _decimals(gold: list[Any]) -> int:
    """Values are compared after rounding, which would make all small ones equal."""
    small = gold and getattr(gold[0], "is_number", False) and gold[0].is_real and 0 < abs(gold[0]) < 0.01
    return DECIMALS - math.ceil(math.log10(max(float(abs(gold[0])), 1e-300))) if small else DECIMALS
