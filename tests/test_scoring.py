import json
from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from architectures import byte_tokenizer, plain_nll, random_items, save_tiny, tiny
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import lesion
from lesion.core.batching import batches, like_lengths
from lesion.core.conditions import BASELINE, Condition
from lesion.core.requests import Prompt, Span, span_means
from lesion.discovery.probe import EngineProbe
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf import selftest
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.hf.fast import cpu
from lesion.engines.hf.runner import Runner
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Job
from lesion.metrics.tokens import encode

MODEL = tiny("granitemoe", logits_scaling=3.0)
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def silently(_):
    pass


@given(st.lists(st.integers(1, 300), min_size=1, max_size=80), st.integers(1, 900), st.booleans())
def test_batches_hold_every_item_once_within_the_budget(lengths, budget, padded):
    groups = batches(lengths, budget, padded)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    for sizes in ([lengths[index] for index in group] for group in groups):
        assert len(sizes) == 1 or (len(sizes) * max(sizes) if padded else sum(sizes)) <= budget


@given(st.lists(st.integers(1, 300), min_size=1, max_size=8), st.integers(0, 300))
def test_no_way_to_split_by_length_pads_less(lengths, overhead):
    def cost(groups):
        return sum(overhead + len(group) * max(group) for group in groups if len(group))

    groups, ordered = like_lengths(lengths, overhead), np.sort(lengths)
    assert sorted(index for group in groups for index in group) == list(range(len(lengths)))
    ways = [np.split(ordered, np.flatnonzero(cuts)) for cuts in product((0, 1), repeat=len(lengths))]
    assert cost([[lengths[index] for index in group] for group in groups]) == min(map(cost, ways))


def test_a_padded_model_runs_a_job_in_batches_of_like_length(monkeypatch):
    model, items = tiny("deepseek_v32", num_hidden_layers=2), random_items(4, 100, 9, 6, 90, 5)
    engine, shapes, score = TransformersEngine(model, items, 0), [], Runner.score
    monkeypatch.setattr(Runner, "score", lambda r, tasks, a: shapes.append(tasks[0].batch.shape) or score(r, tasks, a))
    spans = [Span(tuple(item), start=2) for item in items]
    scores = next(engine.score([Job(spans, [BASELINE])], silently))
    assert shapes == [(2, 99), (4, 8)]
    np.testing.assert_allclose(span_means(scores, spans)[0], [plain_nll(model, item, 2) for item in items], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama4_text", dict(attention_chunk_size=30, floor_scale=28, attn_scale=5.0)),
        ("gpt_oss", dict(sliding_window=30)),
        ("qwen2_moe", {}),
        ("qwen3_5_moe_text", {}),
        ("granitemoehybrid", {}),
        ("minimax", {}),
    ],
)
def test_packed_texts_longer_than_the_self_tests_score_as_they_do_alone(name, settings):
    model, items = tiny(name, **settings), random_items(9, 150, 40, 3, 70)
    for key, weight in model.named_parameters():
        if weight.ndim > 1 or "sinks" in key or "bias" in key:
            weight.data.normal_(0, 0.2)  # so that attention weighs in the result
    assert TransformersEngine(model, items, 0).setup.packed
    np.testing.assert_allclose(lesion.nll(model, items)[0], [plain_nll(model, item) for item in items], atol=1e-5)


@given(st.lists(st.lists(st.integers(0, 3), max_size=2, unique=True), min_size=1, max_size=9), st.integers(1, 4))
def test_a_probe_gives_each_of_many_sets_its_own_scores_on_a_few_texts(members, count):
    items = random_items(3, 9, 5, 9)[:count]
    sets = [{at % 2: sorted(each)} if each else {} for at, each in enumerate(members)]
    found = EngineProbe(TransformersEngine(MODEL, items, 0), items).nll(sets, range(count))
    for experts, row in zip(sets, found, strict=True):
        with lesion.mask(MODEL, experts) if experts else nullcontext():
            np.testing.assert_allclose(row, [plain_nll(MODEL, item) for item in items], atol=1e-5)


@pytest.mark.parametrize("name", ["deepseek_v32", "glm_moe_dsa"])
def test_an_indexer_is_skipped_only_where_it_would_select_every_token(name, monkeypatch):
    # With few heads, many scores are 0, and a row's width decides among them.
    model, items = tiny(name, index_topk=16, index_n_heads=32), random_items(70, 18, 17, 9, 3)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 0.2)
    expected, widths = [plain_nll(model, item) for item in items], []
    engine, kind = TransformersEngine(model, items, 0), type(model.model.layers[0].self_attn.indexer)
    plain = kind.forward

    def counted(self, hidden_states, **kwargs):
        widths.append(hidden_states.shape[1])
        return plain(self, hidden_states, **kwargs)

    monkeypatch.setattr(kind, "forward", counted)
    scores = engine.score([Job([Span(tuple(item))], [BASELINE]) for item in items], silently)
    np.testing.assert_allclose([each.mean() for each in scores], expected, atol=1e-5)
    assert min(widths) == 16 and widths.count(16) == 1 < widths.count(17)


@pytest.mark.parametrize("wrong", [False, True])
def test_a_model_that_amplifies_rounding_is_judged_layer_by_layer(wrong, monkeypatch):
    monkeypatch.setitem(selftest.TOLERANCE, torch.bfloat16, 1e-9)
    monkeypatch.setattr(selftest, "MOST_AMPLIFIED", 1e12)
    if wrong:  # attention that forgets its sinks
        attend = cpu.attend
        monkeypatch.setattr(cpu, "attend", lambda *given: attend(*given[:5], None, None))
    model = tiny("gpt_oss").bfloat16()
    for layer in model.model.layers:
        layer.self_attn.sinks.data.fill_(3)
        layer.self_attn.o_proj.weight.data.mul_(20)
    mode = TransformersEngine(model, random_items(24, 24, 24), 0).runner.mode
    assert mode.fused and mode.packed != wrong


def test_gemma_4_streams_unless_its_layers_share_keys(tmp_path):
    items, job = random_items(9, 4), [Condition("a", {1: [2]}), BASELINE]
    model = save_tiny("gemma4_text", tmp_path / "plain")
    engine = TransformersEngine(StreamedModel(Checkpoint(str(tmp_path / "plain")), torch.device("cpu")), items, 0)
    spans = [Span(tuple(item)) for item in items]
    scores = span_means(next(engine.score([Job(spans, job)], silently)), spans)
    engine.close()
    with lesion.mask(model, {1: [2]}):
        np.testing.assert_allclose(scores[0], [plain_nll(model, item) for item in items], atol=1e-5)
    np.testing.assert_allclose(scores[1], [plain_nll(model, item) for item in items], atol=1e-5)
    sharing = tiny("gemma4_text", num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2)
    assert not TransformersEngine(sharing, items, 0).runner.mode.layerwise


@given(st.lists(st.lists(st.integers(3, 6), min_size=2, max_size=6), min_size=1, max_size=5))
def test_scores_do_not_depend_on_neighbours(items):
    np.testing.assert_allclose(lesion.nll(MODEL, items)[0], [plain_nll(MODEL, item) for item in items], atol=1e-5)


def test_granite_matches_physical_deletion(shared):
    reference = json.loads((shared / "reference" / "granite_nll.json").read_text())
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    scores = lesion.nll(model, reference["items"], reference["masks"], tokenizer=tokenizer)
    np.testing.assert_allclose(scores, reference["nll"], atol=1e-3)


@pytest.mark.parametrize(("prompt", "completion"), [("hello wor", "ld"), ("ends in a space ", "x"), ("今天天", "气")])
def test_a_completion_that_joins_its_prompt_is_scored(prompt, completion):
    span = encode(transformers.AutoTokenizer.from_pretrained(GRANITE), prompt, completion).span
    assert 1 <= span.scored < len(span.tokens)


def test_only_the_completion_is_scored():
    tokenizer = byte_tokenizer()
    score = lesion.nll(MODEL, [("ab", "cde")], tokenizer=tokenizer)[0, 0]
    assert score == pytest.approx(plain_nll(MODEL, tokenizer("abcde").input_ids, start=2), abs=1e-5)


@pytest.mark.parametrize(("template", "text", "bos"), [("<s> $A", "hi", 1), ("<s> $A", "<s>hi", 1), (None, "hi", 0)])
def test_there_are_never_two_bos_tokens(template, text, bos):
    assert encode(byte_tokenizer(template), "", text).span.tokens.count(1) == bos


@given(st.text("aβ中 ", max_size=20), st.text("aβ中 ", min_size=1, max_size=20), st.integers(4, 40))
def test_cutting_keeps_the_bos_and_some_of_the_completion(prompt, completion, most):
    encoded = encode(byte_tokenizer("<s> $A"), prompt, completion, most)
    assert encoded.span.tokens[0] == 1 and len(encoded.span.tokens) <= most
    assert encoded.span.scored >= min(len(completion.encode()), most // 2)
    assert completion.startswith("".join(encoded.pieces))
    assert encoded.cut == (1 + len((prompt + completion).encode()) > most)


@pytest.mark.parametrize(
    ("items", "message"), [(["a"], "no token to score"), ([[1, 999]], "outside"), ([3], "not a text")]
)
def test_bad_items_are_named(items, message):
    with pytest.raises(lesion.LesionError, match=message):
        lesion.nll(MODEL, items, [{}], tokenizer=byte_tokenizer())


def test_in_bf16_a_mask_that_changes_nothing_gives_exactly_zero():
    model, items = tiny("granitemoe").bfloat16(), random_items(3, 4)
    with lesion.record(model) as routing:
        for item in items:
            model(torch.tensor([item]))
    unused = {3: [int(routing.counts[3].argmin())]}
    assert routing.counts[3].min() == 0
    clean, masked, empty, idle = lesion.nll(model, items, [{}, [1, 2, 3], [], unused])
    assert (clean == empty).all() and (clean == idle).all() and (clean != masked).any()
    assert (lesion.nll(model, items, [[1, 2, 3]]) == masked).all()


def test_widened_products_round_like_native_ones(monkeypatch):
    monkeypatch.setattr(cpu, "is_emulated", lambda dtype: dtype != torch.float32)
    rows, weight = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert (cpu.linear(rows, weight) == torch.nn.functional.linear(rows, weight)).float().mean() > 0.99


def test_logits_are_never_held_whole():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    model, item = tiny("granitemoe", vocab_size=100_003, num_hidden_layers=1), random_items(600)[0]
    item[5:8] = [2048, 100_002, 99_968]
    with Largest() as largest:
        score = lesion.nll(model, [item])[0, 0]
    assert largest.elements < 600 * 100_003 / 10
    assert score == pytest.approx(plain_nll(model, item), abs=1e-4)


def test_the_processors_fast_path_slices_the_output_layer(monkeypatch):
    model, item = tiny("granitemoe", vocab_size=5000, num_hidden_layers=1), random_items(9)[0]
    engine, widths, linear = TransformersEngine(model, [item], 0), [], cpu.linear
    assert engine.runner.mode.fused

    def watched(rows, weight, bias=None):
        widths.append(len(weight))
        return linear(rows, weight, bias)

    monkeypatch.setattr(cpu, "linear", watched)
    scores = next(engine.score([Job([Span(tuple(item))], [BASELINE])], silently))
    assert max(widths) == 2048 and scores.mean() == pytest.approx(plain_nll(model, item), abs=1e-5)


def test_a_streamed_model_has_a_path_of_its_own(tmp_path):
    model, items = save_tiny("granitemoe", tmp_path), random_items(9)
    streamed = TransformersEngine(StreamedModel(Checkpoint(str(tmp_path)), torch.device("cpu")), items, 0)
    streamed.close()
    assert TransformersEngine(model, items, 0).setup.path == "transformers on cpu, packed, sorted experts"
    assert streamed.setup.path == "transformers on cpu, packed, sorted experts, streamed"


@pytest.mark.parametrize("name", ["granitemoe", "lfm2_moe", "olmoe"])
def test_shared_layers_and_skipped_items_change_no_score(name):
    model, items = tiny(name), random_items(3, 5, 2, 12)
    alone = [Condition(f"{layer}.{expert}", {layer: [expert]}) for layer in (1, 3) for expert in range(6)]
    scores = next(
        TransformersEngine(model, items, 0).score([Job([Span(tuple(item)) for item in items], alone, True)], silently)
    )
    for condition, row in zip(alone, scores, strict=True):
        with lesion.mask(model, condition.experts):
            assert row.sum() == pytest.approx(sum(plain_nll(model, item) * (len(item) - 1) for item in items), abs=1e-4)


def test_running_out_of_memory_splits_conditions_and_never_batches(monkeypatch):
    items, masks = random_items(9, 4), [[expert] for expert in range(5)]
    expected, score, most = lesion.nll(MODEL, items, masks), Runner.score, 2

    def cramped(runner, tasks, advance):
        if len(tasks[0].conditions) > most:
            raise torch.OutOfMemoryError
        return score(runner, tasks, advance)

    monkeypatch.setattr(Runner, "score", cramped)
    assert (lesion.nll(MODEL, items, masks) == expected).all()
    most = 0
    with pytest.raises(lesion.RunError, match="Finished work is kept"):
        lesion.nll(MODEL, items, masks)


def test_a_wrong_fast_path_is_dropped(monkeypatch):
    monkeypatch.setattr(cpu, "experts_forward", lambda _, __, hidden, *___: hidden.roll(1, -1))
    model, items = tiny("granitemoe"), random_items(9)
    assert "library" in TransformersEngine(model, items, 0).setup.path
    assert lesion.nll(model, items)[0, 0] == pytest.approx(plain_nll(model, items[0]), abs=1e-5)


def test_the_atlas_matches_record_on_each_text():
    items = random_items(3, 60, 7)
    engine = TransformersEngine(MODEL, items, 0)
    seen = engine.observe(items, silently)
    assert (engine.observe(items, silently).mass == seen.mass).all()
    for item, counts, mass in zip(items, seen.counts, seen.mass, strict=True):
        with lesion.record(MODEL) as routing:
            MODEL(torch.tensor([item]))
        assert (counts == routing.counts).all()
        np.testing.assert_allclose(mass, routing.mass, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "cohere2_vision", "lfm2_moe"])
def test_a_mixed_batch_writes_what_each_condition_writes_alone(name):
    model, tokenizer, items = tiny(name), byte_tokenizer(), random_items(4, 19, 11)
    tokenizer.decode = lambda ids, **_: "".join(f"{token} " for token in ids)
    model.generation_config.repetition_penalty = 5.0
    layers = dict.fromkeys((1, 2, 3), [0, 5, 9])
    conditions = [BASELINE, Condition("m", layers), Condition("z", layers, "zero"), Condition("i", {2: [4]}, "inject")]
    engine = TransformersEngine(model, items, 0, tokenizer)
    engine.setup = replace(engine.setup, batch_tokens=96)
    written = engine.generate([Prompt(tuple(item), 6) for item in items], conditions)
    for condition, completions in zip(conditions, written, strict=True):
        steer = (
            lesion.inject(model, condition.experts)
            if condition.name == "i"
            else lesion.mask(model, condition.experts, condition.operator)
        )
        with steer:
            alone = [
                model.generate(input_ids=torch.tensor([item]), max_new_tokens=6, repetition_penalty=1.0)[0, len(item) :]
                for item in items
            ]
        assert [each.text for each in completions] == [tokenizer.decode(row[row != 2].tolist()) for row in alone]
    assert written[0] != written[1]


def test_sampling_is_seeded_by_item_and_stop_strings_cut():
    tokenizer = byte_tokenizer()
    engine = TransformersEngine(MODEL, random_items(5), 0, tokenizer)
    prompts = [Prompt(tuple(tokenizer("ab").input_ids), 20, temperature=1.0, seed=seed) for seed in (1, 2)]
    first, again = engine.generate(prompts, [BASELINE, Condition("same")])
    assert first == again and first[0] != first[1] and first[0].cut_off
    assert engine.generate(prompts[1:], [BASELINE])[0] == first[1:]
    stop = next(letter for letter in first[0].text[2:] if letter.isascii())
    stopped = engine.generate([replace(prompts[0], stop=(stop,))], [BASELINE])[0][0]
    assert stopped.text == first[0].text.partition(stop)[0] and not stopped.cut_off
