"""Read and check all that a run depends on, before the model loads."""

import platform
from dataclasses import asdict, dataclass
from importlib.metadata import version
from typing import Any

import lesion
from lesion.audit.stored import Cases, save_cases, selector_for
from lesion.core.conditions import Condition
from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.choice import Needs
from lesion.items.sampling import Pools, draw_samples
from lesion.store.differences import name_differences
from lesion.store.files import read_document, write_document
from lesion.store.folder import RunFolder
from lesion.study.given import given_families
from lesion.study.schema import Study
from lesion.study.section import ATLAS

PLACES: dict[str, Any] = {
    "model": True,
    "revision": True,
    "dtype": True,
    "trust_remote_code": True,
    "atlas": {"data"},
    "passes": {"__all__": {"data"}},
    "families": {"given"},
}
"""Settings that only say where things are. What they lead to is compared instead, so files may move."""


@dataclass
class Inputs:
    study: Study
    folder: RunFolder
    cases: Cases
    summaries: dict[str, dict[str, Any]]
    given: dict[str, ExpertSet]

    def atlas_texts(self) -> list[tuple[int, ...]]:
        return [case.spans[0].tokens for axis in self.study.axes_of(ATLAS) for case in self.cases[ATLAS, axis]]

    def needs(self) -> Needs:
        cases = [case for (name, _), each in self.cases.items() if name != ATLAS for case in each]
        families, controls = self.study.families, self.study.controls
        return Needs(
            token_passes=sum(case.length for case in cases) * (2 + controls.random_draws),
            longest=max(case.length for each in self.cases.values() for case in each),
            generation=any(case.prompt for case in cases),
            gradients=families.method == "causal" and families.estimate == "fast",
            expert_outputs=families.method == "reap",
        )


def open_checkpoint(study: Study) -> Checkpoint:
    return Checkpoint(study.model_location, study.revision, study.dtype, study.trust_remote_code)


def check_families(study: Study, checkpoint: Checkpoint) -> dict[str, ExpertSet]:
    """Returns those given outright."""
    layout = checkpoint.routers.layout
    given = given_families(study, layout)
    for axis, experts in given.items():
        Condition(f"the family given for {axis!r}", experts).checked(layout)
    selector_for(study, {}).check(layout)
    if missing := [axis for axis in study.tested if axis not in given and axis not in study.axes_of(ATLAS)]:
        raise LesionError(
            f"The atlas has no text for hypothesis {missing[0]!r}. Add some, or give its family outright."
        )
    return given


def prepare(study: Study, folder: RunFolder, pools: Pools, checkpoint: Checkpoint) -> Inputs:
    given = check_families(study, checkpoint)
    samples = draw_samples(study, pools, checkpoint.tokenizer, checkpoint.context_length)
    cases = {key: sample.cases for key, sample in samples.items()}
    highest = max(max(tokens) for each in cases.values() for case in each for tokens in case.request)
    if highest >= len(checkpoint.outline.get_input_embeddings().weight):
        raise LesionError(
            f"The tokenizer of {study.model} gives id {highest}, which the model lacks. Use its own tokenizer."
        )
    summaries: dict[str, dict[str, Any]] = {}
    for (name, axis), sample in samples.items():
        summaries.setdefault(name, {})[axis] = sample.summary.model_dump()
    return Inputs(study, folder, cases, summaries, given)


def claim(inputs: Inputs, checkpoint: Checkpoint) -> None:
    """Begin the folder, or make sure that it was begun for exactly these inputs."""
    folder, study = inputs.folder, inputs.study
    stored = read_document(folder.run) if folder.run.exists() else None
    file_hashes = dict(stored["file_hashes"]) if stored else {}
    model = {
        "weights": checkpoint.identity(file_hashes),
        "type": checkpoint.config.model_type,
        "dtype": checkpoint.dtype_name,
        "quantization": checkpoint.quantization_on(study.engine),
        "engine": study.engine,
    }
    current = {
        "model": model,
        "study": study.model_dump(exclude=PLACES),
        "given": inputs.given,
        "items": inputs.summaries,
    }
    if stored:
        before = stored["inputs"] | {"study": Study(**stored["study"]).model_dump(exclude=PLACES)}
        if difference := name_differences(before, current):
            moved = checkpoint.commit and before["model"]["weights"] != checkpoint.commit
            pin = (
                f' If the model was updated on the Hub, set revision = "{before["model"]["weights"]}".' if moved else ""
            )
            raise LesionError(
                f"{folder.path} holds another run: {difference}. Undo the change, or use a new folder.{pin}"
            )
    del current["study"]
    packages = ["torch", "transformers", "numpy", *["vllm"] * (study.engine == "vllm")]
    versions = {"lesion": lesion.__version__, "python": platform.python_version()} | {
        name: version(name) for name in packages
    }
    begun = stored or {
        "study": study.model_dump(),
        "layout": asdict(checkpoint.routers.layout),
        "inputs": current,
        "versions": versions,
    }
    write_document(folder.run, begun | {"model_location": checkpoint.name, "file_hashes": file_hashes})
    if not folder.items.exists():
        save_cases(folder, (case for each in inputs.cases.values() for case in each))
