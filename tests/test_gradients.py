"""A model whose graph does not fit is gone through a layer at a time, with the same estimates."""

from unittest.mock import Mock

import numpy as np
import pytest
from architectures import random_items, tiny

from lesion.core.attribution import Attribution
from lesion.engines.hf import attribution
from lesion.engines.hf.engine import TransformersEngine


@pytest.mark.parametrize("name", ["granitemoe", "deepseek_v3", "gpt_oss", "qwen3_5_moe_text", "gemma4_text"])
@pytest.mark.parametrize("quick", [True, False])
def test_estimates_are_the_same_layer_by_layer(name, quick, monkeypatch):
    items = random_items(9, 14, 5)
    engine = TransformersEngine(tiny(name), items, 0)
    asked = Attribution(under={engine.runner.routers.layout.layers[0]: [1]} if quick else {}, quick=quick)
    whole = engine.attribute(items, asked, lambda _: None)
    monkeypatch.setattr(attribution, "_fits_in_one_graph", lambda *_: 0)
    monkeypatch.setattr(attribution, "in_one_graph", Mock(side_effect=AssertionError))
    assert np.abs(whole).max() > 1e-6
    np.testing.assert_allclose(engine.attribute(items, asked, lambda _: None), whole, atol=1e-4 * np.abs(whole).max())
