"""Rows of the known benchmarks, and of plain corpora, as items."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any, TypedDict

Fields = dict[str, Any]


class Turn(TypedDict):
    role: str
    """`system`, `user`, `assistant` or `tool`."""
    content: str


@dataclass
class Item:
    """One row of a source. `row` holds its columns, under lower-case names."""

    problem: str
    """A plain text, or what is asked."""
    solution: str = ""
    joint: str = ""
    """What stands between the two when they are read as one text."""
    passage: str = ""
    answer: str = ""
    options: list[str] = field(default_factory=list)
    tests: str = ""
    stub: bool = False
    """The problem is the beginning of a program."""
    id: str = ""
    group: str = ""
    row: Fields = field(default_factory=dict)
    messages: list[Turn] = field(default_factory=list)
    """A conversation that ends with the assistant. `solution` is then its last turn, and `problem` all the others."""
    parallel: list[str] = field(default_factory=list)
    """Marks that it shares with its translations."""

    @property
    def question(self) -> str:
        return f"{self.passage}\n\n{self.problem}" if self.passage else self.problem

    @property
    def text(self) -> str:
        return self.passage if self.options and self.passage else self.question + self.joint + self.solution


def _cell(row: Fields, name: str) -> str:
    value = row.get(name)
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"`{name}` should be text, not a {type(value).__name__}")
    text = "" if value is None or value != value else str(value)
    text.encode()  # half a surrogate pair would crash the tokenizer
    return text


def _nested(row: Fields, name: str, kind: type) -> Any:
    value = json.loads(row[name]) if isinstance(row.get(name), str) else row.get(name)
    if not isinstance(value, kind) or not value:
        raise ValueError(f"`{name}` should be a JSON {kind.__name__} that is not empty")
    return value


def _choice(row: Fields, options: list[str], right: int, passage: str = "") -> Item:
    if not 0 <= right < len(options) or not 2 <= len(options) <= len(ascii_uppercase):
        raise ValueError(f"the answer is not one of its {len(options)} options, of which there may be 2 to 26")
    solution = _cell(row, "cot_content").strip() or options[right]
    return Item(_cell(row, "question"), solution, "\nAnswer: ", passage, ascii_uppercase[right], options)


def _belebele(row: Fields) -> Item:
    options = [_cell(row, f"mc_answer{number}") for number in (1, 2, 3, 4)]
    return _choice(row, options, int(float(_cell(row, "correct_answer_num"))) - 1, _cell(row, "flores_passage"))


def _mmlu(row: Fields) -> Item:
    options = [str(option) for option in _nested(row, "options" if "options" in row else "choices", list)]
    answer = _cell(row, "answer").strip().upper()
    return _choice(
        row, options, ascii_uppercase.index(answer) if answer.isalpha() and len(answer) == 1 else int(answer)
    )


def _humaneval(row: Fields) -> Item:
    tests = f"{_cell(row, 'test')}\ncheck({_cell(row, 'entry_point')})"
    return Item(_cell(row, "prompt"), _cell(row, "canonical_solution"), tests=tests, stub=True)


def _mbpp(row: Fields) -> Item:
    checks = "\n".join(_nested(row, "test_list", list))
    problem = f"{_cell(row, 'text')}\nYour code should pass these tests:\n{checks}"
    return Item(problem, _cell(row, "code"), "\n\n", tests=f"{_cell(row, 'test_setup_code')}\n{checks}")


def _reading(row: Fields) -> Item:
    answer = str(_nested(row, "answers", dict)["text"][0])
    return Item(_cell(row, "question"), answer, "\nAnswer: ", _cell(row, "context"), answer)


def _worked(row: Fields) -> Item:
    return Item(_cell(row, "problem"), _cell(row, "solution"), "\n", answer=_cell(row, "answer"))


def _gsm8k(row: Fields) -> Item:
    worked = _cell(row, "answer")
    return Item(_cell(row, "question"), worked, "\n", answer=worked.rpartition("####")[2].strip())


def _pair(row: Fields) -> Item:
    return Item(_cell(row, "prompt"), _cell(row, "completion"), answer=_cell(row, "answer"))


FORMATS: dict[tuple[str, ...], Callable[[Fields], Item]] = {
    ("flores_passage", "question", "mc_answer1", "correct_answer_num"): _belebele,
    ("question", "options", "answer"): _mmlu,
    ("question", "choices", "answer"): _mmlu,
    ("prompt", "canonical_solution", "test", "entry_point"): _humaneval,
    ("text", "code", "test_list"): _mbpp,
    ("context", "question", "answers"): _reading,
    ("problem", "solution"): _worked,
    ("prompt", "completion"): _pair,
    ("question", "answer"): _gsm8k,
    ("text",): lambda row: Item(_cell(row, "text")),
    ("prompt",): _pair,
}


def format_of(columns: Collection[str]) -> tuple[str, ...] | None:
    return next((needed for needed in FORMATS if all(name in columns for name in needed)), None)
