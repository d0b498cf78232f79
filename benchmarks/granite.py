"""Real Granite, and an atlas of it, for the benchmarks of discovery."""

import json

import numpy as np
import torch
import transformers

from lesion.discovery.meter import Meter
from lesion.discovery.probe import EngineProbe
from lesion.discovery.search import Search
from lesion.discovery.space import Space
from lesion.engines.hf.engine import TransformersEngine
from lesion.families.atlas import Atlas

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CRITICAL = {5: [4]}
"""What the critical screen finds in this model."""


def load(dtype=torch.bfloat16):
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype)


def read(path):
    return [json.loads(line)["text"] for line in path.read_text(encoding="utf-8").splitlines()]


def tokenized(texts, count, length):
    """So many texts from all over the list, each cut to the same length."""
    encoded = transformers.AutoTokenizer.from_pretrained(GRANITE)(texts).input_ids
    long_enough = [tokens[:length] for tokens in encoded if len(tokens) >= length]
    return long_enough[:: max(1, len(long_enough) // count)][:count]


def probe_for(model, by_axis, gradients=True):
    tokens = [text for texts in by_axis.values() for text in texts]
    return EngineProbe(TransformersEngine(model, tokens[:2], 0), tokens, gradients=gradients)


def space_for(probe, by_axis):
    labels = np.repeat(np.arange(len(by_axis)), [len(texts) for texts in by_axis.values()])
    traffic = probe.engine.observe(probe.tokens, lambda _: None)
    atlas = Atlas(list(by_axis), probe.engine.runner.routers.layout, labels, vars(traffic))
    return Space(atlas, [len(text) for text in probe.tokens], {"all": list(by_axis)}, CRITICAL)


def search_for(probe, space, axes, tokens, allowance):
    """One search, as a run makes it, without the second seed."""
    search = Search(Meter(probe, space, lambda _: None), space.target("+".join(axes), axes), tokens, allowance)
    search.run(reserve=0)
    return search


def effects(model, by_axis, sets):
    """[set, axis]."""
    probe = probe_for(model, by_axis)
    nll = probe.nll([{}, *sets], range(len(probe.tokens)))
    return (nll[1:] - nll[0]).reshape(len(sets), len(by_axis), -1).mean(2)
