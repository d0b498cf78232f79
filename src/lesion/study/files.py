from pathlib import Path

from lesion.core.errors import LesionError
from lesion.core.sizes import show_bytes


def require_file(path: Path, limit: int) -> None:
    try:
        size = path.stat().st_size
    except (OSError, ValueError) as error:
        raise LesionError(
            f"There is no file {path}. Check the path; in a study it is relative to the study file."
        ) from error
    if not path.is_file():
        raise LesionError(f"{path} is not a file. Name a file.")
    if size > limit:
        raise LesionError(
            f"{path} takes {show_bytes(size)}, over the limit of {show_bytes(limit)}. Use a sample of it."
        )


def read_text(path: Path, limit: int) -> str:
    require_file(path, limit)
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LesionError(
            f'{path}, line {line}: this is not UTF-8. Save it as UTF-8 ("CSV UTF-8" in Excel).'
        ) from error
    except OSError as error:
        raise LesionError(f"Cannot read {path}: {error.strerror}.") from error
    if "\0" in text:
        raise LesionError(f"{path} holds NUL characters, so it is UTF-16 or not text. Save it as UTF-8.")
    return text
