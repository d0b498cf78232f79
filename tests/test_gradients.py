"""Estimates from gradients: of divergence, and a layer at a time where the whole graph does not fit."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from architectures import random_items, tiny

import lesion
from lesion.core.attribution import Attribution
from lesion.engines.hf import attribution
from lesion.engines.hf.engine import TransformersEngine


@torch.no_grad()
def test_the_estimate_of_divergence_follows_the_exact_one_under_a_mask():
    model, items, under = tiny("qwen3_moe"), random_items(*[40] * 8), {0: [1, 2], 1: [3, 4, 5]}
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.mul_(0.05)  # small enough for a second-order estimate to hold
    ids = torch.tensor(items)[:, :-1]
    intact = model(ids).logits.double().log_softmax(-1)

    def divergence(toggled):
        with lesion.mask(model, under | {1: sorted(set(under[1]) ^ toggled)}):
            return (intact.exp() * (intact - model(ids).logits.double().log_softmax(-1))).sum(-1).mean().item()

    exact = np.array([divergence({expert}) for expert in range(12)]) - divergence(set())
    asked = Attribution(under=under, divergence=True, quick=True)
    estimated = TransformersEngine(model, items, 0).attribute(items, asked, lambda _: None).mean(0)[1]
    assert (estimated[under[1]] < 0).all() and np.corrcoef(exact, estimated)[0, 1] > 0.95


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
