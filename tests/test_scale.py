"""The same study streamed, over several ranks, split by a device map, and quantized."""

import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
import transformers
from architectures import plain_nll, random_items, save_tiny
from studies import TOML, scores_of, text_study
from test_run import run, wait_for_scores

import lesion
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf import memory
from lesion.engines.hf.streaming.model import StreamedModel
from lesion.engines.protocol import Options
from lesion.tools.check import examine


@pytest.fixture
def streaming(monkeypatch):
    """Tiny models always fit, so they are made to look large."""
    real = memory.footprint
    monkeypatch.setattr(
        "lesion.engines.hf.opening.footprint",
        lambda *given: memory.Footprint(**vars(real(*given)) | {"weights": 10**15}),
    )


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_moe", "cohere2_vision", "deepseek_v3", "gpt_oss", "lfm2_moe"])
def test_streamed_scores_match_resident_ones(name, tmp_path, request, monkeypatch):
    save_tiny(name, tmp_path / "model")
    study, until = text_study(tmp_path), {"progress": False}
    monkeypatch.setattr(lesion.Audit, "_write_page", lambda _: None)
    resident = lesion.run(study, tmp_path / "resident", **until)
    request.getfixturevalue("streaming")
    monkeypatch.setattr(memory.Footprint, "state_room", lambda *_: 300_000)  # so that conditions run in waves
    held, hold = [], StreamedModel._place

    def watched(streamed, weights):
        hold(streamed, weights)
        held.append(sum(not next(layer.parameters()).is_meta for layer in streamed.routers.layers if layer._modules))

    monkeypatch.setattr(StreamedModel, "_place", watched)
    streamed = lesion.run(study, tmp_path / "streamed", **until)
    assert max(held) == 1 and streamed.families == resident.families
    np.testing.assert_allclose(scores_of(streamed), scores_of(resident), atol=1e-4)
    assert examine(Checkpoint(str(tmp_path / "model")), Options()).exact


def test_what_streaming_cannot_do_is_refused(tmp_path, streaming):
    save_tiny("zaya", tmp_path / "model")
    with pytest.raises(lesion.LesionError, match="layers share state"):
        run(text_study(tmp_path), tmp_path / "a")
    with pytest.raises(lesion.LesionError, match="Even one layer at a time"):
        run(text_study(tmp_path), tmp_path / "b", memory="1MB")
    lesion.add_metric("any", prompt=lambda item: item.text, grade=lambda *_: 1)
    with pytest.raises(lesion.LesionError, match="cannot generate"):
        run(text_study(tmp_path, TOML + 'metric = "any"'), tmp_path / "c")


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path, request):
    model = save_tiny("granitemoe", tmp_path / "model")
    model.save_pretrained(
        tmp_path / "model", state_dict={k: v for k, v in model.state_dict().items() if "2.self_attn.q" not in k}
    )
    for out in ("resident", "streamed"):
        with pytest.raises(lesion.LesionError, match="lacks 1 weights"):
            run(text_study(tmp_path), tmp_path / out)
        request.getfixturevalue("streaming")


def test_a_model_split_by_a_device_map_scores_the_same(tmp_path):
    whole, items = save_tiny("qwen3_moe", tmp_path / "model"), random_items(9, 4)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "model.layers.0"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.layers.3", "lm_head"], "disk")
    split = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "off"
    )
    with lesion.mask(whole, [1, 2]):
        np.testing.assert_allclose(
            lesion.nll(split, items, [[1, 2]])[0], [plain_nll(whole, item) for item in items], atol=1e-5
        )


WATCHED = """
# A network file system remembers a miss, so the second rank's every look into the run folder is noted.
import os, sys
from lesion.cli import main

def stat(path, *args, real=os.stat, **kwargs):
    if str(path).startswith(sys.argv[-1]):
        with open(__file__.replace(".py", ".log"), "a") as log:
            print(os.access(path, os.F_OK), path, file=log)
    return real(path, *args, **kwargs)

if os.environ["RANK"] == "1":
    os.stat = stat
main()
"""


def test_two_ranks_give_one_ranks_verdict_also_after_one_is_killed(tmp_path, monkeypatch):
    save_tiny("granitemoe", tmp_path / "model")
    more = "".join(f'[passes.p{n}]\ndata = "{{axis}}.jsonl"\nmax_tokens = {12 + n}\n' for n in range(8))
    study = text_study(tmp_path, TOML + more, items=60)
    run(study, tmp_path / "one")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")

    def launch():
        with socket.create_server(("127.0.0.1", 0)) as free:
            loopback = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        ranks = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
        arguments = [tmp_path / "watched.py", "run", study, "--out", tmp_path / "two"]
        return subprocess.Popen([*ranks, *arguments], stdout=subprocess.PIPE, text=True)

    (tmp_path / "watched.py").write_text(WATCHED)

    with launch() as launcher:
        wait_for_scores(launcher, tmp_path / "two")
        psutil.Process(launcher.pid).children()[-1].kill()
    assert launcher.returncode and not (tmp_path / "two" / "verdict.json").exists()
    with launch() as launcher:
        assert launcher.stdout.read().count("Report:") == 1
    assert (tmp_path / "two" / "verdict.json").read_bytes() == (tmp_path / "one" / "verdict.json").read_bytes()
    looked_for = [line.split(" ", 1) for line in (tmp_path / "watched.log").read_text().splitlines()]
    assert looked_for and not [path for found, path in looked_for if found == "False"]
