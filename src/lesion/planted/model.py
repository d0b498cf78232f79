"""A tiny Qwen3-MoE with hand-set weights, whose modules are known.

Each axis is a toy language of its own words, in which a word is usually followed by one fixed other. The embedding
knows a little of that rule. A module's experts add the rest, `strength` logits in all, to the right next word.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM, logging

from lesion.core.experts import ExpertSet

AXES = ["alpha", "beta", "gamma", "delta"]
WORDS, LAYERS, EXPERTS, ACTIVE, MODULE_SIZE = 8, 4, 16, 4, 2
MODULE_LAYERS = (1, 2)
VOCABULARY = WORDS * len(AXES)
# The hidden state: a constant that outweighs the rest and so steadies the norms, the word, the logits, and a fault.
CONSTANT, WORD, LOGITS, FAULT = 0, slice(1, 1 + VOCABULARY), slice(1 + VOCABULARY, 1 + 2 * VOCABULARY), -1
HIDDEN, BALLAST, FAULT_SIZE, OPEN = 96, 100.0, 1500.0, 20.0
PRIOR, REGULARITY, BACKGROUND = 2.0, 0.85, 0.5


@dataclass(frozen=True)
class Plan:
    strengths: dict[str, float] = field(default_factory=lambda: {"alpha": 3.0, "beta": 3.0, "gamma": 3.0})
    also_serves: dict[str, str] = field(default_factory=lambda: {"gamma": "delta"})
    """An entangled module also does the work for most of another axis's words."""
    critical: bool = False
    """An expert in the first layer that every word needs."""
    decoy: bool = False
    """An expert that draws more of the first axis's traffic than the module beside it, and does nothing."""


@dataclass(frozen=True)
class Planted:
    modules: dict[str, ExpertSet]
    critical: ExpertSet
    decoy: ExpertSet


def _words(axis: str) -> np.ndarray:
    return AXES.index(axis) * WORDS + np.arange(WORDS)


def _successor(words: np.ndarray) -> np.ndarray:
    return words // WORDS * WORDS + (words + 1) % WORDS


@torch.no_grad()
def build(plan: Plan, seed: int) -> tuple[Qwen3MoeForCausalLM, Planted]:
    shape = {"hidden_size": HIDDEN, "moe_intermediate_size": VOCABULARY, "num_hidden_layers": LAYERS, "head_dim": 32}
    routing = {"num_experts": EXPERTS, "num_experts_per_tok": ACTIVE, "norm_topk_prob": True}
    config = Qwen3MoeConfig.from_dict(
        {"vocab_size": VOCABULARY + 1, "num_attention_heads": 2, "num_key_value_heads": 1} | shape | routing
    )
    with torch.random.fork_rng([]):
        model = Qwen3MoeForCausalLM(config).eval()
    random, identity, everyone = np.random.default_rng(seed), torch.eye(VOCABULARY), np.arange(VOCABULARY)
    rule = identity[_successor(everyone)].T  # [next word, word]

    def noise(*size: int) -> torch.Tensor:
        return torch.from_numpy(random.standard_normal(size)).float()

    for name, weight in model.named_parameters():
        weight.fill_(BALLAST / HIDDEN**0.5 if "norm" in name else 0)  # so that a norm changes next to nothing
    embedding, head = model.get_input_embeddings().weight, model.lm_head.weight
    embedding[:, CONSTANT], embedding[:-1, WORD], embedding[:-1, LOGITS] = BALLAST, identity, PRIOR * rule.T
    head[:-1, LOGITS] = identity

    modules: dict[str, ExpertSet] = {axis: {} for axis in plan.strengths}
    critical: ExpertSet = {}
    decoy: ExpertSet = {}
    for index in range(LAYERS):
        block = model.get_submodule(f"model.layers.{index}.mlp")
        router, inward, outward = (
            block.get_parameter(name) for name in ("gate.weight", "experts.gate_up_proj", "experts.down_proj")
        )
        spare = random.permutation(EXPERTS).tolist()
        # With its gate held open, an expert is a linear map from the word to the logits. Most add only noise.
        router[:, WORD] = 0.3 * noise(EXPERTS, VOCABULARY)
        inward[:, :VOCABULARY, CONSTANT], inward[:, VOCABULARY:, WORD] = OPEN / BALLAST, identity / OPEN
        outward[:, LOGITS] = BACKGROUND * noise(EXPERTS, VOCABULARY, VOCABULARY)
        if plan.decoy and index == MODULE_LAYERS[-1]:
            decoy[index] = [expert := spare.pop(0)]
            router[expert, WORD], outward[expert] = -2.0, 0.0
            router[expert, WORD][_words(AXES[0])] = 1.5
        for axis, strength in plan.strengths.items() if index in MODULE_LAYERS else ():
            served = _words(axis)
            if axis in plan.also_serves:
                served = np.concatenate([served, _words(plan.also_serves[axis])[: WORDS * 3 // 4]])
            members = modules[axis][index] = sorted(spare.pop() for _ in range(MODULE_SIZE))
            for expert in members:
                router[expert, WORD] = -2.0
                router[expert, WORD][served] = 1.0
            gates = (1.0 - router[:, WORD].T.topk(ACTIVE).values.logsumexp(-1)).exp()[served]
            for expert in members:
                outward[expert, LOGITS] = 0
                outward[expert, LOGITS][:, served] = (
                    rule[:, served] * strength / (len(MODULE_LAYERS) * MODULE_SIZE * gates)
                )
        if plan.critical and index == 0:
            # It cancels a huge value in the embedding. Left standing, that value makes every later norm erase the rest.
            critical[index] = [expert := spare.pop()]
            embedding[:, FAULT] = FAULT_SIZE
            shrink = BALLAST / embedding[0].norm()
            router[expert, FAULT], inward[expert], outward[expert] = 1.0, 0.0, 0.0
            inward[expert, 0, CONSTANT], inward[expert, VOCABULARY, CONSTANT] = (
                OPEN / BALLAST / shrink,
                1 / BALLAST / shrink,
            )
            outward[expert, FAULT, 0] = -FAULT_SIZE / OPEN
    return model, Planted(modules, critical, decoy)


def write(folder: Path, plan: Plan, seed: int, texts: int = 40) -> Planted:
    """Save the model with its tokenizer, and three corpora: `atlas`, `short` and `long`."""
    logging.disable_progress_bar()
    model, planted = build(plan, seed)
    model.save_pretrained(folder / "model")
    names = [f"{axis[0]}{number}" for axis in AXES for number in range(WORDS)]
    words = Tokenizer(models.WordLevel({name: index for index, name in enumerate([*names, "?"])}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, unk_token="?").save_pretrained(folder / "model")
    random = np.random.default_rng([seed, 1])
    for corpus, length in (("atlas", 20), ("short", 16), ("long", 24)):
        (folder / corpus).mkdir(exist_ok=True)
        for axis in AXES:
            columns = [random.choice(_words(axis), 2 * texts)]
            for _ in range(length - 1):
                regular = random.random(2 * texts) < REGULARITY
                columns.append(np.where(regular, _successor(columns[-1]), random.choice(_words(axis), 2 * texts)))
            lines = list(dict.fromkeys(" ".join(names[word] for word in row) for row in np.array(columns).T))[:texts]
            (folder / corpus / f"{axis}.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    return planted
