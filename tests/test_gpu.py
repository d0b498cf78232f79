"""The fused path on whole models. Needs a CUDA GPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from architectures import candidates, random_items, save_tiny, tiny

import lesion
from lesion.core.attribution import Attribution
from lesion.core.conditions import BASELINE, Condition
from lesion.core.requests import Span
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf import engine as engine_module
from lesion.engines.hf.batch import Batch
from lesion.engines.hf.engine import TransformersEngine
from lesion.engines.hf.memory import Footprint
from lesion.engines.hf.replay import Recording
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Job
from lesion.routing.edits import compile_edits
from lesion.routing.selection import Selection

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
ITEMS = random_items(200, 3, 90, 41)
SPANS = [Span(tuple(item)) for item in ITEMS]


@pytest.fixture(autouse=True)
def always_fused(monkeypatch):
    monkeypatch.setattr(engine_module, "WORTH_COMPILING", 0)


@pytest.mark.parametrize("name", [name for name in candidates() if name != "doge"])
def test_half_precision_on_the_gpu_is_near_fp32(name):
    model = tiny(name).cuda()
    exact = lesion.nll(model, ITEMS, [{}, [1, 6]])
    kept = {
        key for key, _ in model.named_parameters() if any(part in key for part in model._get_dtype_plan(torch.bfloat16))
    }
    for key, weight in model.named_parameters():
        weight.data = weight.data if key in kept else weight.data.bfloat16()
    for key, buffer in model.named_buffers():
        buffer.data = buffer.data.bfloat16() if "decay" in key or "slope" in key else buffer.data
    scores = lesion.nll(model, ITEMS, [{}, [1, 6], []])
    np.testing.assert_allclose(scores[:2, [0, 2, 3]], exact[:, [0, 2, 3]], atol=0.02)
    assert (scores[0] == scores[2]).all()
    engine = TransformersEngine(model, ITEMS, 1)
    print(name, engine.runner.mode, engine.setup.notes)
    assert engine.runner.mode.fused or engine.runner.dtype == torch.float32
    assert not any("dropped" in note for note in engine.setup.notes)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "deepseek_v3", "lfm2_moe", "qwen3_5_moe_text"])
def test_replayed_layers_give_each_conditions_own_scores(name, monkeypatch):
    engine, replays, replay = TransformersEngine(tiny(name).cuda().bfloat16(), ITEMS, 1), [], Recording.replay
    monkeypatch.setattr(Recording, "replay", lambda *given: replays.append(1) or replay(*given))
    conditions = [BASELINE] + [
        Condition(f"{operator}{expert}", {1 + expert % 2: [expert], 3: [expert]}, operator)
        for operator in ("mask", "zero", "inject")
        for expert in range(4)
    ]
    together = next(engine.score([Job(SPANS, conditions)], lambda _: None))
    assert len(replays) > len(conditions)
    alone = np.concatenate(list(engine.score([Job(SPANS, [each]) for each in conditions], lambda _: None)))
    assert (together == alone).all() and len(np.unique(together, axis=0)) > len(conditions) / 2


def test_a_leak_in_a_replayed_layer_stops_the_run(monkeypatch):
    engine, without = TransformersEngine(tiny("qwen3_moe").cuda().bfloat16(), ITEMS, 1), Selection._table
    spared = torch.arange(12, device="cuda") != 5
    monkeypatch.setattr(Selection, "_table", lambda *given: without(*given) & spared)
    conditions = [Condition(str(expert), {0: [expert]}) for expert in range(6)]
    next(engine.score([Job(SPANS, conditions[:5])], lambda _: None))
    with pytest.raises(lesion.RunError, match="leaked in layer 0"):
        next(engine.score([Job(SPANS, conditions)], lambda _: None))


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "kimi_linear", "granitemoehybrid", "lfm2_moe", "jamba"])
def test_packed_recurrent_layers_match_each_text_alone(name):
    model = tiny(name).requires_grad_(False)
    for key, weight in model.named_parameters():
        if weight.ndim > 1 and "mlp" not in key and "expert" not in key:
            weight.normal_(0, 0.1)  # so that these layers weigh in the result
    # On the processor transformers uses plain torch, which shares no kernel with what is tested.
    alone = torch.cat([model.model(torch.tensor([item[:-1]]), use_cache=False)[0][0] for item in ITEMS])
    runner = TransformersEngine(model.cuda().half(), ITEMS, 1).runner
    assert runner.mode.packed
    with runner.engaged():
        ours = runner.stack.whole(Batch(SPANS, True, runner.device))[0].cpu()
    errors = (ours - alone).norm(dim=1) / alone.norm(dim=1)
    # Rounding tips a few tokens' routing. Mixing would show most at the start of the second text.
    assert errors.quantile(0.7) < 0.02 and errors[199:204].median() < 0.02


def test_a_layer_never_waits_for_the_device():
    runner = TransformersEngine(tiny("qwen3_moe").cuda().bfloat16(), ITEMS, 1).runner
    batch, layout = Batch(SPANS, True, runner.device), runner.routers.layout
    assert runner.mode.packed and runner.mode.fused
    with runner.engaged():
        runner.steering.edits = compile_edits([Condition("", layout.resolve([1]))], layout, runner.device)
        hidden, calls = runner.stack.enter(batch)
        runner.stack.step(0, hidden, calls)  # the first reads the model's mask
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert runner.stack.step(1, hidden, calls).shape[:2] == batch.shape
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_spilled_hidden_states_change_no_score(tmp_path, monkeypatch):
    save_tiny("qwen3_moe", tmp_path)
    checkpoint, device = Checkpoint(str(tmp_path), dtype="bfloat16"), torch.device("cuda", 0)
    job = Job(SPANS, [BASELINE, Condition("early", {0: [1]}), Condition("late", {2: [3, 4]})])
    jobs = [job, replace(job, spans=SPANS[1:])]
    resident = list(TransformersEngine(checkpoint.load(device), ITEMS, 1).score(jobs, lambda _: None))
    monkeypatch.setattr(Footprint, "state_room", lambda *_: 0)
    streamed = TransformersEngine(StreamedModel(checkpoint, device), ITEMS, 1).score(jobs, lambda _: None)
    assert all((ours == theirs).all() for ours, theirs in zip(streamed, resident, strict=True))


def test_the_atlas_and_the_causal_estimate_match_the_processors():
    model = tiny("granitemoe")
    engines = [TransformersEngine(each, ITEMS, 1) for each in (model, tiny("granitemoe").cuda().half())]
    for measure in (
        lambda e: e.observe(ITEMS, lambda _: None).saliency,
        lambda e: e.attribute(ITEMS, Attribution(), lambda _: None),
    ):
        assert np.corrcoef([measure(engine).ravel() for engine in engines])[0, 1] > 0.9
