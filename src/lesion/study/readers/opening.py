"""A data file as a stream, whether it is plain, compressed or in a zip archive."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from lesion.core.errors import LesionError, first_line
from lesion.core.sizes import show_bytes
from lesion.study.files import require_file

LARGEST_FILE = 16 * 10**9
LONGEST_ROW = 64 * 10**6
STREAM_ERRORS = (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
"""zipfile reports a password or an unknown method as a RuntimeError."""


def _open_zstd(path: Path) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


COMPRESSED: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    """Within its folder or archive."""
    encoding: str = "utf-8"
    member: str | None = None
    """Where `path` is a zip archive."""

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @property
    def plain_name(self) -> str:
        """Without the suffix of its compression."""
        stem, _, suffix = self.name.rpartition(".")
        return stem if f".{suffix.lower()}" in COMPRESSED else self.name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.plain_name).suffix.lower()

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        require_file(self.path, LARGEST_FILE)
        try:
            if self.member:
                with zipfile.ZipFile(self.path) as archive, archive.open(self.member) as stream:
                    yield stream
            else:
                decompress = COMPRESSED.get(self.path.suffix.lower())
                with decompress(self.path) if decompress else self.path.open("rb") as stream:
                    yield stream
        except STREAM_ERRORS as error:
            cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({first_line(error)})"
            raise LesionError(f"Cannot read {self}: {cause}.") from error

    def pieces(self, longest: int, newline: str | None = None) -> Iterator[str]:
        """Its lines, with their endings. A longer one than `longest` comes in pieces."""
        line = 1
        with self.binary() as stream:
            text = io.TextIOWrapper(stream, self.encoding, newline=newline)
            try:
                piece = text.readline(longest).removeprefix("\ufeff")
                while piece:
                    if "\0" in piece:
                        raise LesionError(
                            f"{self} holds NUL characters, so it is UTF-16 or not text. Save it as UTF-8, "
                            'or set encoding = "utf-16-le" in the source.'
                        )
                    yield piece
                    line += piece.endswith(("\n", "\r"))
                    piece = text.readline(longest)
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    line += error.object.count(b"\n", 0, error.start)
                raise LesionError(
                    f'{self}, line {line}: this is not {self.encoding.upper()}. Save it as UTF-8 ("CSV UTF-8" in '
                    'Excel), or name its encoding in the source, as encoding = "cp1252" or "utf-16".'
                ) from error

    def lines(self, newline: str | None = None) -> Iterator[str]:
        for number, line in enumerate(self.pieces(LONGEST_ROW + 1, newline), 1):
            if len(line) > LONGEST_ROW:
                raise LesionError(f"{self}, line {number}: over the limit of {show_bytes(LONGEST_ROW)} a row. Cut it.")
            yield line
