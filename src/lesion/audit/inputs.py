"""Begin a run folder, or make sure that it was begun for exactly these inputs. The model is not loaded yet."""

import platform
from dataclasses import dataclass
from importlib.metadata import version

import lesion
from lesion.audit.given import given_families
from lesion.audit.probe import can_take_gradients
from lesion.audit.searching import price
from lesion.audit.sources import Request
from lesion.core.errors import LesionError
from lesion.core.progress import Progress
from lesion.core.requests import Span
from lesion.core.text import counted
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs
from lesion.execution.executor import Executor
from lesion.execution.lazy_engine import identify
from lesion.families.methods import METHODS
from lesion.items.roles import mark
from lesion.items.sampling import draw_samples
from lesion.items.stored import Cases, load_cases, save_cases
from lesion.metrics.cases import Case
from lesion.records.run import RunInputs, RunRecord, Summaries
from lesion.store.differences import changed_inputs
from lesion.store.documents import write_record
from lesion.store.folder import RunFolder
from lesion.study.formats import Item
from lesion.study.schema import Study
from lesion.study.section import ATLAS

SURVEY_ITEMS, SURVEY_TOKENS = 16, 256
"""For a study with no atlas."""
USUAL_CONDITIONS = 12
COMPARED_CHARACTERS = 2**15
"""A longer text may have been cut when it was read."""


@dataclass(frozen=True)
class Drawn:
    study: Study
    folder: RunFolder
    cases: Cases
    summaries: Summaries
    failing_references: dict[tuple[str, str], list[str]]


def open_checkpoint(study: Study) -> Checkpoint:
    return Checkpoint(study.model_location, study.revision, study.dtype, study.trust_remote_code)


def begin(executor: Executor, request: Request) -> None:
    study, root = request.study, executor.root
    checkpoint = _same_place(study, root)
    given = given_families(study, checkpoint.routers.layout)
    # A further seed repeats the whole study, from the sampling on.
    seeds = [_draw(request, study, root, checkpoint)]
    for seed in study.seeds:
        repeated = study.model_copy(update={"seed": seed, "seeds": []})
        seeds.append(_draw(request, repeated, root.replicate(seed), checkpoint))
    cases = seeds[0].cases
    sample = [case.spans[0].tokens for (name, _), each in cases.items() if name == ATLAS for case in each]
    lengths = {axis: [case.length for case in each] for (name, axis), each in cases.items() if name == ATLAS}
    gradients = can_take_gradients(study.engine, checkpoint, executor.options)
    searching = price(study, list(given.families), lengths, gradients)
    executor.use(study.engine, checkpoint, _needs(study, cases, searching), sample)
    file_hashes = dict(root.record().file_hashes) if root.run.exists() else {}
    for drawn in seeds:
        executor.hold(drawn.folder)
        inputs = RunInputs(
            model=identify(checkpoint, study.engine, file_hashes),
            given=given.families,
            items=drawn.summaries,
            origins=given.origins | dict(request.origins),
        )
        _claim(drawn, inputs, checkpoint, file_hashes)
    _note_items(seeds[0], executor.progress)


def _same_place(study: Study, folder: RunFolder) -> Checkpoint:
    """A model folder that has gone would else be taken for a name on the Hub."""
    if folder.run.exists():
        record = folder.record()
        if record.study.model == study.model == study.model_location != record.model_location:
            return open_checkpoint(study.model_copy(update={"model": str(study.locate(study.model).absolute())}))
    return open_checkpoint(study)


def _draw(request: Request, study: Study, folder: RunFolder, checkpoint: Checkpoint) -> Drawn:
    record = folder.record() if folder.run.exists() and folder.items.exists() else None
    kept = load_cases(folder) if record else {}
    drawn = {key: cases for key, cases in kept.items() if study.atlas or key[0] != ATLAS}
    tokenizer, context = checkpoint.tokenizer, checkpoint.context_length
    samples = draw_samples(study, request.pools, tokenizer, context, drawn, request.avoid)
    if record and record.versions["lesion"] != lesion.__version__:
        # That release may have drawn or prompted otherwise. Its items stand, as long as the sources still hold them.
        samples = {key: each for key, each in samples.items() if not _still_held(kept.get(key), request, key)}
    cases: Cases = {}
    summaries: Summaries = {}
    for name in study.corpora:
        summaries[name] = {}
        for axis in study.axes_of(name):
            if sample := samples.get((name, axis)):
                cases[name, axis], summaries[name][axis] = sample.cases, sample.summary
            elif record:
                cases[name, axis], summaries[name][axis] = kept[name, axis], record.inputs.items[name][axis]
    if not study.atlas:
        cases = _survey_text(cases) | cases
    highest = max(max(tokens) for each in cases.values() for case in each for tokens in case.request)
    if highest >= checkpoint.vocabulary:
        raise LesionError(
            f"The tokenizer of {study.model} gives id {highest}, which the model lacks. Use its own tokenizer."
        )
    return Drawn(study, folder, cases, summaries, {key: each.failing_references for key, each in samples.items()})


def _still_held(kept: list[Case] | None, request: Request, key: tuple[str, str]) -> bool:
    def text(item: Item) -> str:
        return mark((item.question + item.solution)[:COMPARED_CHARACTERS])

    return kept is not None and {text(case.item) for case in kept} <= set(map(text, request.pools[key].items))


def _survey_text(tests: Cases) -> Cases:
    """Where every family is given, nothing is chosen on it, so the screen and the routing map may use test text."""
    survey: Cases = {}
    for (_, axis), cases in tests.items():
        spans = [Span(case.request[0][:SURVEY_TOKENS]) for case in cases[:SURVEY_ITEMS]]
        plain = [Case(ATLAS, axis, "nll", case.item, [span]) for case, span in zip(cases, spans, strict=False)]
        survey.setdefault((ATLAS, axis), plain)
    return survey


def _needs(study: Study, cases: Cases, searching: int) -> Needs:
    tests = [case for (name, _), each in cases.items() if name != ATLAS for case in each]
    measure = METHODS[study.families.method].needs
    return Needs(
        token_passes=searching + sum(case.length for case in tests) * USUAL_CONDITIONS,
        longest=max(case.length for each in cases.values() for case in each),
        generation=any(case.prompt for case in tests),
        gradients=measure == "effect" and study.families.estimate == "fast",
        expert_outputs=measure == "saliency",
    )


def _claim(drawn: Drawn, inputs: RunInputs, checkpoint: Checkpoint, file_hashes: dict[str, str]) -> None:
    folder, study = drawn.folder, drawn.study
    packages = {"torch", "transformers", "numpy", study.engine}
    record = RunRecord(
        study=study,
        layout=checkpoint.routers.layout,
        inputs=inputs,
        versions={"lesion": lesion.__version__, "python": platform.python_version()}
        | {name: version(name) for name in sorted(packages)},
        model_location=checkpoint.name,
        study_folder=str(study.folder.absolute()),
        file_hashes=file_hashes,
    )
    if folder.run.exists():
        begun = folder.record()
        if difference := changed_inputs(begun, record):
            advice = "Undo the change, or use a new folder."
            if checkpoint.commit and begun.inputs.model.weights != checkpoint.commit:
                advice += f' If the model was updated on the Hub, set revision = "{begun.inputs.model.weights}".'
            raise LesionError(f"{folder.path} holds another run: {difference}. {advice}")
        # Only where things are may change.
        places = {name: getattr(record, name) for name in ("model_location", "study_folder", "file_hashes")}
        record = begun.model_copy(update=places | {"format_version": record.format_version})
    write_record(folder.run, record)
    if not folder.items.exists():
        save_cases(folder, (case for each in drawn.cases.values() for case in each))


def _note_items(drawn: Drawn, progress: Progress) -> None:
    for (name, axis), ids in drawn.failing_references.items():
        if ids:
            progress.note(f"{name}, {axis}: the reference answers of items {', '.join(ids)} are not graded right")
    readings: dict[str, list[str]] = {}
    for name, axes in drawn.summaries.items():
        for reading in dict.fromkeys(summary.read_as for summary in axes.values() if summary.read_as):
            alike = [axis for axis, summary in axes.items() if summary.read_as == reading]
            readings.setdefault(reading, []).append(f"{name} ({', '.join(alike)})")
    for reading, places in readings.items():
        progress.note(f"{', '.join(places)}: {reading}")
    for name, axes in drawn.summaries.items():
        for axis, summary in axes.items():
            if summary.left_out or summary.items < summary.asked:
                left_out = f"; left out {counted(summary.left_out)}" if summary.left_out else ""
                progress.note(f"{name}, {axis}: {summary.items} of {summary.asked} items{left_out}")
