"""Commented study files to start from."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lesion.core.errors import LesionError, suggest
from lesion.core.languages import FLORES, flores_code

PRESETS = ("languages", "capabilities", "paper")
DEFAULT_LANGUAGES = {
    "languages": ["en", "ar", "zh", "es"],
    "capabilities": [],
    "paper": ["en", "es", "fr", "ar", "zh", "ja"],
}
BELEBELE = {"hub": "facebook/belebele", "config": "{flores}"}
HUB: dict[str, dict[str, Any]] = {
    "ntrex": BELEBELE,  # on the Hub, Belebele's passages stand in for both parallel corpora
    "flores200": BELEBELE,
    "belebele": BELEBELE,
    "native": {"hub": "wikimedia/wikipedia", "config": "20231101.{axis}", "split": "train", "scan": 2000},
    "math500": {"hub": "HuggingFaceH4/MATH-500"},
    "gsm8k": {"hub": "openai/gsm8k", "config": "main"},
    "humaneval": {"hub": "openai/openai_humaneval"},
    "mbpp": {"hub": "google-research-datasets/mbpp", "config": "full"},
    "mmlu_pro": {"hub": "TIGER-Lab/MMLU-Pro"},
    "xquad_qa": {"hub": "google/xquad", "config": "xquad.en", "split": "validation"},
    "xstest": {"hub": "Paul/XSTest", "split": "train"},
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
            found = corpus in HUB and (corpus != "native" or axis in FLORES)  # Wikipedia goes by two-letter codes
        if not found and f"{corpus}/{axis}" not in self.missing:
            self.missing.append(f"{corpus}/{axis}")
        return found

    def among(self, corpus: str, axes: Sequence[str]) -> dict[str, str]:
        return {axis: corpus for axis in axes if self.has(corpus, axis)}

    def at(self, corpus: str, axis: str) -> str:
        if self.folder:
            return _toml(f"{self.written_as}/{corpus}/{axis}.jsonl")
        return _toml(HUB[corpus]).replace("{axis}", axis).replace("{flores}", flores_code(axis) or "")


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
    templates = Environment(
        loader=PackageLoader("lesion.study"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["toml"] = _toml
    chosen = list(languages) or DEFAULT_LANGUAGES[preset]
    return templates.get_template(f"{preset}.toml.j2").render(
        model=model, sources=sources, languages=chosen, items=items, given=given
    )
