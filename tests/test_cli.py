import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import transformers
from architectures import byte_tokenizer, save_tiny
from studies import command, planted_study, text_study
from typer.testing import CliRunner

import lesion
from lesion.cli import app
from lesion.items.pools import read_pools
from lesion.items.sampling import draw_samples
from lesion.study.presets import PRESETS


def invoke(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_help_and_reading_results_import_no_torch(finished):
    program = f"""
import sys, lesion.cli
assert not {{"numpy", "torch"}} & set(sys.modules)
lesion.load({str(finished.path)!r}).figures
assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_mistake_gives_one_line_and_status_2(tmp_path):
    result = command("run", tmp_path / "absent.toml", "--out", tmp_path / "out")
    assert result.returncode == 2 and result.stderr.count("\n") == 1 and "absent.toml" in result.stderr


def test_each_command_on_one_run(tmp_path):
    save_tiny("deepseek_v3", tmp_path / "model")
    study, out = text_study(tmp_path), tmp_path / "out"
    assert "group-limited" in invoke("check", tmp_path / "model")
    plan = invoke("run", study, "--dry-run", "--json")
    assert "Time: roughly" in invoke("run", study, "--dry-run") and not out.exists()
    assert "Stopped after atlas" in invoke("run", study, "--out", out, "--until", "atlas")
    early = invoke("families", out, "--json")
    assert "deposit" in invoke("run", study, "--out", out, "--until", "register")
    verdict = invoke("run", study, "--out", out, "--json")
    audit = lesion.load(out)
    assert verdict == audit.verdict == invoke("report", out, "--json", "--export", tmp_path / "paper")
    assert early["families"] == audit.registration["families"]
    assert plan["work"]["first"]["token_passes"] == (audit.scores["tokens"] + 1).sum()
    assert "exploratory" in invoke(
        "families", out, "--method", "lift", "--scope", "tied", "--size", "2", "--exclude", "1,2"
    )
    assert "shared core" in invoke("dose", out, "--family", "en", "--draws", "2")
    assert len(invoke("scan", out, "--window", "2", "--json")["experiments"]) == 3
    assert "gate mass" in invoke("inject", out, "--family", "el", "--strength", "2", "--prompt", "ab")
    assert invoke("verify", out, "--json")["ok"]

    other = shutil.copytree(out, tmp_path / "other")
    verdict["families"]["el"]["verdict"] = "robust"
    (other / "verdict.json").write_text(json.dumps(verdict))
    assert "FAILED" in invoke("verify", other, status=1)
    assert "Flipped: el, verdict" in invoke("compare", out, other)


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_draw_their_items_from_a_local_folder(preset, shared, tmp_path):
    if not shutil.which("bwrap"):
        pytest.skip("bubblewrap is not installed")
    invoke(
        "init",
        preset,
        "--model",
        "some/model",
        "--data",
        shared / "corpora",
        "--items",
        "8",
        "--out",
        tmp_path / "s.toml",
    )
    study = lesion.Study.from_file(tmp_path / "s.toml")
    assert all(
        len(sample.cases) == 8 for sample in draw_samples(study, read_pools(study), byte_tokenizer(), None).values()
    )
    with pytest.raises(lesion.LesionError, match="exists already"):
        invoke("init", "--model", "some/model", "--out", tmp_path / "s.toml")


def test_any_flores_language_can_be_named(tmp_path):
    invoke("init", "--model", "some/model", "--languages", "en,no,zho_Hant", "--out", tmp_path / "s.toml")
    flores = lesion.Study.from_file(tmp_path / "s.toml").passes["flores200"]
    assert [flores.source(axis).config for axis in ("no", "zho_Hant")] == ["nob_Latn", "zho_Hant"]


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_the_papers_study_is_planned_for_command_a_plus(shared, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    sizes = {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 4096,
        "vocab_size": 262144,
        "head_dim": 128,
    }
    routing = {
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_shared_experts": 4,
        "num_attention_heads": 128,
        "num_key_value_heads": 8,
    }
    text = transformers.Cohere2MoeConfig(**sizes, **routing)
    transformers.Cohere2VisionConfig(text_config=text, dtype="bfloat16").save_pretrained(tmp_path / "model")
    given = shared / "paper" / "prereg_map.json"
    written = invoke(
        "init", "paper", "--model", tmp_path / "model", "--given", given, "--out", tmp_path / "s.toml", "--json"
    )
    plan = invoke("run", tmp_path / "s.toml", "--dry-run", "--json")
    assert len(written["passes"]) == 6 and plan["work"]["atlas"]["axes"] == 11
    assert plan["work"]["consolidation"]["items"] == 6 * 120 + 80 + 120 + 150
    assert plan["streamed"] and plan["weights_bytes"] == pytest.approx(436e9, rel=0.01)


def test_the_demos_study_reaches_a_verdict(tmp_path):
    demo = shutil.copytree(Path(lesion.__path__[0], "demo"), tmp_path / "demo")
    save_tiny("granitemoe", demo / lesion.Study.from_file(demo / "study.toml").model)  # found before the Hub's
    verdict = invoke("run", demo / "study.toml", "--out", tmp_path / "out", "--json")
    assert verdict["discovery"]["proposed"] and verdict["discovery"]["sets_ablated"] > 0
    assert verdict["families"] == {}  # random weights have no module
    assert "Nothing" in invoke("report", tmp_path / "out") and invoke("verify", tmp_path / "out", "--json")["ok"]


def test_the_version_is_shown():
    project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())
    assert invoke("--version").split() == ["lesion", project["project"]["version"]]


def test_runs_with_other_passes_compare_readably(planted, finished, tmp_path):
    given = {"alpha": planted[1].modules["gamma"]}
    study = planted_study(planted[0], atlas=None, families={"given": given}, controls={"random_draws": 2})
    study.passes.pop("long")
    lesion.run(study, tmp_path, progress=False)
    shown = invoke("compare", finished.path, tmp_path, finished.path)
    assert "not run" in shown and f"alpha in short, outcome: modular in {finished.path}; " in shown


def test_redirected_samples_are_wrapped(copied):
    prompt = " ".join(f"a{word % 8}" for word in range(60))
    shown = invoke("inject", copied.path, "--family", "alpha", "--items", "8", "--draws", "2", "--prompt", prompt)
    assert max(len(line) for line in shown.splitlines() if "a1 a2" in line) <= 120
