"""The search against the fixed selectors, on real Granite: chosen on news, measured on native text.

python benchmarks/selectors_compared.py CORPORA

A selector's family has 1, 2 or 4 experts a layer, and the size with the lowest ratio of off-target to on-target effect
that beats the null stands for it. Against that stands the fewest of the search's ranked members, in eighths of the
family, that have at least that on-target effect.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from granite import CRITICAL, effects, load, probe_for, read, search_for, space_for, tokenized

from lesion.core.attribution import Attribution
from lesion.core.experts import from_pairs
from lesion.discovery.description import describe
from lesion.families.nulls import Template, size_matched
from lesion.families.selector import Selector

AXES, TARGETS = ["en", "es", "ar", "zh"], [["ar", "zh"], ["ar"], ["zh"], ["es"]]
METHODS, SIZES, DRAWS = ["lift", "contrast", "causal", "reap", "risk_difference"], [1, 2, 4], 5
LENGTH, TOKENS, ALLOWANCE = 32, 256, 70_000


def on_and_off(rows, axes):
    """[..., axis] to the weakest on-target and the worst off-target effect."""
    own = np.isin(AXES, axes)
    return rows[..., own].min(-1), rows[..., ~own].max(-1)


def main(corpora):
    model = load()
    atlas_texts, unseen = (
        {axis: tokenized(read(corpora / corpus / f"{axis}.jsonl"), count, LENGTH) for axis in AXES}
        for corpus, count in (("ntrex", 32), ("native", 10))
    )
    probe = probe_for(model, atlas_texts)
    space = space_for(probe, atlas_texts)
    estimate = probe.engine.attribute(probe.tokens, Attribution(), lambda _: None)
    atlas = replace(space.atlas, measures=space.atlas.measures | {"effect": estimate})

    def family(method, size, axes):
        return Selector(method, size=size, critical=CRITICAL).choose(atlas, {"own": axes})["own"]

    like = [
        Template(atlas, Selector(critical=CRITICAL), 0, "own", AXES[:1], family("lift", n, AXES[:1])) for n in SIZES
    ]
    drawn = effects(model, unseen, [size_matched(each, draw) for each in like for draw in range(DRAWS)])
    drawn = drawn.reshape(len(SIZES), DRAWS, -1)
    bands = drawn.mean(1) + 2 * drawn.std(1, ddof=1)  # [size, axis]
    for axes in TARGETS:
        members = describe(search_for(probe, space, axes, TOKENS, ALLOWANCE)).members
        counts = np.unique(np.ceil(np.arange(1, 9) * len(members) / 8).astype(int))
        leading = [from_pairs((each.layer, each.expert) for each in members[:count]) for count in counts]
        ours, harm = on_and_off(effects(model, unseen, leading), axes)
        print(
            "+".join(axes), "search:", *(f"{n}: {a:.2f} / {b:.2f};" for n, a, b in zip(counts, ours, harm, strict=True))
        )
        rows = effects(model, unseen, [family(method, size, axes) for method in METHODS for size in SIZES])
        for method, curve in zip(METHODS, rows.reshape(len(METHODS), len(SIZES), -1), strict=True):
            on, off = on_and_off(curve, axes)
            beats_null = on_and_off(curve - bands, axes)[0] > 0
            line = f"  {method}: " + ", ".join(f"{a:.2f} / {b:.2f}" for a, b in zip(on, off, strict=True))
            if not beats_null.any():
                print(f"{line}; never over the mean + 2 standard deviations of random sets", flush=True)
                continue
            best = np.where(beats_null, off / on, np.inf).argmin()
            at = np.argmax(ours >= on[best]) if ours.max() >= on[best] else -1
            print(
                f"{line}; best {on[best]:.2f} / {off[best]:.2f}, the search {ours[at]:.2f} / {harm[at]:.2f}", flush=True
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
