"""`lesion prune`'s result in words, for the terminal and the model's card."""

from lesion.core.experts import pairs
from lesion.core.sizes import show_bytes
from lesion.records.pruning import Pruned
from lesion.report.console import say
from lesion.report.keeping import show_kept


def findings(pruned: Pruned) -> list[str]:
    lines = [
        f"Each MoE layer has {pruned.experts_after} of its {pruned.experts_before} experts. The weights take "
        f"{show_bytes(pruned.bytes_after)}, from {show_bytes(pruned.bytes_before)}."
    ]
    if pruned.added:
        lines.append(
            f"To make the counts equal, {len(pairs(pruned.added))} experts outside the family were dropped too."
        )
    if pruned.spared:
        lines.append(f"To make the counts equal, {len(pairs(pruned.spared))} experts of the family were kept.")
    if pruned.draft_layers_dropped:
        lines.append("The multi-token prediction layers were left out, so they cannot draft for speculative decoding.")
    if proof := pruned.proof:
        lines.append(
            f"It equals the source under the mask. On {proof.tokens} tokens in {proof.dtype}, their NLLs differ by a "
            f"median of {proof.median_gap:.2g} nats and at most {proof.largest_gap:.2g}; the mask itself moves them "
            f"by a median of {proof.median_effect:.2g}."
        )
    else:
        lines.append("It has not been run, nor compared with the source under the mask.")
    return lines


def show_pruned(pruned: Pruned) -> None:
    if pruned.kept:
        show_kept(pruned.kept)
    say(f"Wrote {pruned.out}, which transformers loads with from_pretrained.")
    for line in findings(pruned):
        say(line)
