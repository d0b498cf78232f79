"""An engine that computes nothing twice. It serves only what the same request would give again, to the last bit.

In half precision a score moves with its batch, so the unit is one whole batch under one condition, never an item.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from lesion.core.attribution import Attribution
from lesion.core.conditions import BASELINE, Condition, Mosaic
from lesion.core.requests import Completion, Floats, Prompt, Traffic
from lesion.core.routed import Routed
from lesion.engines.hf.listening import Heard, Text, listening
from lesion.engines.protocol import Advance, Engine, Job, Setup
from lesion.store.cache import Cache

MOST_HELD = 2**28
"""Bytes of remembered scores that wait for the engine to give the rest of their jobs."""

Arrays = Mapping[str, NDArray[Any]]


@dataclass
class Usage:
    """In token passes."""

    served: int = 0
    computed: int = 0


@dataclass(frozen=True)
class Lookup:
    job: Job
    keys: list[str | None]
    """For each condition. None for one that is never kept."""
    rows: list[Floats | None]

    @property
    def missing(self) -> list[int]:
        return [index for index, row in enumerate(self.rows) if row is None]


@dataclass
class CachedEngine:
    engine: Engine
    cache: Cache
    fingerprint: Callable[[str], str]
    """For a method of the engine, the hash of all that decides its answer besides the arguments."""
    tested: Set[str] = frozenset()
    """Names of conditions that are neither served nor kept."""
    usage: Usage = field(default_factory=Usage)
    setup: Setup = field(init=False)
    can_generate: bool = field(init=False)

    def __post_init__(self) -> None:
        self.setup, self.can_generate = self.engine.setup, self.engine.can_generate

    def testing(self, names: Set[str]) -> "CachedEngine":
        """A registration would mean little if the scores under test could predate it."""
        return replace(self, tested=names)

    def score(self, jobs: Sequence[Job], advance: Advance) -> Iterator[Floats]:
        # The engine gets many jobs at once, so that a streamed model reads each layer once for all of them.
        waiting: list[Lookup] = []
        held = 0
        for job in jobs:
            waiting.append(self._look_up(job))
            held += sum(row.nbytes for row in waiting[-1].rows if row is not None)
            if held > MOST_HELD:
                yield from self._complete(waiting, advance)
                waiting, held = [], 0
        yield from self._complete(waiting, advance)

    def observe(self, texts: Sequence[Sequence[int]], advance: Advance, condition: Condition = BASELINE) -> Traffic:
        return self.observe_closely(texts, [], advance, condition)[0]

    def observe_closely(
        self, texts: Sequence[Sequence[int]], watched: Sequence[Text], advance: Advance, condition: Condition = BASELINE
    ) -> tuple[Traffic, Routed | None]:
        """Also where each token of some of the texts was routed, if the engine shows that."""

        def compute() -> Arrays:
            with listening(self.engine, watched) if watched else nullcontext(Heard()) as heard:
                traffic = self.engine.observe(texts, advance, condition)
            found = vars(traffic) | (vars(heard.routed) if heard.routed else {})
            return {name: values for name, values in found.items() if values is not None}

        key = self._key("observe", texts, watched, _edits(condition))
        seen = self._whole(key, compute, sum(map(len, texts)), advance)
        traffic = Traffic(seen["counts"], seen["mass"], seen["peak"], seen.get("saliency"))
        return traffic, Routed(seen["experts"], seen["weights"]) if "experts" in seen else None

    def attribute(self, texts: Sequence[Sequence[int]], asked: Attribution, advance: Advance) -> Floats:
        def compute() -> Arrays:
            return {"effect": self.engine.attribute(texts, asked, advance)}

        return self._whole(self._key("attribute", texts, vars(asked)), compute, sum(map(len, texts)), advance)["effect"]

    def generate(self, prompts: Sequence[Prompt], conditions: Sequence[Condition]) -> list[list[Completion]]:
        """All the conditions are rows of one batch and round together, so all are served or none."""
        cost = len(conditions) * sum(len(prompt.tokens) + prompt.max_new_tokens for prompt in prompts)
        if any(each.name in self.tested for each in conditions):
            self.usage.computed += cost
            return self.engine.generate(prompts, conditions)

        def compute() -> Arrays:
            written = json.dumps(self.engine.generate(prompts, conditions), default=vars)
            return {"json": np.frombuffer(written.encode(), np.uint8)}

        key = self._key("generate", [vars(prompt) for prompt in prompts], [_edits(each) for each in conditions])
        replies = json.loads(self._whole(key, compute, cost, lambda _: None)["json"].tobytes())
        return [[Completion(**reply) for reply in of_condition] for of_condition in replies]

    def close(self) -> None:
        self.engine.close()

    def _look_up(self, job: Job) -> Lookup:
        edits = [_edits(each) for each in job.conditions]
        # Which texts a pruned condition keeps in its batch can depend on the other conditions.
        batch = self._key("score", [vars(span) for span in job.spans], edits if job.prune else None)
        keys = [
            None if each.name in self.tested else _hash(batch, edit)
            for each, edit in zip(job.conditions, edits, strict=True)
        ]
        rows = [found["nll"] if key and (found := self._get(key)) else None for key in keys]
        if job.prune and any(row is None for row in rows):
            return Lookup(job, keys, [None] * len(rows))
        return Lookup(job, keys, rows)

    def _complete(self, lookups: Sequence[Lookup], advance: Advance) -> Iterator[Floats]:
        jobs = [
            replace(each.job, conditions=[each.job.conditions[index] for index in each.missing])
            for each in lookups
            if each.missing
        ]
        computed = self.engine.score(jobs, advance)
        for lookup in lookups:
            rows = {index: row for index, row in enumerate(lookup.rows) if row is not None}
            tokens = sum(len(span.tokens) - 1 for span in lookup.job.spans)
            self.usage.served += tokens * len(rows)
            advance(tokens * len(rows))
            if missing := lookup.missing:
                self.usage.computed += tokens * len(missing)
                for index, row in zip(missing, next(computed), strict=True):
                    rows[index] = row
                    if key := lookup.keys[index]:
                        self._put(key, {"nll": row})
            yield np.stack([rows[index] for index in sorted(rows)])
        next(computed, None)  # let the engine finish its call

    def _whole(self, key: str, compute: Callable[[], Arrays], cost: int, advance: Advance) -> Arrays:
        if arrays := self._get(key):
            self.usage.served += cost
            advance(cost)
            return arrays
        self.usage.computed += cost
        self._put(key, arrays := compute())
        return arrays

    def _key(self, method: str, *arguments: object) -> str:
        return _hash(method, self.fingerprint(method), *arguments)

    def _get(self, key: str) -> Arrays | None:
        contents = self.cache.get(key)
        return None if contents is None else safetensors.numpy.load(contents)

    def _put(self, key: str, arrays: Arrays) -> None:
        if all(np.isfinite(values).all() for values in arrays.values()):  # a passing fault must not be made to last
            self.cache.put(key, safetensors.numpy.save({name: each.copy() for name, each in arrays.items()}))


def _edits(condition: Condition | Mosaic) -> list[object]:
    """What a condition does, whatever it is called."""
    if isinstance(condition, Mosaic):
        return ["mosaic", *map(_edits, condition.folds)]
    return [(layer, edit) for layer in sorted(condition.experts) if (edit := condition.at(layer))]


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=lambda numbers: numbers.tolist()).encode()).hexdigest()
