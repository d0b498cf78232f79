"""Grade a corpus's own answers before the run: where they fail, so would every answer of the model's."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from lesion.core.errors import LesionError
from lesion.core.text import printable
from lesion.metrics import graders, sandbox, values
from lesion.metrics.cases import Case
from lesion.metrics.letters import chosen_letter
from lesion.metrics.programs import program_for
from lesion.metrics.scoring import SANDBOXES
from lesion.study.formats import Item

MOST_FAILING = 0.02
"""Published benchmarks have the odd broken item. It scores 0 under every condition, and adds nothing to an effect."""
MOST_WORDS = 6
"""In a gold answer that a model could be expected to repeat."""


def _code_fault(item: Item) -> str | None:
    if not item.solution.strip():
        return None
    program = program_for(item, item.solution)
    if program is None:
        return "its solution or its tests are not valid Python"
    outcome = sandbox.attempt(program)
    if outcome.result == "timed_out":
        return f"its solution takes over {sandbox.SECONDS} seconds"
    return None if outcome.result == "passed" else f"its solution fails its tests ({outcome.error})"


def _math_fault(item: Item) -> str | None:
    if len(values.WORDS.findall(item.answer.replace("matrix}", ""))) > MOST_WORDS:
        return "its answer is prose, not a value"
    worked = values.boxed(item.solution) or item.answer
    if graders.math(item, f"\\boxed{{{worked}}}").score:
        return None
    if worked == item.answer:
        return f"its answer {item.answer[:40]!r} cannot be read"
    return f"its solution gives {worked[:40]!r}, and its answer is {item.answer[:40]!r}"


def _choice_fault(item: Item) -> str | None:
    letter = None if item.solution in item.options else chosen_letter(item, item.solution)
    return None if letter in (None, item.answer) else f"its solution chooses {letter}, and its answer is {item.answer}"


FAULTS: dict[str, Callable[[Item], str | None]] = {"code": _code_fault, "math": _math_fault, "choice": _choice_fault}


def check_references(cases: Sequence[Case]) -> list[str]:
    """For one axis of one pass. Refuses it, or returns the ids of the few items whose own answers fail."""
    metric, items = cases[0].metric if cases else "", [case.item for case in cases]
    if metric not in FAULTS or (metric == "code" and sandbox.unavailable()):
        return []
    failing: dict[str, str] = {}
    pool = ThreadPoolExecutor(SANDBOXES)
    try:
        each = pool.map if metric == "code" else map
        for done, (item, fault) in enumerate(zip(items, each(FAULTS[metric], items), strict=True), 1):
            if fault:
                failing[item.id] = fault
            if len(failing) > MOST_FAILING * len(items):
                raise LesionError(_refusal(metric, failing, done))
    finally:
        pool.shutdown(cancel_futures=True)
    return list(failing)


def _refusal(metric: str, failing: dict[str, str], done: int) -> str:
    item, fault = next(iter(failing.items()))
    packages = f" The sandbox has only {', '.join(sandbox.PACKAGES)} and the standard library."
    return printable(
        f"the source's own reference answers fail under metric `{metric}` ({len(failing)} of the first {done}), "
        f"so right answers would too. Item {item}: {fault}.{packages if 'ModuleNotFound' in fault else ''} "
        "Mend or remove such items, or use `solution_nll`."
    )
