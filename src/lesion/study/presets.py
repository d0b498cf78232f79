"""Commented study files to start from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lesion.core.errors import LesionError, suggest
from lesion.core.languages import flores_code
from lesion.study import catalog
from lesion.study.readers import json_rows
from lesion.study.readers.opening import DataFile

PRESETS = ("languages", "capabilities", "paper")
DEFAULT_LANGUAGES = {
    "languages": ["en", "ar", "zh", "es"],
    "capabilities": [],
    "paper": ["en", "es", "fr", "ar", "zh", "ja"],
}


@dataclass
class Sources:
    """Where the template's corpora are: on the Hub, or in a folder of `<corpus>/<axis>.jsonl`."""

    folder: Path | None
    written_as: str
    missing: list[str] = field(default_factory=list)

    def has(self, corpus: str, axis: str) -> bool:
        if self.folder:
            found = (self.folder / corpus / f"{axis}.jsonl").is_file()
        else:
            found = catalog.on_hub(corpus, axis) is not None
        if not found and f"{corpus}/{axis}" not in self.missing:
            self.missing.append(f"{corpus}/{axis}")
        return found

    def among(self, corpus: str, axes: Sequence[str]) -> dict[str, str]:
        return {axis: corpus for axis in axes if self.has(corpus, axis)}

    def for_atlas(self, languages: Sequence[str]) -> dict[str, str]:
        """One corpus for all languages, or their families would differ by genre too. At best, no pass tests it."""
        if self.folder:
            return self.among("ntrex", languages)
        whole = (each for each in ("ntrex", "native") if all(catalog.on_hub(each, axis) for axis in languages))
        return dict.fromkeys(languages, next(whole, "belebele"))

    def in_sentences(self, corpora: dict[str, str]) -> list[str]:
        """The axes whose items are single sentences, so that the atlas needs more of them."""
        return [axis for axis, corpus in corpora.items() if corpus == "ntrex" and not self.folder]

    def at(self, corpus: str, axis: str) -> str:
        where = catalog.ROWS.get(corpus, {})
        if not self.folder:
            return _toml((catalog.on_hub(corpus, axis) or {}) | ({"where": where} if where else {}))
        path = f"{self.written_as}/{corpus}/{axis}.jsonl"
        if where and set(where) <= _columns(self.folder / corpus / f"{axis}.jsonl"):
            return _toml({"path": path, "where": where})
        return _toml(path)


def _columns(path: Path) -> set[str]:
    first = next(json_rows.lines(DataFile(path, path.name)), None) if path.is_file() else None
    return set(first.fields if first else ())


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)


def render(
    preset: str,
    model: str,
    sources: Sources,
    languages: Sequence[str] = (),
    items: int | None = None,
    given: str | None = None,
) -> str:
    if preset not in PRESETS:
        raise LesionError(f"There is no preset {preset!r}. {suggest(preset, PRESETS)}")
    if sources.folder and not sources.folder.is_dir():
        raise LesionError(f"There is no folder {sources.folder}. It should hold <corpus>/<axis>.jsonl files.")
    for language in languages:
        if not flores_code(language):
            raise LesionError(
                f"{language!r} is not a language code that lesion knows. Use a FLORES code, such as swh_Latn."
            )
        if not sources.folder and not catalog.on_hub("belebele", language):
            raise LesionError(
                f"Belebele, which the presets test on, has no {language}. Leave it out, or give your own text with "
                "--data."
            )
    templates = Environment(
        loader=PackageLoader("lesion.study"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["toml"] = _toml
    chosen = list(languages) or DEFAULT_LANGUAGES[preset]
    return templates.get_template(f"{preset}.toml.j2").render(
        model=model, sources=sources, languages=chosen, items=items, given=given
    )
