"""From what a model wrote to a score."""

from dataclasses import dataclass

from lesion.metrics import sandbox, values
from lesion.metrics.letters import chosen_letter
from lesion.metrics.programs import program_for
from lesion.study.formats import Item


@dataclass(frozen=True)
class Grade:
    score: float
    unparsed: bool = False
    timed_out: bool = False


UNPARSED = Grade(0.0, unparsed=True)


def choice(item: Item, output: str) -> Grade:
    letter = chosen_letter(item, output)
    return UNPARSED if letter is None else Grade(float(letter == item.answer))


def math(item: Item, output: str) -> Grade:
    from math_verify.errors import TimeoutException

    # Given the whole text, math-verify takes any expression in it, such as the question's own, for the answer.
    if not (given := values.final_answer(output)):
        return UNPARSED
    try:
        right = values.equal(item.answer, given, item.question)
    except TimeoutException:
        return Grade(0.0, timed_out=True)
    except Exception:  # SymPy can raise anything on a garbled answer
        return UNPARSED
    return UNPARSED if right is None else Grade(float(right))


def code(item: Item, output: str) -> Grade:
    program = program_for(item, output)
    if program is None:
        return UNPARSED
    result = sandbox.run(program)
    return Grade(float(result == "passed"), timed_out=result == "timed_out")
