"""JSON Lines, and JSON files that hold one list."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from lesion.core.errors import LesionError, first_line
from lesion.study.readers.opening import DataFile
from lesion.study.readers.rows import Row, column_name, named

LARGEST_PARSED_WHOLE = 16 * 10**6
PIECE, DEEPEST = 2**16, 900
FIX = "A .jsonl file holds one object on each line, and a .json file one list."
ITEM_KEYS = {"text", "messages", "conversations", "prompt", "question", "problem"}
"""An object with one of these is an item itself, and no wrapper of a list."""


def lines(file: DataFile) -> Iterator[Row]:
    label = str(file)
    for number, line in enumerate(file.lines(), 1):
        if not line.isspace():
            yield named(label, number, _parse(file, line, number - 1))


def document(file: DataFile) -> Iterator[Row]:
    pieces, head, size = file.pieces(PIECE), [], 0
    for piece in pieces:
        head.append(piece)
        if (size := size + len(piece)) > LARGEST_PARSED_WHOLE:
            break
    text = "".join(head)
    if not text.strip():
        return
    if _is_json_lines(file, text):  # as C4 and Spark name them
        yield from lines(file)
        return
    is_whole = size <= LARGEST_PARSED_WHOLE
    records = _records(file, _parse(file, text, 0)) if is_whole else _streamed(file, chain(head, pieces))
    label = str(file)
    for number, record in enumerate(records, 1):
        yield named(label, number, record)


def _too_deep(file: DataFile, line: int) -> LesionError:
    return LesionError(f"{file}, line {line}: nested too deeply, or a number is too long.")


def _parse(file: DataFile, text: str, lines_before: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise LesionError(f"{file}, line {lines_before + error.lineno}: not valid JSON ({error.msg}). {FIX}") from error
    except (RecursionError, ValueError) as error:
        raise _too_deep(file, lines_before + 1) from error


def _is_json_lines(file: DataFile, text: str) -> bool:
    text = text.strip()
    try:
        first, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError:
        return False
    except (RecursionError, ValueError) as error:
        raise _too_deep(file, 1) from error
    return isinstance(first, dict) and "\n" not in text[:end] and text[end:].lstrip(" \t").startswith("\n")


def _not_one_list(file: DataFile) -> LesionError:
    return LesionError(f'{file} should hold one list of items. From pandas, save it with orient="records".')


def _records(file: DataFile, parsed: Any) -> list[Any]:
    if isinstance(parsed, list):
        return parsed
    if not isinstance(parsed, dict):
        raise _not_one_list(file)
    lists = [value for value in parsed.values() if isinstance(value, list)]
    if len(lists) == 1 and lists[0] and isinstance(lists[0][0], dict) and not {"role", "from"} & set(lists[0][0]):
        return lists[0]
    own = [value for key, value in parsed.items() if column_name(key) in ITEM_KEYS]
    if any(
        isinstance(value, str) or (value and isinstance(value, list) and isinstance(value[0], dict)) for value in own
    ):
        return [parsed]
    if len(lists) != 1:
        raise _not_one_list(file)
    return lists[0]


def _streamed(file: DataFile, pieces: Iterable[str]) -> Iterator[Any]:
    import ijson

    events = ijson.basic_parse(ijson.from_iter(piece.encode() for piece in pieces), use_float=True)
    builder, lists, depth, list_depth = ijson.ObjectBuilder(), 0, 0, None
    try:
        for event, value in events:
            if event in ("end_array", "end_map"):
                depth -= 1
            opens = event in ("start_array", "start_map")
            if list_depth is None and event == "start_array" and depth <= 1:
                lists, list_depth = lists + 1, depth
            elif depth == list_depth:
                list_depth = None
            elif list_depth is not None:
                builder.event(event, value)
                if depth == list_depth + 1 and not opens:
                    yield builder.value
                    builder = ijson.ObjectBuilder()
            if opens:
                depth += 1
            if depth > DEEPEST:
                raise LesionError(f"{file} is nested too deeply.")
    except (ijson.JSONError, UnicodeError) as error:
        raise LesionError(f"{file} is not valid JSON ({first_line(error)}). {FIX}") from error
    if lists != 1:
        raise _not_one_list(file)
