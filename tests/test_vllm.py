"""Real vLLM against the transformers engine. Without a GPU it needs the stand-in CPU kernels in the reference data."""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from architectures import save_tiny
from studies import TOML, scores_of, text_study

import lesion

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM is not installed"),
]
SIZES = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64, "moe_intermediate_size": 64}
# vLLM's window for Cohere is one token wider than transformers', so items must be shorter than it, as real ones are.
MODELS = {"qwen3_moe": {"norm_topk_prob": True}, "cohere2_moe": {"sliding_window": 4096}, "glm4_moe": {}}
WRITING = (
    '[passes.writing]\ndata = "{axis}.jsonl"\naxes = ["en", "el"]\nitems = 8\nmetric = "echo"\nmax_new_tokens = 3\n'
)


@pytest.fixture
def arguments(monkeypatch, request):
    environment = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    folders, settings = [Path(__file__).parent], {}
    if not torch.cuda.is_available():
        environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        folders.append(request.getfixturevalue("shared") / "vllm")
        settings = {"worker_cls": "cpu_worker.Worker", "kv_cache_memory_bytes": 2**26, "block_size": 32}
    for name, value in (environment | {"PYTHONPATH": os.pathsep.join(map(str, folders))}).items():
        monkeypatch.setenv(name, value)
    for folder in folders:
        monkeypatch.syspath_prepend(folder)
    return settings | {"max_num_seqs": 8, "max_num_batched_tokens": 256}


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *(pytest.param(name, {"tensor_parallel": size}, id=f"{name}-tp{size}") for name in MODELS for size in (1, 2)),
        pytest.param("qwen3_moe", {"tensor_parallel": 2, "expert_parallel": True}, id="qwen3_moe-ep2"),
        pytest.param("qwen3_moe", {"pipeline_parallel": 2}, id="qwen3_moe-pp2"),
    ],
)
def test_a_whole_run_matches_transformers(name, layout, arguments, tmp_path):
    save_tiny(name, tmp_path / "model", **SIZES, **MODELS[name])
    lesion.add_metric("echo", prompt=lambda item: item.text, grade=lambda _, output: len(output) % 2)
    ours = lesion.run(text_study(tmp_path, TOML + WRITING), tmp_path / "transformers")
    theirs = lesion.run(
        text_study(tmp_path, 'engine = "vllm"' + TOML + WRITING), tmp_path / "vllm", vllm=arguments, **layout
    )
    assert theirs.families == ours.families
    np.testing.assert_allclose(
        np.load(theirs.path / "atlas.npz")["mass"], np.load(ours.path / "atlas.npz")["mass"], atol=1e-3
    )
    np.testing.assert_allclose(scores_of(theirs), scores_of(ours), atol=1e-4)
    assert sorted(theirs.scores["output"].dropna()) == sorted(ours.scores["output"].dropna())
    print("largest difference", (scores_of(theirs) - scores_of(ours)).abs().max())


def test_a_worker_left_unmasked_stops_the_run(arguments, tmp_path):
    save_tiny("qwen3_moe", tmp_path / "model", **SIZES)
    faulty = arguments | {"worker_extension_cls": "vllm_faults.SecondWorkerUnmasked"}
    with pytest.raises(lesion.RunError, match="worker 1 did not apply"):
        lesion.run(text_study(tmp_path, 'engine = "vllm"' + TOML), tmp_path / "out", vllm=faulty, tensor_parallel=2)
    assert not list(tmp_path.glob("out/scores/*.parquet"))


@pytest.mark.parametrize("name", ["hy_v3", "hunyuan_v1_moe"])  # routed before vLLM's router is called, and within it
def test_external_routing_in_the_transformers_back_end_is_refused_before_the_atlas(name, arguments, tmp_path):
    save_tiny(name, tmp_path / "model", **SIZES)
    study = text_study(tmp_path, 'engine = "vllm"' + TOML)
    with pytest.raises(lesion.LesionError, match='external routing. Set engine = "transformers"'):
        lesion.run(study, tmp_path / "out", vllm=arguments | {"model_impl": "transformers"})
    assert not list(tmp_path.glob("out/atlas*"))


def test_the_critical_expert_is_found(planted, arguments, tmp_path):
    from studies import planted_study

    study = planted_study(planted[0], engine="vllm", atlas={"data": "atlas/{axis}.jsonl", "items": 8})
    critical = lesion.run(study, tmp_path, until="register", vllm=arguments).registration["critical"]
    assert critical == {str(layer): members for layer, members in planted[1].critical.items()}
