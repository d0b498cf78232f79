"""Cards, against plain hooks on stock transformers and against the planted model."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from architectures import byte_tokenizer, plain_nll, random_items, save_tiny, tiny
from studies import TOML, text_study
from test_cli import invoke
from test_run import run
from test_vllm import SIZES, arguments  # noqa: F401

import lesion
from lesion.core.conditions import BASELINE, Condition
from lesion.core.errors import LesionError
from lesion.core.requests import Span
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.hf.listening import listening, logit_lens
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Job
from lesion.execution import lazy_engine
from lesion.execution.executor import Executor
from lesion.items.stored import load_cases
from lesion.metrics.pieces import token_pieces
from lesion.records.cards import Card
from lesion.report.cards import gist
from lesion.store.cards import read_sample
from lesion.store.folder import RunFolder
from lesion.tools.cards import measuring
from lesion.tools.cards.tokens import kind_of

LAYER, EXPERT = 1, 2


def card_of(audit, *asked, **options):
    return audit.expert(*asked, progress=False, **options)


def hooked(model, tokens):
    """Each layer's experts and weights [L, T, k], and the sum of what the one expert writes."""
    calls, states = [], []
    hooks = [
        layer.mlp.experts.register_forward_pre_hook(lambda _, args: calls.append(args)) for layer in model.model.layers
    ]
    hooks.append(model.model.layers[LAYER].register_forward_hook(lambda *call: states.append(call[2][0])))
    with torch.no_grad():
        model(torch.tensor([tokens]))
        for hook in hooks:
            hook.remove()
        (hidden, chosen, gates), experts = calls[LAYER], model.model.layers[LAYER].mlp.experts
        gate, up = (hidden @ experts.gate_up_proj[EXPERT].T).chunk(2, -1)
        written = (torch.nn.functional.silu(gate) * up) @ experts.down_proj[EXPERT].T
        written *= (gates * (chosen == EXPERT)).sum(-1, keepdim=True) / states[0].norm(dim=-1, keepdim=True)
    indices, weights = (torch.stack([call[part] for call in calls]).numpy() for part in (1, 2))
    return SimpleNamespace(experts=indices, shares=weights / weights.sum(-1, keepdims=True), written=written.sum(0))


@pytest.fixture(scope="module")
def mapped(tmp_path_factory):
    """A run that has only its atlas, one expert's card, and the same texts through plain hooks."""
    folder = tmp_path_factory.mktemp("cards")
    model = save_tiny("qwen3_moe", folder / "model")
    with torch.no_grad():
        model.model.norm.weight.normal_(1, 0.5)
    model.save_pretrained(folder / "model", max_shard_size="100KB")
    audit = run(text_study(folder), folder / "run", until="atlas")
    cases = [case for (name, _), each in load_cases(RunFolder(audit.path)).items() if name == "atlas" for case in each]
    seen = [hooked(model, case.spans[0].tokens) for case in cases]
    for each in seen:
        each.taken = (each.experts[LAYER] == EXPERT).any(1)
        each.weight = (each.shares[LAYER] * (each.experts[LAYER] == EXPERT)).sum(1)
    return SimpleNamespace(audit=audit, model=model, cases=cases, seen=seen, card=card_of(audit, f"{LAYER}.{EXPERT}"))


def test_rates_and_effects_are_those_of_plain_hooks(mapped):
    card, model = mapped.card, mapped.model
    for axis in ("en", "el", "num"):
        texts = [case.spans[0].tokens for case in mapped.cases if case.axis == axis]
        seen = [each for case, each in zip(mapped.cases, mapped.seen, strict=True) if case.axis == axis]
        assert card["rate"][axis] == pytest.approx(np.concatenate([each.taken for each in seen]).mean())
        assert card["weight"][axis] == pytest.approx(np.concatenate([each.weight for each in seen]).mean(), abs=1e-5)
        before = [plain_nll(model, text) for text in texts]
        with lesion.mask(model, {LAYER: [EXPERT]}):
            effect = np.mean([plain_nll(model, text) for text in texts]) - np.mean(before)
        assert card["effect"][axis] == pytest.approx(effect, abs=2e-6)
        assert card["effect_ci"][axis][0] <= card["effect"][axis] <= card["effect_ci"][axis][1]
    assert max(map(abs, card["effect"].values())) > 1e-4
    first, later = [each.weight[0] for each in mapped.seen], np.concatenate([each.weight[1:] for each in mapped.seen])
    assert card["first_token_weight"] == pytest.approx(np.mean(first), abs=1e-5)
    assert card["later_token_weight"] == pytest.approx(later.mean(), abs=1e-5)
    assert card["positions"][1]["weight"] == pytest.approx(np.mean([each.weight[1] for each in mapped.seen]), abs=1e-5)
    for groups in (card["positions"], card["kinds"]):
        assert sum(group["tokens"] for group in groups) == len(first) + len(later)


def test_contexts_mark_tokens_that_it_takes(mapped):
    card = mapped.card
    by_item = {(case.axis, case.item.id): (case, each) for case, each in zip(mapped.cases, mapped.seen, strict=True)}
    heaviest = sorted((each.weight.max() for each in mapped.seen), reverse=True)[:10]
    assert [context["weight"] for context in card["contexts"]] == pytest.approx(heaviest, abs=1e-5)
    shown = card["contexts"] + card["other_contexts"]
    assert len({(each["axis"], each["item"], each["position"]) for each in shown}) == 20
    for context in shown:
        case, seen = by_item[context["axis"], context["item"]]
        assert seen.taken[context["position"]]
        text = byte_tokenizer().decode(case.spans[0].tokens).encode()  # a token for each byte
        assert text[len(text[: context["position"]].decode(errors="ignore").encode()) :].startswith(
            context["token"].encode()
        )
        assert (context["before"] + context["token"] + context["after"]).strip("…") in text.decode()


def test_it_promotes_what_its_own_weights_write(mapped):
    model = mapped.model
    logits = (model.lm_head.weight @ (model.model.norm.weight * sum(each.written for each in mapped.seen))).detach()
    logits = logits[: len(byte_tokenizer())].numpy()
    scores = (logits - logits.mean()) / logits.std()
    assert [each["id"] for each in mapped.card["promotes"]] == np.argsort(-scores)[:12].tolist()
    assert mapped.card["promotes"][0]["score"] == pytest.approx(scores.max(), abs=1e-3)


def test_companions_and_replacements(mapped):
    experts, taken = np.concatenate([e.experts for e in mapped.seen], 1), np.concatenate([e.taken for e in mapped.seen])
    correlations = {
        (layer, expert): np.corrcoef(taken, (experts[layer] == expert).any(1))[0, 1]
        for layer in range(len(experts))
        for expert in np.unique(experts[layer])
        if (layer, expert) != (LAYER, EXPERT) and not (experts[layer] == expert).any(1).all()
    }
    found = {(each["layer"], each["expert"]): each["correlation"] for each in mapped.card["fires_with"]}
    assert list(found.values()) == pytest.approx(sorted(correlations.values(), reverse=True)[:6])
    assert found == pytest.approx({pair: correlations[pair] for pair in found})
    with lesion.mask(mapped.model, {LAYER: [EXPERT]}):
        masked = np.concatenate([hooked(mapped.model, case.spans[0].tokens).experts[LAYER] for case in mapped.cases])
    new = Counter(e for old, now in zip(experts[LAYER], masked, strict=True) for e in set(now) - set(old))
    shares = {each["expert"]: each["share"] for each in mapped.card["replaced_by"]}
    assert max(shares.values()) == max(new.values()) / taken.sum()
    assert shares == {expert: new[expert] / taken.sum() for expert in shares}


def test_the_atlas_pass_keeps_each_tokens_routing(mapped):
    sample = read_sample(RunFolder(mapped.audit.path))
    by_item = {(case.axis, case.item.id): (case, each) for case, each in zip(mapped.cases, mapped.seen, strict=True)}
    assert [text.axis for text in sample.texts[:4]] == ["en", "el", "num", "en"] and len(sample.texts) == len(by_item)
    cases, seen = zip(*(by_item[text.axis, text.item] for text in sample.texts), strict=True)
    assert (sample.experts == np.concatenate([each.experts for each in seen], 1)).all()
    assert np.allclose(sample.shares, np.concatenate([each.shares for each in seen], 1), atol=1e-3)
    whole = [byte_tokenizer().decode(case.spans[0].tokens).rstrip("\ufffd") for case in cases]
    assert ["".join(text.pieces) for text in sample.texts] == whole


def test_only_scored_tokens_count(mapped):
    (tokens,), model = random_items(12), mapped.model
    case = replace(mapped.cases[0], spans=[Span(tuple(tokens), start=4)], skipped=[1, 2])
    engine, ablation = TransformersEngine(model, [tokens], 0), Condition("some", {0: [0, 1, 2, 3], 2: [4]})
    rises = measuring.measure(engine, engine.runner.routers.layout, [case], ablation, lambda _: None).rises
    assert np.flatnonzero(~np.isnan(rises)).tolist() == [4, 7, 8, 9, 10, 11]
    with lesion.mask(model, ablation.experts):
        ablated = plain_nll(model, tokens, start=7)
    assert rises[7:].mean() == pytest.approx(ablated - plain_nll(model, tokens, start=7), abs=2e-6)


def numbers(card):
    fields = [card["rate"], card["weight"], card["effect"]]
    return [card["first_token_weight"], card["later_token_weight"], *(v for each in fields for v in each.values())]


def test_streaming_and_parts_change_nothing(mapped, tmp_path, monkeypatch):
    audit = lesion.load(shutil.copytree(mapped.audit.path, tmp_path / "run", ignore=shutil.ignore_patterns("cards")))
    monkeypatch.setattr(measuring, "MOST_SLOTS", 1500)

    def streamed(name, checkpoint, options, needs, sample):
        return TransformersEngine(StreamedModel(checkpoint, torch.device("cpu")), sample, 1)

    monkeypatch.setattr(lazy_engine, "open_engine", streamed)
    card = card_of(audit, f"{LAYER}.{EXPERT}")
    assert numbers(card) == pytest.approx(numbers(mapped.card), abs=1e-5)
    assert card["replaced_by"] == mapped.card["replaced_by"]
    assert [each["id"] for each in card["promotes"]] == [each["id"] for each in mapped.card["promotes"]]


def test_an_engine_that_hides_tokens_gives_the_rest_and_says_so(mapped, tmp_path, monkeypatch):
    audit = lesion.load(shutil.copytree(mapped.audit.path, tmp_path / "run", ignore=shutil.ignore_patterns("cards")))

    def opaque(executor):
        engine = executor.engine.engine
        return SimpleNamespace(setup=engine.setup, score=engine.score, observe=engine.observe)

    monkeypatch.setattr(Executor, "live_engine", property(opaque))
    card = card_of(audit, f"{LAYER}.{EXPERT}")
    assert numbers(card) == pytest.approx(numbers(mapped.card), abs=1e-5)
    assert not any(card[key] for key in ("contexts", "promotes", "fires_with", "replaced_by")) and card["limits"]
    assert card["hurts"][0]["effect"] == pytest.approx(mapped.card["hurts"][0]["effect"], abs=1e-5)


def test_asking_again_needs_no_model(mapped, tmp_path):
    audit = lesion.load(shutil.copytree(mapped.audit.path, tmp_path / "run"))
    assert card_of(audit, f" 0{LAYER}.{EXPERT}", model=tmp_path / "gone") == mapped.card
    stored = audit.path / "cards" / f"expert-{LAYER}.{EXPERT}.json"
    stored.write_text(json.dumps(mapped.card | {"first_token_weight": 1.0}))
    assert card_of(audit, f"{LAYER}.{EXPERT}") == mapped.card
    fewer = card_of(audit, f"{LAYER}.{EXPERT}", items=1)
    assert fewer["rate"]["en"] == mapped.seen[0].taken.mean() and fewer["effect_ci"]["en"] is None


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({}, "either one expert"),
        ({"name": "1.2", "family": "en"}, "either one expert"),
        ({"name": "1,2"}, "LAYER.EXPERT"),
        ({"name": 1.10}, "as text"),
        ({"name": "9.0"}, "Layer 9"),
        ({"name": "1.99"}, "no expert 99"),
        ({"name": "1.2", "items": 0}, "at least one"),
        ({"family": "en"}, "no registration.json"),
    ],
)
def test_mistakes_are_named(mapped, asked, message):
    with pytest.raises(LesionError, match=message):
        mapped.audit.expert(**asked)


def test_cards_tell_what_was_planted(planted, finished, tmp_path):
    audit = lesion.load(shutil.copytree(finished.path, tmp_path / "run"))
    layer, (member, _) = next(iter(planted[1].modules["beta"].items()))
    card = card_of(audit, f"{layer}.{member}")
    assert card["rate"] == {"alpha": 0, "beta": 1, "gamma": 0, "delta": 0}
    assert card["effect"]["beta"] > 0.02 and abs(card["effect"]["alpha"]) < 1e-6
    assert {each["token"].strip() for each in card["promotes"][:8]} == {f"b{number}" for number in range(8)}
    module = {(layer, expert) for layer, members in planted[1].modules["beta"].items() for expert in members}
    assert {(each["layer"], each["expert"]) for each in card["fires_with"][:3]} == module - {(layer, member)}

    family = card_of(audit, family="beta")
    atlas, members = RunFolder(audit.path).load_atlas(), audit.families["beta"]
    counts = atlas.total("counts")[1]
    assert family["rate"]["beta"] == pytest.approx(counts[atlas.members(members)].sum() / (counts[0].sum() / 4))
    assert max(family["effect"], key=family["effect"].get) == "beta"
    for hurt in family["hurts"]:  # the module's one skill is to know which word follows
        previous = hurt["before"].split()[-1]
        assert hurt["token"].strip() == f"b{(int(previous[-1]) + 1) % 8}"
    page = (audit.path / "report.html").read_text()
    assert "The beta family (" in page and f"Expert {layer}.{member}" in page
    with pytest.raises(LesionError, match="Did you mean 'beta'"):
        audit.expert(family="betta")


def test_a_first_token_expert_is_called_one(tmp_path):
    model = save_tiny("qwen3_moe", tmp_path / "model")
    with torch.no_grad():  # only the start token has the first feature, and only this expert wants it
        model.model.embed_tokens.weight[:, 0] = -1
        model.model.embed_tokens.weight[1, 0] = 1
        model.model.layers[0].mlp.gate.weight[3, 0] = 10
    model.save_pretrained(tmp_path / "model", max_shard_size="100KB")
    byte_tokenizer("<s> $A").save_pretrained(tmp_path / "model")
    audit = run(text_study(tmp_path, 'operator = "zero"' + TOML), tmp_path / "run", until="atlas")
    card = Card(**card_of(audit, "0.3"))
    assert next(gist(card)).startswith("A first-token expert: it takes 100.0%") and card.later_token_weight == 0
    assert {(each.token, each.position) for each in card.contexts} == {("<s>", 0)} and card.kinds[0].name == "special"
    assert not card.replaced_by and "`zero`" in card.limits[0]


def test_a_released_folder_gains_cards_and_texts(tmp_path):
    old = shutil.copytree(Path(__file__).parent / "released" / "format-1", tmp_path / "old")
    before = {path: path.read_bytes() for path in (old / "run").rglob("*") if path.is_file()}
    shown = invoke("expert", old / "run", "--family", "alpha", "--model", old / "model")
    assert "The alpha family" in shown and "⟦" in shown and "Promotes: " in shown
    card = invoke("expert", old / "run", "--family", "alpha", "--json")
    assert max(card["effect"], key=card["effect"].get) == "alpha" and read_sample(RunFolder(old / "run")).texts
    assert all(path.read_bytes() == contents for path, contents in before.items())
    assert not any(lesion.load(old / "run").verify().values())


@pytest.mark.parametrize("name", ["llama4_text", "jetmoe", "gemma4_text", "deepseek_v3"])
def test_other_forms_of_routing_are_heard(name):
    model, texts = tiny(name), [tuple(text) for text in random_items(9, 5, 7)]
    texts.append(texts[0])
    with lesion.record(model, tokens=True) as routing, torch.no_grad():
        for text in texts:
            model(torch.tensor([text]))
    engine, jobs = TransformersEngine(model, texts, 0), [Job([Span((*text, 0)) for text in texts], [BASELINE])]
    (plain,) = engine.score(jobs, lambda _: None)
    with listening(engine, texts, {routing.layers[-1]: [int(routing.experts[-1, 0, 0])]}) as heard:
        (scores,) = engine.score(jobs, lambda _: None)
    assert (scores == plain).all() and (np.sort(heard.routed.experts) == np.sort(routing.experts)).all()
    assert logit_lens(engine, heard.written).std() > 0


def test_kinds_of_token():
    tokenizer = byte_tokenizer()
    assert token_pieces(tokenizer, tokenizer("a中 ")["input_ids"]) == ["a", "", "", "中", " "]
    kinds = {
        (" cat", "e"): "start of a word",
        ("cat", "("): "start of a word",
        ("ि", "क"): "rest of a word",
        ("中", ""): "part of a character",
        ("中文", "。"): "CJK characters",
        (" ٣", "a"): "digits",
        ("\n ", "a"): "whitespace",
        (" +=", "a"): "punctuation or symbol",
    }
    assert {pair: kind_of(*pair) for pair in kinds} == kinds


@pytest.mark.vllm
@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_real_vllm_gives_the_same_figures_and_names_what_it_cannot(arguments, tmp_path):  # noqa: F811
    save_tiny("qwen3_moe", tmp_path / "model", **SIZES, norm_topk_prob=True)
    ours = card_of(run(text_study(tmp_path), tmp_path / "ours", until="atlas"), "1.2")
    audit = run(text_study(tmp_path, 'engine = "vllm"' + TOML), tmp_path / "vllm", until="atlas", vllm=arguments)
    theirs = card_of(audit, "1.2", vllm=arguments)
    assert numbers(theirs) == pytest.approx(numbers(ours), abs=1e-4)
    assert not theirs["contexts"] and theirs["hurts"] and theirs["limits"][0].startswith("vLLM shows neither")
