"""From what a model wrote to a score."""

import re
import threading
from dataclasses import dataclass
from string import ascii_uppercase

from lesion.metrics import sandbox
from lesion.study.formats import Item

ANSWER_WORDS = r"answer|antwort|réponse|respuesta|resposta|risposta|ответ|答案|答え|回答|정답|الإجابة|الجواب|उत्तर"
LONE_LETTER = r"(?<![A-Za-zÀ-ɏ0-9])([A-Z])(?![A-Za-zÀ-ɏ0-9'’])"
NOT_A_WORD = r"(?!(?<=[AI]) (?!is\b|because\b|as\b|since\b)[a-z])"
"""Rules out the article in "A cat" and the pronoun in "I think"."""
FENCE = re.compile(r"^[ \t]*```[\w+]*[ \t]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
MATH_SECONDS = 5


@dataclass(frozen=True)
class Grade:
    score: float
    unparsed: bool = False
    timed_out: bool = False


def choice(item: Item, output: str) -> Grade:
    letters = ascii_uppercase[: len(item.options)]
    announced = re.findall(rf"(?i:{ANSWER_WORDS})[^\n]{{0,30}}?\s*{LONE_LETTER}{NOT_A_WORD}", output)
    boxed = re.findall(r"\\boxed\{(?:\\text\{)?\(?([A-Z])\)?\}", output)
    opening = re.findall(rf"\A[\s(*\[]*{LONE_LETTER}{NOT_A_WORD}", output)
    found = [letter for letter in opening + announced + boxed if letter in letters]
    return Grade(float(found[-1] == item.answer)) if found else Grade(0.0, unparsed=True)


def math(item: Item, output: str) -> Grade:
    from math_verify import parse, verify
    from math_verify.errors import TimeoutException

    # Its clock is a signal, which only the main thread can set.
    seconds = MATH_SECONDS if threading.current_thread() is threading.main_thread() else 0
    # Given unboxed text, math-verify takes any expression in it, such as the question's own, for the answer.
    if not (boxed := _last_boxed(output).strip()):
        return Grade(0.0, unparsed=True)
    try:
        gold = parse(f"\\boxed{{{item.answer}}}", parsing_timeout=seconds)
        given = parse(f"\\boxed{{{boxed}}}", parsing_timeout=seconds, raise_on_error=True)
        right = verify(gold, given, timeout_seconds=seconds, raise_on_error=True)
    except TimeoutException:
        return Grade(0.0, timed_out=True)
    except Exception:  # SymPy can raise anything on a garbled answer
        return Grade(0.0, unparsed=True)
    return Grade(float(right), unparsed=not given)


def _last_boxed(text: str) -> str:
    """What the last box to be closed holds."""
    content, opened = slice(0), []
    for mark in re.finditer(r"\\boxed\s*\{|\\.|[{}]", text):
        if mark[0] == "{" or mark[0].startswith("\\boxed"):
            opened.append(mark)
        elif mark[0] == "}" and opened and (start := opened.pop())[0] != "{":
            content = slice(start.end(), mark.start())
    return text[content]


def code(item: Item, output: str) -> Grade:
    blocks = FENCE.findall(output)
    program = next((block for block in blocks if "def " in block), blocks[0] if blocks else output)
    if not program.strip():
        return Grade(0.0, unparsed=True)
    result = sandbox.run(f"{item.problem if item.stub else ''}{program}\n\n{item.tests}\n")
    return Grade(float(result == "passed"), timed_out=result == "timed_out")
