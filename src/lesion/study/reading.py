"""Which column plays which part in a source's items. A column that the study names always wins."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from lesion.core.errors import LesionError, first_line, suggest
from lesion.study.choices import Choice, find_numbering, option_columns
from lesion.study.formats import CHAT, CHOICE, CONTEXT, FORMATS, PAIR, TEXT, Cells, Format, Item
from lesion.study.readers.rows import Row, column_name
from lesion.study.source import Source

NAMED_PARTS = ("text", "prompt", "completion", "answer", "context", "messages")
ALSO_NAMES = ("article", "document")
"""These hold a passage in some sources, and its title or id in others."""
SHORTEST_PASSAGE = 100


@dataclass(frozen=True)
class Reading:
    format: Format
    columns: dict[str, str]
    """By part."""
    options: list[str]

    @property
    def essential(self) -> str:
        """A row without this column's cell is empty."""
        return self.columns[next(iter(self.format.needs))]

    @property
    def used(self) -> list[str]:
        return [*self.columns.values(), *self.options]

    def items(self, source: Source, rows: list[Row]) -> list[Item]:
        choices, numbering = [], None
        if self.options:
            for row in rows:
                with _blaming(row):
                    choices.append(Choice.of(row, self.options, self.columns["answer"]))
            numbering = find_numbering(source.label, choices, self.options, source.answers_from)
        items = []
        for index, row in enumerate(rows):
            with _blaming(row):
                if numbering is None:
                    cells = Cells(row.fields, self.columns)
                else:
                    cells = Cells(row.fields, self.columns, choices[index].options, choices[index].right(numbering))
                items.append(self.format.build(cells))
            items[-1].row = row.fields
        return items

    def described(self) -> str:
        parts = {part: [column] for part, column in self.columns.items()} | {"options": self.options}
        shown = [
            listed(columns) if columns == [part] else f"{listed(columns)} as {part}"
            for part, columns in parts.items()
            if columns
        ]
        return f"Read as {self.format.name}: {'; '.join(shown)}."


def listed(columns: list[str], most: int = 20) -> str:
    more = f" and {len(columns) - most} more" if len(columns) > most else ""
    return ", ".join(f"`{column}`" if column else "one without a name" for column in columns[:most]) + more


@contextmanager
def _blaming(row: Row) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"there is no {error}" if isinstance(error, KeyError) else first_line(error)
        raise LesionError(f"{row.place}: {cause}. Mend or remove the row.") from error


def is_header(source: Source, columns: Collection[str]) -> bool:
    """Enough to tell a header from a title. Other named columns are checked later, with a better message."""
    named = _named(source)
    if not set(named.values()) <= set(columns):
        return False
    return any(_fit(each, source, columns, [name for name in CONTEXT if name in columns]) for each in _formats(named))


def choose_reading(source: Source, columns: list[str], first_rows: list[Row]) -> Reading:
    for column in map(column_name, source.named_columns):
        if column not in columns:
            raise LesionError(f"{source.label} has no column {column!r}. {suggest(column, columns)}")
    passages = [name for name in CONTEXT if name in columns and _holds_passages(name, first_rows)]
    for format in _formats(_named(source)):
        if reading := _fit(format, source, columns, passages):
            rivals = [name for name in passages if name in format.takes.get("context", ()) and name not in reading.used]
            if rivals and "context" in reading.columns and not source.context:
                raise LesionError(
                    f"{source.label} has both `{reading.columns['context']}` and `{rivals[0]}`. Say which goes before "
                    f'the question, as context = "{rivals[0]}" in the source, or set context = false.'
                )
            return reading
    raise LesionError(
        f"{source.label} has the columns {', '.join(columns[:12])}, and none that lesion knows. Call one `text`, or "
        'name it in the study: { path = "...", text = "my_column" }. For questions, name the `prompt`, and the '
        "`completion` or the `options` and `answer`."
    )


def _named(source: Source) -> dict[str, str]:
    return {part: column_name(column) for part in NAMED_PARTS if (column := getattr(source, part))}


def _formats(named: dict[str, str]) -> list[Format]:
    """Whoever names the prompt has said what the item is, so no benchmark's form is put around it."""
    for part, formats in (("messages", [CHAT]), ("text", [TEXT]), ("prompt", [CHOICE, PAIR])):
        if part in named:
            return formats
    return FORMATS


def _fit(format: Format, source: Source, columns: Collection[str], passages: list[str]) -> Reading | None:
    named, parts = _named(source), format.needs | format.takes
    options = [column_name(name) for name in source.options or ()]
    if not set(named) <= set(parts) or (options and "options" not in parts):
        return None
    if "options" in parts and not options and "prompt" not in named:
        options = option_columns([name for name in columns if name not in named.values()])
    taken = {*named.values(), *options, *map(column_name, source.where)}
    chosen = {}
    for part, usual in parts.items():
        if part == "context" and (source.context is False or "prompt" in named):
            usual = ()
        elif part == "context" and usual == CONTEXT:
            usual = tuple(passages)
        free = (name for name in usual if name in columns and (name not in taken or part == "answer"))
        if column := named.get(part) or next(free, None):
            chosen[part] = column
        elif part in format.needs and not (part == "options" and options):
            return None
    return Reading(format, chosen, options)


def _holds_passages(column: str, rows: list[Row]) -> bool:
    cells = [(str(row.fields.get(column) or ""), row.fields) for row in rows]
    if column in ALSO_NAMES:
        return any(len(cell) >= SHORTEST_PASSAGE for cell, _ in cells)
    if column == "text":  # often the whole item again, which would give the answer away
        return 2 * sum(_is_whole_item(cell, fields) for cell, fields in cells) <= len(cells)
    return True


def _is_whole_item(text: str, fields: dict[str, object]) -> bool:
    asked = next((fields[name] for name in ("question", "problem", "prompt", "instruction") if name in fields), "")
    return str(asked).strip() in text
