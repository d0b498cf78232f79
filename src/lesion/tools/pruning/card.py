"""The pruned checkpoint's README.md."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData, metadata_load
from yaml import YAMLError

from lesion.core.experts import spans
from lesion.records.keeping import Kept
from lesion.records.pruning import Pruned
from lesion.report.keeping import LEGEND, conclusions, cost_table
from lesion.report.markdown import escaped, markdown_table
from lesion.report.pruning import findings

INHERITED = ("license", "license_name", "license_link", "pipeline_tag")


def write_card(path: Path, pruned: Pruned) -> None:
    """Replaces the source's card, if that is at `path`, and keeps its licence."""
    # A folder's path is the user's own business, and cards get published.
    source = pruned.model if pruned.commit else Path(pruned.model).resolve().name
    header = ModelCardData(
        base_model=source if pruned.commit else None, library_name="transformers", tags=["pruned"], **_inherited(path)
    )
    commit = f" at commit `{pruned.commit}`" if pruned.commit else ""
    dropped = [[str(layer), spans(members)] for layer, members in pruned.dropped.items()]
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {escaped(source)} with {pruned.experts_after} of {pruned.experts_before} experts",
        f"Made from {escaped(source)}{commit} with `lesion prune`, without training. The source's licence applies.",
        "\n".join(f"- {line}" for line in findings(pruned)),
        "## Held-out cost",
        *_held_out(pruned.kept),
        "## Experts removed",
        "These are the source's numbers. The experts that remain keep their order, and are numbered from 0.",
        markdown_table(["Layer", "Experts"], dropped),
    ]
    path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def _held_out(kept: Kept | None) -> list[str]:
    if kept is None:
        return ["Not measured. Test the model on your own tasks before you rely on it."]
    return [markdown_table(*cost_table(kept)), LEGEND, *map(escaped, conclusions(kept))]


def _inherited(path: Path) -> dict[str, Any]:
    try:
        header = metadata_load(path) or {}
    except (OSError, ValueError, YAMLError):  # many folders have no card, or one without a valid header
        return {}
    return {key: header[key] for key in INHERITED if key in header}
