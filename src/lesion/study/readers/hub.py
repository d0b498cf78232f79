"""A Hub data set as rows: streamed from one commit, and from all over it if it is too large to read whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lesion.core.errors import LesionError, first_line
from lesion.study.readers.rows import IsHeader, Row, named
from lesion.study.source import Source

FEWEST_PARTS = 32
"""Files, or a Parquet file's row groups."""
MOST_CHARACTERS = 512 * 10**6
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Unreachable(LesionError):
    """The Hub gave no answer, so a name may be right or wrong."""


@dataclass
class HubSet:
    source: Source
    commit: str | None
    dataset: Any
    parts: int = 0
    parts_read: int = 0
    parts_cut: int = 0
    are_documents = False

    @property
    def partial(self) -> bool:
        return self.parts_read < self.parts or self.parts_cut > 0

    def first_rows(self, count: int) -> list[Row]:
        with _explained(self.source):
            return [named(self.source.label, number, row) for number, row in enumerate(self.dataset.take(count), 1)]

    def rows(self, _: IsHeader) -> Iterator[Row]:
        label, number = self.source.label, 0
        with _explained(self.source):
            dataset = self.dataset.reshard()
            self.parts, self.parts_read, self.parts_cut = dataset.num_shards, 0, 0
            for part in self._order():
                if self.parts_read >= FEWEST_PARTS and number >= self.source.scan and not self._is_small():
                    return
                self.parts_read += 1
                room = MOST_CHARACTERS // min(self.parts, FEWEST_PARTS)
                for record in dataset.shard(self.parts, part):
                    if room < 0 and not self._is_small():
                        self.parts_cut += 1
                        break
                    number += 1
                    room -= sum(len(str(value)) for value in record.values())
                    yield named(label, number, record)

    def _is_small(self) -> bool:
        """By the size that its card states, if it does."""
        split = (self.dataset.info.splits or {}).get(self.source.split)
        return split is not None and 0 < (split.num_bytes or 0) <= MOST_CHARACTERS // 4

    def _order(self) -> list[int]:
        """However early it is broken off, this order has covered the set evenly."""
        if self.parts <= FEWEST_PARTS or self._is_small():
            return list(range(self.parts))
        return sorted(range(self.parts), key=lambda part: (part + 1) * GOLDEN_RATIO % 1)

    def notes(self) -> list[str]:
        notes = [f"At commit {self.commit[:12]}."] if self.commit else []
        if self.parts_read < self.parts:
            notes.append(f"From {self.parts_read:,} of its {self.parts:,} parts, spread evenly.")
        if self.parts_cut:
            notes.append(f"Only the beginning of {self.parts_cut} long files was read.")
        return notes


def open_hub(source: Source, folder: Path) -> HubSet:
    """`folder` is where the data set lies if it is on this machine."""
    import datasets
    from huggingface_hub import HfApi

    datasets.disable_progress_bars()
    with _explained(source):
        if folder.is_dir():
            location, commit = str(folder), None
        else:
            location = source.hub or ""
            commit = HfApi().dataset_info(location, revision=source.revision, timeout=20).sha
        dataset = datasets.load_dataset(location, source.config, split=source.split, revision=commit, streaming=True)
    return HubSet(source, commit, dataset)


@contextmanager
def _explained(source: Source) -> Iterator[None]:
    try:
        yield
    except LesionError:
        raise
    except Exception as error:  # datasets raises a dozen types for one wrong name
        cause = f"Cannot read data set {source.label} ({first_line(error)})."
        if _is_silence(error):
            raise Unreachable(
                f"{cause} The Hub cannot be reached. Begin the run where it can, since a run resumes without it; "
                "or give a local file as `data`."
            ) from error
        raise LesionError(
            f"{cause} Check its name, config, split and revision. "
            "If it is gated, accept its terms and run `hf auth login`. Or give a local file as `data`."
        ) from error


def _is_silence(error: Exception) -> bool:
    """Whether the network failed, or something other than the Hub's word on the name came back."""
    from huggingface_hub import errors

    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError | errors.GatedRepoError):
        return False
    from_transport = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)  # whichever client it uses
    return from_transport or isinstance(error, ConnectionError | TimeoutError | errors.HfHubHTTPError)
