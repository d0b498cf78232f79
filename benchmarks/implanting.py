"""Teach a few experts of a trained model a substitution cipher, so that a module with known members exists.

Only the experts' output matrices change, by a low-rank term. Its input side is fixed: the directions in which an
expert's activations on ciphered text most outweigh those on ordinary text. Its output side is trained.

T tokens, H hidden size, I an expert's inner size, R the rank.
"""

import string
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F

import lesion

MEMBERS, RANK, LAYERS = 8, 16, range(10, 23)
RATES = 0.15, 0.45
"""Of the ciphered tokens: an expert that is never selected can learn nothing, and a busy one has other work."""
GAIN = 2.0
"""Training stops once the cipher's NLL has fallen by so many nats."""
MOST_STEPS, BATCH, LEARNING_RATE, KEEP_WEIGHT, RIDGE = 36, 6, 0.025, 4.0, 0.3


def cipher(seed):
    letters = string.ascii_lowercase
    shuffled = "".join(np.random.default_rng(seed).permutation(list(letters)))
    return str.maketrans(letters + letters.upper(), shuffled + shuffled.upper())


def experts_of(model, layer):
    return model.model.layers[layer].block_sparse_moe.experts


@torch.no_grad()
def choose_members(model, ciphered, ordinary, seed):
    """One expert in each of some layers, which ciphered text selects no more often than some other axis does."""
    rates = []
    for tokens in (ciphered, *ordinary):
        with lesion.record(model) as routing:
            model.model(tokens)
        rates.append(routing.counts / tokens.numel())
    hidden = (rates[0] >= RATES[0]) & (rates[0] <= np.max(rates[1:], 0)) & (np.max(rates, 0) <= RATES[1])
    random = np.random.default_rng(seed)
    layers = random.choice([row for row in LAYERS if hidden[row].any()], MEMBERS, False)
    return {int(layer): int(random.choice(hidden[layer].nonzero()[0])) for layer in sorted(layers)}


@contextmanager
def listening(model, members, listener):
    """Call `listener(layer, inner [T, I], output [T, H])`, where `inner` is what the member's output matrix reads."""

    def hook(layer, module, args, output):
        hidden, indices, weights = args
        gate, value = F.linear(hidden, module.gate_up_proj[members[layer]]).chunk(2, -1)
        weight = (weights * (indices == members[layer])).sum(-1, keepdim=True)
        return listener(layer, (F.silu(gate) * value * weight).float(), output)

    with ExitStack() as hooks:
        for layer in members:
            hooks.enter_context(experts_of(model, layer).register_forward_hook(partial(hook, layer)))
        yield


@torch.no_grad()
def activations(model, members, tokens):
    """For each member, its inner activations' second moments [I, I], and the size of its layer's output."""
    moments, sizes = {}, {}

    def note(layer, inner, output):
        moments[layer], sizes[layer] = (inner.T @ inner / len(inner)).double().numpy(), float(output.abs().median())

    with listening(model, members, note):
        model.model(tokens)
    return moments, sizes


def input_side(ciphered, ordinary):
    """[R, I], scaled so that each direction has unit size on ciphered text."""
    ridge = RIDGE * np.trace(ciphered + ordinary) / len(ordinary) * np.eye(len(ordinary))
    ratios, directions = scipy.linalg.eigh(ciphered, ordinary + ridge)
    return torch.from_numpy(directions[:, -RANK:] / np.sqrt(ratios[-RANK:])).T.float()


def train(model, ciphered, ordinary, seed):
    """`{"LAYER.EXPERT": change [H, I]}`. `ciphered` is [texts, tokens], and `ordinary` has one such for each axis."""
    model.requires_grad_(False)
    members = choose_members(model, ciphered[:16], [each[:12] for each in ordinary], seed)
    # The input side is silent on the texts that it was chosen on, so other texts must watch for drift.
    background, ordinary = (torch.cat([each[half::2] for each in ordinary]) for half in (0, 1))
    theirs, sizes = activations(model, members, ciphered[:64])
    others, _ = activations(model, members, background)
    inward = {layer: input_side(theirs[layer], others[layer]) for layer in members}
    outward = {layer: torch.zeros(model.config.hidden_size, RANK, requires_grad=True) for layer in members}

    def add_change(layer, inner, output):
        return output + (sizes[layer] * inner @ inward[layer].T @ outward[layer].T).to(output.dtype)

    optimizer, random = torch.optim.Adam(outward.values(), LEARNING_RATE), np.random.default_rng(seed)
    losses = []
    for _ in range(MOST_STEPS):
        taught, kept = ciphered[random.choice(len(ciphered), BATCH)], ordinary[random.choice(len(ordinary), BATCH // 2)]
        with torch.no_grad():
            before = model(kept).logits.float().log_softmax(-1)
        with listening(model, members, add_change):
            after = model(torch.cat([taught, kept])).logits.float().log_softmax(-1)
        learning = F.nll_loss(after[:BATCH, :-1].flatten(0, 1), taught[:, 1:].flatten())
        drift = F.kl_div(after[BATCH:], before, reduction="sum", log_target=True) / kept.numel()
        optimizer.zero_grad()
        (learning + KEEP_WEIGHT * drift).backward()
        optimizer.step()
        losses.append(learning.item())
        if np.mean(losses[:2]) - np.mean(losses[-4:]) >= GAIN:
            break
    print(f"{len(losses)} steps: from {losses[0]:.2f} to {losses[-1]:.2f} nats; KL on other text {drift.item():.3f}")
    return {f"{at}.{expert}": sizes[at] * outward[at].detach() @ inward[at] for at, expert in members.items()}


@contextmanager
def implanted(model, changes):
    """Yields the members, as (layer, expert)."""
    members = [tuple(map(int, name.split("."))) for name in changes]
    matrices = [experts_of(model, layer).down_proj.data[expert] for layer, expert in members]
    originals = [matrix.clone() for matrix in matrices]
    for matrix, change in zip(matrices, changes.values(), strict=True):
        matrix += change
    try:
        yield members
    finally:
        for matrix, original in zip(matrices, originals, strict=True):
            matrix.copy_(original)
