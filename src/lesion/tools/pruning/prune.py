"""Plan, write, prove and describe a pruned checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lesion.core.errors import LesionError
from lesion.core.experts import ExpertSet, from_pairs, pairs
from lesion.core.progress import Progress
from lesion.core.requests import Floats
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.protocol import Options
from lesion.metrics.tokens import encode
from lesion.records.keeping import Kept
from lesion.records.pruning import Pruned
from lesion.tools.one_file import read_one
from lesion.tools.pruning import fitting, proof, writing
from lesion.tools.pruning.card import write_card
from lesion.tools.pruning.configuration import smaller_config
from lesion.tools.pruning.tensors import Cutter, draft_keys, stored_tensors

WEIGHING_ITEMS, WEIGHING_TOKENS = 100, 128


@dataclass(frozen=True)
class Settings:
    fit: fitting.Fit | None = None
    data: str | None = None
    """A file that `fit` weighs the experts on."""
    prove: bool = True
    options: Options = field(default_factory=Options)
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        if self.data is not None and not self.fit:
            raise LesionError("--data is the text that --fit weighs experts on. Give --fit too, or neither.")


def require_possible(checkpoint: Checkpoint, out: Path) -> None:
    """What can be told before the experts are known, and before any weight is fetched."""
    writing.require_new(out)
    fitting.require_prunable(checkpoint.routers.layout)
    if checkpoint.scheme and not checkpoint.scheme.can_unpack:
        raise LesionError(
            f"{checkpoint.name} cannot be pruned: lesion does not know how {checkpoint.quantization} stores weights. "
            "Prune the model that it was made from, and quantize the result."
        )


def prune(checkpoint: Checkpoint, family: ExpertSet, out: Path, settings: Settings, kept: Kept | None = None) -> Pruned:
    layout, options, progress = checkpoint.routers.layout, settings.options, settings.progress
    require_possible(checkpoint, out)
    count = fitting.count_to_drop(layout, family, settings.fit)
    left = layout.experts - count
    _require_understood(checkpoint)
    tensors = stored_tensors(checkpoint)
    drafts = draft_keys(checkpoint, tensors)
    bytes_before = _weight_bytes(checkpoint)

    with writing.staged(out) as folder:
        writing.require_disk(folder, bytes_before * left / layout.experts)
        writing.copy_companions(checkpoint, folder)
        writing.write_json(folder / "config.json", smaller_config(checkpoint, left, bool(drafts)))
        smaller = Checkpoint(str(folder), remote_code=checkpoint.remote_code)
        cutter = Cutter(checkpoint, smaller)

        dropped = family
        if len(pairs(family)) != count * len(layout.layers):
            dropped = fitting.fitted(layout, family, count, _worth(checkpoint, settings))
        copies = cutter.copies([tensor for tensor in tensors if tensor.key not in drafts], dropped)
        reference = None
        if settings.prove:
            progress.note("Running the source under the mask")
            reference = proof.measure_source(checkpoint, dropped, options)
        with progress.stage("Writing", len(copies)) as advance:
            shard_bytes = min(writing.SHARD_BYTES, (options.memory or 2**62) // 2)
            writing.write_weights(copies, folder, shard_bytes, advance)
        _require_understood(smaller)
        if reference:
            progress.note("Running the pruned model")
        pruned = Pruned(
            model=checkpoint.name,
            commit=checkpoint.commit,
            architecture=checkpoint.config.model_type,
            out=str(out),
            experts_before=layout.experts,
            experts_after=left,
            bytes_before=bytes_before,
            bytes_after=_weight_bytes(smaller),
            dropped=dropped,
            added=from_pairs(pairs(dropped) - pairs(family)),
            spared=from_pairs(pairs(family) - pairs(dropped)),
            draft_layers_dropped=bool(drafts),
            proof=proof.prove(folder, reference, checkpoint.remote_code) if reference else None,
            kept=kept,
        )
        write_card(folder / "README.md", pruned)
    return pruned


def _require_understood(checkpoint: Checkpoint) -> None:
    """Every stored tensor must have its place and its size, or the cut could miss one."""
    _ = checkpoint.inventory


def _weight_bytes(checkpoint: Checkpoint) -> int:
    return sum(Path(file).stat().st_size for file in checkpoint.weight_files())


def _worth(checkpoint: Checkpoint, settings: Settings) -> Floats:
    """[layer, expert]: how much each expert writes, over all the texts."""
    written: Sequence[str] = proof.TEXTS
    if settings.data is not None:
        written = [item.text for item in read_one(settings.data).shuffled()[:WEIGHING_ITEMS]]
    spans = [encode(checkpoint.tokenizer, "", text, WEIGHING_TOKENS).span for text in written]
    spans = [span for span in spans if span.scored > 0]
    if not spans:
        raise LesionError(f"{settings.data} has no text of two tokens or more. Use another file.")
    texts = [span.tokens for span in spans]
    with (
        proof.opened(checkpoint, settings.options, spans) as engine,
        settings.progress.stage("Weighing the experts", sum(map(len, texts))) as advance,
    ):
        traffic = engine.observe(texts, advance)
    return (traffic.mass if traffic.saliency is None else traffic.saliency).sum(0)
