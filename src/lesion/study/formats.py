"""An item, and the kinds of row that make one."""

import datetime
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from lesion.core.hashing import digest
from lesion.study.readers.rows import Fields, is_blank
from lesion.study.turns import Turn, as_turns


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


@dataclass(frozen=True)
class Cells:
    """A row's cells, by the part that each plays in the item."""

    row: Fields
    columns: Mapping[str, str]
    options: list[str] = field(default_factory=list)
    right: int = 0

    def raw(self, part: str) -> Any:
        return self.row.get(self.columns[part]) if part in self.columns else None

    def __getitem__(self, part: str) -> str:
        return as_text(self.raw(part), self.columns.get(part, part))

    def code(self, part: str) -> str:
        """Python reads CRLF as LF, and a tokenizer does not. Nearly all of MBPP has it."""
        return re.sub(r"\r+\n?", "\n", self[part])

    def nested(self, part: str) -> Any:
        return as_nested(self.raw(part), self.columns.get(part, part))


def as_text(value: Any, column: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"`{column}` should be text, not a {type(value).__name__}")
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        raise ValueError(f"`{column}` holds the date or time {value}, which a spreadsheet may have made of its text")
    text = "" if value is None or value != value else str(value)
    text.encode()  # half a surrogate pair would crash the tokenizer
    return text


def as_nested(value: Any, column: str) -> Any:
    """A list or an object. A table holds it as JSON."""
    if is_blank(value):
        return []
    try:
        nested = json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        nested = None
    if not isinstance(nested, list | dict):
        raise ValueError(f'`{column}` should be JSON, such as ["a", "b"], with double quotes')
    return nested


def _choice(cells: Cells) -> Item:
    solution = cells["completion"].strip() or cells.options[cells.right]
    return Item(cells["prompt"], solution, "\nAnswer: ", cells["context"], ascii_uppercase[cells.right], cells.options)


def _belebele(cells: Cells) -> Item:
    item = _choice(cells)
    if link := cells["link"].strip():  # one passage, in every language
        item.parallel = [digest(["belebele", link])[:16]]
    return item


def _humaneval(cells: Cells) -> Item:
    tests = f"{cells.code('test')}\ncheck({cells['entry_point']})"
    return Item(cells.code("prompt"), cells.code("completion"), tests=tests, stub=True)


def _mbpp(cells: Cells) -> Item:
    checks = "\n".join(cells.nested("tests"))
    setup = "\n".join([*cells.nested("imports"), cells.code("setup")])
    if not checks:
        raise ValueError(f"`{cells.columns['tests']}` is empty")
    problem = f"{cells['prompt']}\nYour code should pass these tests:\n{checks}"
    return Item(problem, cells.code("completion"), "\n\n", tests=f"{setup}\n{checks}")


def _reading(cells: Cells) -> Item:
    answers = cells.nested("answers")
    texts = answers["text"] if isinstance(answers, dict) else answers
    first = texts if isinstance(texts, str) else next(iter(texts), "")  # SQuAD 2 has questions without one
    answer = as_text(first["text"] if isinstance(first, dict) else first, cells.columns["answers"])
    solution = cells["completion"] if "completion" in cells.columns else answer
    return Item(cells["prompt"], solution, "\nAnswer: ", cells["context"], answer)


def _worked(cells: Cells) -> Item:
    return Item(cells["prompt"], cells["completion"], "\n", cells["context"], cells["answer"])


def _answered(cells: Cells) -> Item:
    """GSM8K's answers are worked, and end in `#### 42`."""
    solution = cells["completion" if "completion" in cells.columns else "answer"]
    joint = "\nAnswer: " if "context" in cells.columns else "\n"
    return Item(cells["prompt"], solution, joint, cells["context"], cells["answer"].rpartition("####")[2].strip())


def _instruction(cells: Cells) -> Item:
    asked = "\n\n".join(filter(None, [cells["prompt"], cells["input"]]))
    return Item(asked, cells["completion"], "\n", cells["context"], cells["answer"])


def _pair(cells: Cells) -> Item:
    if isinstance(cells.raw("prompt"), list):  # TRL's conversational pairs
        reply = cells.raw("completion")
        replies = reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}]
        return _conversation(cells.raw("prompt") + replies)
    return Item(cells["prompt"], cells["completion"], passage=cells["context"], answer=cells["answer"])


def _chat(cells: Cells) -> Item:
    system = [{"role": "system", "content": cells["system"]}] if cells["system"].strip() else []
    given = cells.nested("messages")
    if not isinstance(given, list):
        raise ValueError(f"`{cells.columns['messages']}` should be a list of turns")
    item = _conversation(system + given)
    item.answer = cells["answer"]
    return item


def _conversation(given: list[Any]) -> Item:
    messages = as_turns(given)
    texts = [as_text(turn["content"], "content") for turn in messages] or [""]
    return Item("\n".join(texts[:-1]), texts[-1], "\n" if messages else "", messages=messages)


Columns = dict[str, tuple[str, ...]]
"""For each part of an item, the columns that may hold it. With none, only a column that the study names."""


@dataclass(frozen=True)
class Format:
    name: str
    build: Callable[[Cells], Item]
    needs: Columns
    """A row is empty if the first of these is."""
    takes: Columns = field(default_factory=dict)


ASKED = ("question", "prompt", "problem")
CONTEXT = ("context", "passage", "paragraph", "story", "background", "article", "document", "text")
RIGHT = (
    "answer",
    "answerkey",
    "answer_key",
    "correct_answer",
    "correct_answer_num",
    "answer_index",
    "answer_idx",
    "correct",
    "label",
)
BELEBELE = Format(
    "Belebele",
    _belebele,
    {"context": ("flores_passage",), "prompt": ("question",), "options": (), "answer": ("correct_answer_num",)},
    {"link": ("link",), "completion": ()},
)
CHOICE = Format(
    "multiple choice",
    _choice,
    {"prompt": ASKED, "options": (), "answer": RIGHT},
    {"context": CONTEXT, "completion": ("cot_content",)},
)
PAIR = Format(
    "prompts",
    _pair,
    {"prompt": ("prompt",)},
    {"completion": ("completion",), "answer": ("answer",), "context": CONTEXT},
)
TEXT = Format(
    "plain text", lambda cells: Item(cells["text"], answer=cells["answer"]), {"text": ("text",)}, {"answer": ()}
)
CHAT = Format(
    "conversations",
    _chat,
    {"messages": ("messages", "conversations", "conversation")},
    {"system": ("system", "system_prompt"), "answer": ("answer",)},
)
FORMATS = [
    BELEBELE,
    CHOICE,
    Format(
        "HumanEval",
        _humaneval,
        {
            "prompt": ("prompt",),
            "completion": ("canonical_solution",),
            "test": ("test",),
            "entry_point": ("entry_point",),
        },
    ),
    Format(
        "MBPP",
        _mbpp,
        {"prompt": ("text", "prompt"), "completion": ("code",), "tests": ("test_list",)},
        {"setup": ("test_setup_code",), "imports": ("test_imports",)},
    ),
    Format(
        "questions on a passage",
        _reading,
        {"context": CONTEXT, "prompt": ("question",), "answers": ("answers",)},
        {"completion": ()},
    ),
    Format(
        "worked problems",
        _worked,
        {"prompt": ("problem",), "completion": ("solution",)},
        {"answer": ("answer",), "context": CONTEXT},
    ),
    Format(
        "prompts and completions",
        _pair,
        {"prompt": ("prompt",), "completion": ("completion",)},
        {"answer": ("answer",), "context": CONTEXT},
    ),
    Format(
        "questions and answers",
        _answered,
        {"prompt": ("question",), "answer": ("answer",)},
        {"completion": ("solution", "completion"), "context": CONTEXT},
    ),
    TEXT,
    CHAT,
    PAIR,
    Format("questions and answers", _answered, {"prompt": ("problem",), "answer": ("answer",)}, {"context": CONTEXT}),
    Format(
        "worked problems",
        _worked,
        {"prompt": ("question", "problem"), "completion": ("solution", "completion", "response")},
        {"context": CONTEXT},
    ),
    Format(
        "instructions",
        _instruction,
        {"prompt": ("instruction",), "completion": ("output", "response", "completion")},
        {"input": ("input",), "context": CONTEXT, "answer": ("answer",)},
    ),
    Format(
        "prompts and completions",
        _pair,
        {"prompt": ("text",), "completion": ()},
        {"answer": ("answer",), "context": ()},
    ),
]
"""The first that a source's columns fit is taken."""
