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
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Job
from lesion.routing.edits import compile_edits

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
    print(name, TransformersEngine(model, ITEMS, 1).setup.path)


def test_a_batch_never_waits_for_the_device():
    runner = TransformersEngine(tiny("qwen3_moe").cuda().bfloat16(), ITEMS, 1).runner
    batch, layout = Batch(SPANS, True, runner.device), runner.routers.layout
    assert runner.mode.packed and runner.mode.fused
    with runner.engaged():
        runner.steering.edits = compile_edits([Condition("", layout.resolve([1]))], layout, runner.device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert runner.stack.whole(batch).shape[:2] == batch.shape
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
