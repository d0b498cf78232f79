"""Conversations as OpenAI, ShareGPT and TRL save them."""

from typing import Any

Turn = dict[str, Any]
"""As a chat template takes it: `role`, `content` as text, and whatever else it had, such as `reasoning_content`."""
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"} | {
    role: role for role in ("system", "developer", "user", "assistant", "tool", "function")
}


def as_turns(given: list[Any]) -> list[Turn]:
    """Up to the assistant's last words, since nothing after them bears on a score. Empty if it has none."""
    turns = [_turn(each) for each in given]
    while turns and not (turns[-1]["role"] == "assistant" and turns[-1]["content"].strip()):
        turns.pop()
    return turns


def _turn(given: Any) -> Turn:
    turn = {str(key).lower(): value for key, value in given.items()} if isinstance(given, dict) else {}
    role_key, content_key = ("from", "value") if "from" in turn else ("role", "content")
    if role_key not in turn or not {content_key, "tool_calls"} & set(turn):
        raise ValueError('a turn should be an object such as {"role": "user", "content": "..."}')
    role, content = str(turn.pop(role_key)).strip().lower(), turn.pop(content_key, None)
    if role not in ROLES:
        raise ValueError(f"a turn has the role {role!r}, which is not system, user, assistant or tool")
    others = {key: value for key, value in turn.items() if value is not None}  # Parquet gives every turn every key
    return {"role": ROLES[role], "content": _content(content), **others}


def _content(content: Any) -> str:
    if not isinstance(content, list | dict):
        return "" if content is None else str(content)
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("a turn holds something other than text, such as an image")
    return "".join(part["text"] for part in content)
