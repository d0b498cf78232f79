"""The search against the fixed selectors, on real Granite: chosen on news, measured on native text.

python benchmarks/selectors_compared.py CORPORA

A selector's family has 1 or 4 experts a layer. Its off-target effect is read off that curve where its on-target
effect equals the searched family's; if it never gets that far, where its on-target effect is largest.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
from granite import CRITICAL, effects, load, probe_for, read, searched, space_for, tokenized

from lesion.core.attribution import Attribution
from lesion.core.experts import pairs
from lesion.families.nulls import Template, size_matched
from lesion.families.selector import Selector

AXES, TARGETS = ["en", "es", "ar", "zh"], [["ar", "zh"], ["ar"], ["zh"], ["es"]]
METHODS, SIZES, DRAWS = ["lift", "contrast", "causal", "reap", "risk_difference"], [1, 4], 5
LENGTH, TOKENS, ALLOWANCE = 32, 128, 28_000


def on_and_off(rows, axes):
    """[..., axis] to the weakest on-target and the worst off-target effect."""
    own = np.isin(AXES, axes)
    return rows[..., own].min(-1), rows[..., ~own].max(-1)


def matched(on, off, wanted):
    """The first point of the curve from the origin at which the on-target effect is `wanted`, or else its highest."""
    on, off = np.append(0, on), np.append(0, off)
    if on.max() < wanted:
        return on.max(), off[on.argmax()]
    after = max(1, np.argmax(on >= wanted))
    return wanted, np.interp(wanted, on[after - 1 : after + 1], off[after - 1 : after + 1])


def main(corpora):
    model = load()
    atlas_texts, unseen = (
        {axis: tokenized(read(corpora / corpus / f"{axis}.jsonl"), count, LENGTH) for axis in AXES}
        for corpus, count in (("ntrex", 16), ("native", 6))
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
        found = searched(probe, space, axes, TOKENS, ALLOWANCE)
        rows = effects(model, unseen, [found, *(family(method, size, axes) for method in METHODS for size in SIZES)])
        wanted, harm = on_and_off(rows[0], axes)
        print(f"{'+'.join(axes)}: search, {len(pairs(found))} experts: {wanted:.2f} / {harm:.2f}")
        for method, curve in zip(METHODS, rows[1:].reshape(len(METHODS), len(SIZES), -1), strict=True):
            on, off = on_and_off(curve, axes)
            beats_null = on_and_off(curve - bands, axes)[0] > 0
            points = [
                f"{a:.2f} / {b:.2f}{'*' if beats else ''}" for a, b, beats in zip(on, off, beats_null, strict=True)
            ]
            print(f"  {method}: {', '.join(points)}; matched", "{:.2f} / {:.2f}".format(*matched(on, off, wanted)))
    print("* over the mean + 2 standard deviations of random sets")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
