"""Silence transformers for a while, and leave its settings as they were found."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock

from transformers.utils import logging

# The settings belong to the process, and a streamed model reads in a second thread: the last to leave restores them.
_lock = Lock()
_restore = ExitStack()
_inside = 0


@contextmanager
def quiet() -> Iterator[None]:
    global _inside
    with _lock:
        if not _inside:
            library = logging.get_logger()
            _restore.callback(library.setLevel, library.level)
            library.setLevel(logging.ERROR)
            # `disable_progress_bar` would also wipe the user's settings for the Hub's download bars.
            hook = logging.set_tqdm_hook(lambda _, args, kwargs: logging.EmptyTqdm(*args, **kwargs))
            _restore.callback(logging.set_tqdm_hook, hook)
        _inside += 1
    try:
        yield
    finally:
        with _lock:
            _inside -= 1
            if not _inside:
                _restore.close()
