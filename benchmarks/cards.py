"""Cards and the report on a made-up model of 48 layers of 128 experts: python benchmarks/cards.py FOLDER [AXES]

The weights are random and the layers thin, so the times are lesion's own work and the sizes those of a real model.
"""

import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from architectures import save_tiny
from browser import opened

import lesion
from lesion.store.arrays import write_arrays

CLICK = """async (selector) => {
  document.querySelector(selector).click();
  await new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)));
}"""


@contextmanager
def timed(label):
    start = time.process_time()
    yield
    print(f"{label}: {time.process_time() - start:.2f} s of CPU", flush=True)


def made_up_run(folder, axes):
    save_tiny("qwen3_moe", folder / "model", experts=128, num_hidden_layers=48, num_experts_per_tok=8)
    random, names = np.random.default_rng(0), [f"axis{number}" for number in range(axes)]
    for name in names:
        letters = [*random.choice(list("abcdefghijklmnopqrstuvwxyz"), 6), " "]
        rows = (json.dumps({"text": "".join(random.choice(letters, 64))}) for _ in range(40))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    study = lesion.Study(
        model="model",
        domains={"text": names},
        hypotheses=names[:2],
        atlas={"data": "{axis}.jsonl", "items": 30 if axes < 30 else 8},
        passes={"test": {"data": "{axis}.jsonl", "items": 8, "max_tokens": 8}},
        controls={"random_draws": 2, "load_matched": False, "critical_screen": False},
    )
    return lesion.run(study.within(folder), folder / "run", progress=False)


def main(folder, axes):
    audit = made_up_run(folder, axes)
    for items in (3, 30) if axes < 30 else (1,):
        with timed(f"A family's card on {items * axes} texts, with the page"):
            audit.expert(family="axis0", items=items, progress=False)
    with timed("The same again"):
        audit.expert(family="axis0", items=items)
    # The largest page has a causal atlas too.
    texts = len(np.load(audit.path / "atlas.npz")["labels"])
    write_arrays(audit.path / "causal.npz", {"effect": np.random.default_rng(0).normal(0, 0.01, (texts, 48, 128))})
    with timed("The page alone"):
        report = audit.report()
    (audit.path / "causal.npz").unlink()
    print(f"The page: {report.stat().st_size / 1e6:.1f} MB")
    with opened() as visit:
        page, errors = visit(report.resolve())
        page.locator("#map").scroll_into_view_if_needed()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def busy():
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(each["value"] for each in metrics if each["name"] == "TaskDuration")

        page.reload()
        print(f"Opening: {busy():.2f} s of the page's thread")
        for label, selector in (("An expert", '[data-cell="3000"]'), ("A token", '[data-token="5"]')):
            before = busy()
            page.evaluate(CLICK, selector)
            print(f"{label}: {1000 * (busy() - before):.0f} ms")
        assert not errors


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 8)
