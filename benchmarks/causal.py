"""The causal atlas and the layer scan on real Granite, in fp32.

python benchmarks/causal.py estimate CORPORA    # the fast estimate against exact single-expert ablation
python benchmarks/causal.py scan CORPORA        # a scan against running each condition from the start
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.stats import spearmanr

import lesion
from lesion.core.attribution import Attribution
from lesion.core.conditions import BASELINE, Condition
from lesion.core.requests import Span
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.protocol import Job

GRANITE, LAYERS, EXPERTS, CRITICAL = "ibm-granite/granite-3.1-1b-a400m-instruct", 24, 32, 5 * 32 + 4


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)


def texts(path, count, step):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    return [tokenizer(json.loads(line)["text"]).input_ids[:64] for line in list(path.open())[::step][:count]]


def cost(work):
    """Processor seconds, which other jobs on the machine do not stretch."""
    began = time.process_time()
    result = work()
    return time.process_time() - began, result


def estimate(corpora):
    items = texts(corpora / "ntrex" / "es.jsonl", 6, 50)
    engine = TransformersEngine(load(), items, 0)
    fast, estimated = cost(lambda: engine.attribute(items, Attribution(), lambda _: None))
    mass = engine.observe(items, lambda _: None).mass
    sample = sorted(
        int(index) for index in np.random.default_rng(0).permutation(LAYERS * EXPERTS)[:101] if index != CRITICAL
    )[:100]
    conditions = [BASELINE, *(Condition(str(index), {index // EXPERTS: [index % EXPERTS]}) for index in sample)]
    slow, scores = cost(
        lambda: next(engine.score([Job([Span(tuple(item)) for item in items], conditions, True)], lambda _: None))
    )
    exact = (scores[1:] - scores[0]).mean(1)
    for name, guess in (("estimate", estimated), ("routing mass", mass)):
        print(f"{name}: Spearman {spearmanr(guess.mean(0).ravel()[sample], exact).statistic:.2f}")
    print(f"the estimate costs 1/{slow * LAYERS * EXPERTS / len(sample) / fast:.0f} of the exact atlas")


def scan(corpora):
    model, items = load(), texts(corpora / "native" / "es.jsonl", 5, 50)
    masks = [{}, *({layer: [0, 1, 2, 3]} for layer in range(LAYERS))]
    lesion.nll(model, items[:1])
    shared, together = cost(lambda: lesion.nll(model, items, masks))
    separate, alone = cost(lambda: np.concatenate([lesion.nll(model, items, [mask]) for mask in masks]))
    print(f"scan: {separate / shared:.2f}x; largest difference {np.abs(together - alone).max()}")


if __name__ == "__main__":
    {"estimate": estimate, "scan": scan}[sys.argv[1]](Path(sys.argv[2]))
