"""Granite with half its experts, kept for code and for Chinese: held-out NLL against other choices of as many.

    python benchmarks/keeping.py CORPORA OUT

CORPORA holds <corpus>/<axis>.jsonl, as in docs/tutorial.md. Name OUT again to resume.
"""

import argparse
import time
from pathlib import Path

import lesion
from lesion.records.keeping import Kept
from lesion.report.keeping import conclusions, cost_table
from lesion.report.markdown import markdown_table


def study(model, corpora, atlas_items):
    """Each axis is tested on another corpus than it was chosen on, and code also on other items of the same."""
    code, zh = (str(corpora / name) for name in ("mbpp/code.jsonl", "ntrex/zh.jsonl"))
    other = {"code": str(corpora / "humaneval/code.jsonl"), "zh": str(corpora / "flores200/zh.jsonl")}
    return lesion.Study(
        model=model,
        hypotheses=["code", "zh"],
        atlas={"data": {"code": code, "zh": zh}, "items": atlas_items, "max_tokens": 96},
        passes={
            "same corpus": {"data": {"code": code, "zh": zh}, "items": 24, "max_tokens": 96},
            "other corpus": {"data": other, "items": 24, "max_tokens": 128},
        },
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--keep", type=int, default=16)
    parser.add_argument("--atlas-items", type=int, default=39)
    parser.add_argument("--items", type=int, default=16)
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    audit = lesion.run(
        study(given.model, given.corpora.resolve(), given.atlas_items), given.out, "register", cache=False
    )
    for axis in ("code", "zh"):
        began = time.process_time()
        kept = Kept.model_validate(
            audit.keep(axis, given.keep, items=given.items, draws=given.draws, rounds=given.rounds, cache=False)
        )
        print(f"\nKept for {axis}, in {time.process_time() - began:.0f} s of processor time\n")
        print(markdown_table(*cost_table(kept)), *conclusions(kept), sep="\n", flush=True)
