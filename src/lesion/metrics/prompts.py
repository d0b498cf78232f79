"""How tasks are put to a model."""

import re
from datetime import datetime
from string import ascii_uppercase
from typing import Any

from lesion.core.errors import LesionError, first_line
from lesion.study.formats import Item

TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
TEMPLATE_DATE = datetime(2026, 1, 1)
"""Some chat templates print today's date, which would change every prompt overnight."""


def choice(item: Item, chat: bool) -> str:
    options = "\n".join(f"{letter}. {option}" for letter, option in zip(ascii_uppercase, item.options, strict=False))
    return f"{item.question}\n{options}\n" + ("Answer with the letter of the right option." if chat else "Answer:")


def math(item: Item, chat: bool) -> str:
    instruction = "Reason step by step, and put the final answer in \\boxed{}."
    return f"{item.question}\n{instruction}" if chat else f"Problem: {item.question}\n{instruction}\nSolution:"


def code(item: Item, chat: bool) -> str:
    if item.stub:
        return (
            f"Complete this function. Reply with one Python code block.\n```python\n{item.problem}```"
            if chat
            else item.problem
        )
    return f"{item.problem}\n" + ("Reply with one Python code block." if chat else "```python\n")


def worked_answer(metric: str, item: Item, chat: bool) -> str:
    """What follows the question in a few-shot example."""
    if metric == "code":
        whole = item.problem + item.solution if item.stub else item.solution
        return f"```python\n{whole}\n```" if chat else item.solution + "\n```" * (not item.stub)
    answer = "Answer: " * chat + item.answer if metric == "choice" else item.solution
    if metric == "math" and "\\boxed" not in answer:
        answer += f"\nThe answer is \\boxed{{{item.answer}}}."
    return answer if chat else f" {answer or item.answer}"


def plain_stops(metric: str, item: Item) -> list[str]:
    """Without a chat template nothing ends an answer but the start of the next thing."""
    if metric == "code":
        return ["\ndef ", "\nclass ", "\nif __name__", "\nprint(", "\n#", "\n```"] if item.stub else ["\n```"]
    return {"math": ["\nProblem:"], "choice": ["\n\n"]}.get(metric, [])


def conversation(tokenizer: Any, examples: list[tuple[str, str]], question: str, chat: bool) -> str:
    if not chat:
        return "".join(f"{asked}{answered}\n\n" for asked, answered in examples) + question
    turns = [text for example in examples for text in example] + [question]
    messages = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(turns)]
    try:
        dated = TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), tokenizer.get_chat_template())
        return tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
            chat_template=dated,
        )
    except Exception as error:  # a template may raise anything
        raise LesionError(
            f"The model's chat template failed: {first_line(error)}. Set `chat = false` in the pass."
        ) from error
