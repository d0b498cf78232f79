"""Draws modules.svg from verdict.json: what each language family costs each language in FLORES."""

import json
from pathlib import Path

import numpy as np

from lesion.report.drawing import heatmap, panels, rendered, styled

HERE = Path(__file__).parent
NAMES = {"de+es+fr+pt+ru+ar+hi+zh+ja+ko": "all but English", "ru+ar+hi+zh+ja+ko": "non-Latin scripts"}

families = json.loads((HERE / "verdict.json").read_text())["families"]
tested = {name: each for name, each in families.items() if "flores200" in each["passes"]}
effects = [each["passes"]["flores200"]["effects"] for each in tested.values()]
rows = [[each["effect"] for each in by_axis.values()] for by_axis in effects]
random = np.mean([[each["null_mean"] for each in by_axis.values()] for by_axis in effects], 0)
with styled():
    title = "Granite 1B: rise in NLL when a family is masked, nats a token"
    figure, (plot,) = panels([title], 5.2, 1.9, left=1.65, bottom=0.3)
    labels = [f"{NAMES.get(name, name)} ({each['size']})" for name, each in tested.items()]
    heatmap(plot, np.array([*rows, random]), [*labels, "random sets"], list(effects[0]))
    figure.set_figwidth(figure.get_figwidth() + 0.7)
    plot.set_position(plot.get_position().shrunk(0.9, 1).translated(-0.02, 0))
    for row, each in enumerate(tested.values()):
        plot.text(len(random) - 0.35, row, each["verdict"], va="center")
(HERE / "modules.svg").write_bytes(rendered(figure, "svg"))
