"""Reading sources and drawing from them, with no model."""

from architectures import byte_tokenizer
from studies import write_rows

import lesion
from lesion.items.pools import read_pools
from lesion.items.sampling import draw_samples
from lesion.study.items import read_pool
from lesion.study.source import Source


def read(path, /, **keys):
    study = lesion.Study.model_construct().within(path.parent)
    return read_pool(study, Source(**{"path": path.name} | keys))


def problems(path, /, **keys):
    return [item.problem for item in read(path, **keys).items]


def read_rows(folder, rows, **keys):
    write_rows(folder / "rows.jsonl", rows)
    return read(folder / "rows.jsonl", **keys)


def study_of(folder, data, axes=("en", "de"), atlas=None, test=None, **settings):
    """The atlas and one pass, `test`, read the same data unless told otherwise."""
    return lesion.Study(
        model="model",
        domains={"language": list(axes)},
        atlas={"data": data, "items": 8} | (atlas or {}),
        passes={"test": {"data": data, "items": 12} | (test or {})},
        **settings,
    ).within(folder)


def draw(study, **keys):
    return draw_samples(study, read_pools(study), byte_tokenizer(), None, **keys)


def texts(sample):
    return [case.item.text for case in sample.cases]
