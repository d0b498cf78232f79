"""The dry run's check of a study's Hub data sets, which reads a few rows of each."""

from lesion.study.readers.hub import Unreachable, open_hub
from lesion.study.reading import choose_reading
from lesion.study.schema import Study

FIRST_ROWS = 8


def check_names(study: Study) -> list[str]:
    """Refuses a wrong name, config, split, revision or column. Returns a sentence if some could not be checked."""
    sources = [corpus.source(axis) for name, corpus in study.corpora.items() for axis in study.axes_of(name)]
    unchecked: dict[str, None] = {}
    for source in {source.model_dump_json(): source for source in sources}.values():
        if source.hub is None:
            continue
        folder = study.locate(source.hub)
        if unchecked and not folder.is_dir():  # one wait for the network is enough
            unchecked[source.hub] = None
            continue
        try:
            rows = open_hub(source, folder).first_rows(FIRST_ROWS)
        except Unreachable:
            unchecked[source.hub] = None
        else:
            choose_reading(source, list(dict.fromkeys(name for row in rows for name in row.fields)), rows)
    if not unchecked:
        return []
    return [f"The Hub could not be reached, so these data sets were not checked: {', '.join(unchecked)}."]
