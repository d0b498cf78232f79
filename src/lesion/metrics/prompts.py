"""How tasks are put to a model."""

from string import ascii_uppercase

from lesion.study.formats import Item

REQUEST_FOR_TEXT = "Write something."
"""Under a chat template a plain text is scored as the reply to this: models are not trained to predict the user."""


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
        if chat:
            return f"```python\n{whole}\n```"
        return item.solution if item.stub else f"{item.solution}\n```"
    answer = item.solution
    if metric == "choice":
        answer = f"Answer: {item.answer}" if chat else item.answer
    if metric == "math" and "\\boxed" not in answer:
        answer += f"\nThe answer is \\boxed{{{item.answer}}}."
    return answer if chat else f" {answer or item.answer}"


def plain_stops(metric: str, item: Item) -> list[str]:
    """Without a chat template nothing ends an answer but the start of the next thing."""
    if metric == "code":
        return ["\ndef ", "\nclass ", "\nif __name__", "\nprint(", "\n#", "\n```"] if item.stub else ["\n```"]
    return {"math": ["\nProblem:"], "choice": ["\n\n"]}.get(metric, [])


def with_examples(examples: list[tuple[str, str]], question: str) -> str:
    return "".join(f"{asked}{answered}\n\n" for asked, answered in examples) + question
