"""The study file."""

import json
import os
import re
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, ValidationError

from lesion.core.errors import LesionError, first_line, suggest
from lesion.core.experts import ExpertSet
from lesion.core.text import parse_numbers
from lesion.families.methods import METHODS
from lesion.families.nulls import NULLS
from lesion.families.selector import Selector
from lesion.study.corpus import Corpus, Pass
from lesion.study.files import read_text
from lesion.study.section import ATLAS, EVERY, Draws, Name, Section, Whole

DISCOVER = "discover"
LARGEST_STUDY_FILE = 16 * 2**20
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
Scope = Literal["layer", "tied"]


def _plain(given: Any) -> Any:
    """Paths and NumPy values as a study file would hold them."""
    return json.loads(
        json.dumps(given, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    )


def _one_of(known: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in known:
            raise ValueError(f"{name!r} is not known. {suggest(name, known)}")
        return name

    return AfterValidator(check)


def _numbers(given: Any) -> Any:
    return parse_numbers(given) if isinstance(given, str) else given


def _hypotheses(given: Any) -> Any:
    if isinstance(given, str) and given != DISCOVER:
        raise ValueError(f'give a list of axes and groups, such as ["{given}"], or "{DISCOVER}".')
    return given


Numbers = Annotated[list[Whole], BeforeValidator(_numbers)]
"""A list, or text such as "1,2,5-7"."""


class Families(Section):
    method: Annotated[str, _one_of(METHODS)] = "contrast"
    scope: Scope = "layer"
    size: Annotated[int, Field(strict=True, ge=1)] | None = None
    exclude: Numbers = []
    layers: Annotated[Numbers, Field(min_length=1)] | None = None
    given: Annotated[Any, BeforeValidator(_plain)] = {}
    estimate: Literal["fast", "exact"] = "fast"
    checked_experts: Annotated[int, Field(ge=3, le=10_000)] = 24
    max_experts: Annotated[int, Field(strict=True, ge=1)] | None = None
    budget: Annotated[int, Field(strict=True, ge=1)] | None = None
    least_effect: Annotated[float, Field(gt=0)] = 0.5


class Controls(Section):
    random_draws: Draws | None = None
    items_a_draw: Annotated[int, Field(strict=True, ge=1)] = 3
    critical_screen: bool = True
    critical_nats: Annotated[float, Field(gt=0)] = 1.0
    load_matched: bool | list[str] = True
    load_matched_draws: Draws = 20
    nulls: list[Annotated[str, _one_of(NULLS)]] = []
    shuffled: bool | list[str] = False
    all_axes: bool = False


class Rules(Section):
    selectivity: Annotated[float, Field(gt=0, le=1)] = 1 / 3
    band: Literal["tail", "paper"] = "tail"
    resamples: Annotated[int, Field(ge=200, le=20_000)] = 2000
    floor_margin: Annotated[float, Field(ge=0, lt=1)] = 0.1
    least_changed: Annotated[float, Field(ge=0, le=1)] = 0.05


class Study(Section):
    """A study, with the keys of the study file. Paths are relative to the file, or else to the working folder."""

    model: Annotated[
        Annotated[str, Field(min_length=1)], BeforeValidator(lambda m: os.fspath(m) if isinstance(m, Path) else m)
    ]
    revision: str = "main"
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None, BeforeValidator(lambda d: DTYPES.get(str(d), d))
    ] = None
    engine: Literal["transformers", "vllm"] = "transformers"
    operator: Literal["mask", "zero"] = "mask"
    trust_remote_code: bool = False
    seed: Whole = 2026
    seeds: Annotated[list[Whole], Field(max_length=100)] = []
    hypotheses: Annotated[
        Annotated[list[Name], Field(min_length=1)] | Literal["discover"] | None, BeforeValidator(_hypotheses)
    ] = None
    domains: dict[Name, list[Name]] = {}
    groups: dict[Name, Annotated[list[Name], Field(min_length=1)]] = {}
    atlas: Corpus | None = None
    families: Families = Families()
    controls: Controls = Controls()
    rules: Rules = Rules()
    passes: Annotated[dict[Name, Pass], Field(min_length=1, max_length=100)]
    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    def __init__(self, /, **settings: Any) -> None:
        from lesion.study.coherence import check

        try:
            super().__init__(**settings)
        except ValidationError as invalid:
            faults = sorted(invalid.errors(), key=lambda fault: "unknown key" not in fault["msg"])
            raise LesionError(_described(faults[0])) from None
        self.seeds = list(dict.fromkeys(self.seeds))
        if self.seeds and "seed" not in settings:
            self.seed = self.seeds[0]
        self.seeds = [seed for seed in self.seeds if seed != self.seed]
        named = [axis for corpus in self.corpora.values() for axis in corpus.axes or corpus.data if axis != EVERY]
        self.domains = self.domains or {"all": list(dict.fromkeys(named))}
        if not self.discovers:
            self.hypotheses = list(dict.fromkeys(self.hypotheses or self._default_hypotheses()))
        elif "method" not in self.families.model_fields_set:
            self.families = self.families.model_copy(update={"method": "search"})
        check(self)

    def _default_hypotheses(self) -> list[str]:
        if self.atlas is None and isinstance(self.families.given, dict) and self.families.given:
            return list(self.families.given)
        return [*(axis for name in self.passes for axis in self.axes_of(name)), *self.groups]

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Study":
        text = read_text(Path(path), LARGEST_STUDY_FILE)
        try:
            study = cls(**tomllib.loads(text))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise LesionError(f"{path} is not valid TOML: {first_line(error)}.{_toml_hint(text)}") from error
        except LesionError as error:
            raise LesionError(f"{path}: {error}") from error
        return study.within(Path(path).absolute().parent)

    def within(self, folder: Path) -> "Study":
        self._folder = folder
        return self

    @property
    def folder(self) -> Path:
        return self._folder

    def locate(self, path: str) -> Path:
        return self._folder / os.path.expanduser(path.replace("\\", "/"))

    @property
    def model_location(self) -> str:
        folder = self.locate(self.model)
        return str(folder.resolve()) if os.path.isdir(folder) else self.model

    @property
    def corpora(self) -> dict[str, Corpus]:
        return {ATLAS: self.atlas, **self.passes} if self.atlas else {**self.passes}

    @property
    def tested(self) -> list[str]:
        """The hypotheses that the study names itself."""
        return self.hypotheses if isinstance(self.hypotheses, list) else []

    @property
    def discovers(self) -> bool:
        return self.hypotheses == DISCOVER

    @property
    def searches(self) -> bool:
        return METHODS[self.families.method].searches

    @property
    def targets(self) -> dict[str, list[str]]:
        """The axes of each hypothesis: its own, or its group's."""
        return {name: list(dict.fromkeys(self.groups.get(name, [name]))) for name in self.tested}

    def axes_of(self, name: str) -> list[str]:
        corpus = self.corpora[name]
        in_domains = [axis for axes in self.domains.values() for axis in axes] if EVERY in corpus.data else []
        return list(dict.fromkeys(corpus.axes or [*in_domains, *(axis for axis in corpus.data if axis != EVERY)]))

    def domain_of(self, axis: str) -> list[str]:
        return next(axes for axes in self.domains.values() if axis in axes)

    def passes_with(self, control: bool | list[str]) -> list[str]:
        if isinstance(control, bool):
            return list(self.passes) if control else []
        return [name for name in self.passes if name in control]

    @property
    def further_nulls(self) -> dict[str, list[str]]:
        """The passes that each runs on."""
        asked = {"load_matched": self.controls.load_matched} | dict.fromkeys(self.controls.nulls, True)
        return {name: self.passes_with(control) for name, control in asked.items() if control}

    def selector(self, critical: ExpertSet) -> Selector:
        asked = self.families
        return Selector(asked.method, asked.scope, asked.size, asked.exclude, asked.layers, critical, self.operator)


def _toml_hint(text: str) -> str:
    if "\\" in text:
        return " Write paths with / and not \\."
    return " Use straight quotes." if re.search("[“”‘’]", text) else ""


def _described(fault: Any) -> str:
    where = ".".join(str(part) for part in fault["loc"] if part != EVERY and "[" not in str(part))
    if fault["type"] == "missing":
        return f"`{where}` is missing. Add it; `lesion init` writes a complete study to start from."
    if fault["type"] == "value_error":
        return f"{f'in [{where}], ' if where else ''}{fault['msg'].removeprefix('Value error, ')}"
    return f"`{where}` cannot be {repr(fault['input'])[:80]}. {fault['msg']}."
