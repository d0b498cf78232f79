import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from architectures import byte_tokenizer, plain_nll, save_tiny, small_config
from huggingface_hub import errors as hub_errors
from studies import TOML, command, planted_study, scores_of, text_study, write_rows

import lesion
from lesion.core.experts import from_json, pairs
from lesion.engines import checkpoint
from lesion.store.folder import RunFolder


def run(study, out, **options):
    return lesion.run(study, out, progress=False, **options)


def test_the_planted_answer_is_found(planted, finished):
    _, answer = planted
    verdicts = {axis: family["verdict"] for axis, family in finished.verdict["families"].items()}
    assert verdicts == {"alpha": "robust", "beta": "robust", "gamma": "not_modular", "delta": "not_modular"}
    assert finished.verdict["families"]["gamma"]["passes"]["long"]["worst_off_axis"] == "delta"
    registration = finished.registration
    assert from_json(registration["critical"]) == answer.critical
    for experts in [*registration["families"].values(), *registration["null_draws"].values()]:
        assert not pairs(from_json(experts)) & pairs(answer.critical)
    assert not any(finished.verify().values())


def test_the_verdict_follows_from_a_plain_loop(planted, finished):
    model = transformers.AutoModelForCausalLM.from_pretrained(planted[0] / "model")
    items = pd.read_parquet(finished.path / "items.parquet").query("`pass` == 'short' and axis == 'alpha'")

    def mean_nll(experts):
        with lesion.mask(model, experts):
            return np.mean([plain_nll(model, tokens[0].tolist()) for tokens in items["tokens"]])

    result, baseline = finished.verdict["families"]["alpha"]["passes"]["short"], mean_nll({})
    assert result["on_target"] == pytest.approx(mean_nll(finished.families["alpha"]) - baseline, abs=1e-4)
    assert result["baseline_perplexity"] == pytest.approx(np.exp(baseline), rel=1e-4)
    rows = pd.read_parquet(finished.path / "scores").query("`pass` == 'short' and axis == 'alpha'")
    table = rows.pivot(index="item", columns="condition", values="score")
    draws = table.filter(like="random").sub(table["baseline"], axis=0).mean()
    assert len(draws) == 52 and sorted(result["null_effects"]) == pytest.approx(sorted(draws), abs=1e-6)
    assert result["on_excess"] == pytest.approx(result["on_target"] - draws.mean(), abs=1e-6)
    assert rows["condition"].str.startswith("random").sum() <= 4 * len(items)


def test_an_unscreened_critical_expert_is_traced(planted, tmp_path):
    study = planted_study(
        planted[0], hypotheses=["alpha"], controls={"critical_screen": False, "load_matched": False, "random_draws": 16}
    )
    audit = run(study, tmp_path)
    ((layer, (expert,)),) = planted[1].critical.items()
    assert audit.verdict["outliers"]
    assert f"layer {layer}, expert {expert} alone cost" in (tmp_path / "report.html").read_text()


def test_given_families_are_flagged_and_never_edited(planted, tmp_path):
    given = planted[1].modules["alpha"] | planted[1].critical
    study = planted_study(
        planted[0], hypotheses=["alpha"], families={"given": {"alpha": given}}, seeds=[1, 2], operator="zero"
    )
    audit = run(study, tmp_path, until="register")
    assert not (tmp_path / "scores").exists() and (tmp_path / "seeds" / "2" / "registration.json").exists()
    assert audit.families["alpha"] == given
    family = run(study, tmp_path).verdict["families"]["alpha"]
    assert from_json(family["critical_members"]) == planted[1].critical
    assert list(family["by_seed"]) == ["1", "2"] and family["passes"]["long"]["operator"] == "zero"
    assert audit.registration["null_draws"] != lesion.load(tmp_path / "seeds" / "2").registration["null_draws"]


def wait_for_scores(process, folder):
    while not list(folder.glob("scores/*.parquet")):
        assert process.poll() is None
        time.sleep(0.01)


def test_interrupted_runs_resume_to_the_same_verdict(tmp_path):
    save_tiny("granitemoe", tmp_path / "model")
    more = "".join(f'[passes.p{n}]\ndata = "{{axis}}.jsonl"\nmax_tokens = {12 + n}\n' for n in range(4))
    study = text_study(tmp_path, 'dtype = "bfloat16"' + TOML + more, items=60)
    run(study, tmp_path / "whole")
    for out, sign in ((tmp_path / "killed", signal.SIGKILL), (tmp_path / "stopped", signal.SIGINT)):
        arguments = [sys.executable, "-m", "lesion", "run", study, "--out", out]
        default_signals = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=default_signals) as process:
            wait_for_scores(process, out)
            process.send_signal(sign)
            said = process.stderr.read()
        assert "Traceback" not in said and not (out / "verdict.json").exists()
        kept = {path: path.stat().st_mtime_ns for path in out.glob("scores/*.parquet")}
        run(study, out)
        assert (out / "verdict.json").read_bytes() == (tmp_path / "whole" / "verdict.json").read_bytes()
        assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_a_folder_from_other_inputs_is_refused_by_name(small, tmp_path):
    first = run(small, tmp_path / "out", until="register").registration
    for toml, message in (
        ("seed = 1" + TOML, "study.seed was 2026 and is now 1"),
        ('dtype = "bf16"' + TOML, "model.dtype"),
    ):
        with pytest.raises(lesion.LesionError, match=message):
            run(text_study(tmp_path, toml), tmp_path / "out")
    text_study(tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "el.jsonl").open()]
    item = next(iter(first["items"]["first"]["el"]["fingerprints"]))
    rows[int(item) - 1]["text"] = "something else"
    write_rows(tmp_path / "el.jsonl", rows)
    with pytest.raises(lesion.LesionError, match=f"items.first.el: the text or tokens of 1 items, such as '{item}'"):
        run(small, tmp_path / "out")
    save_tiny("qwen3_moe", tmp_path / "model", seed=1)
    with pytest.raises(lesion.LesionError, match="model.weights"):
        run(text_study(tmp_path), tmp_path / "out")


def test_a_busy_or_foreign_folder_is_left_alone(small, tmp_path):
    with pytest.raises(lesion.LesionError, match="holds other files"):
        run(small, tmp_path)
    with RunFolder(tmp_path / "out").locked(), pytest.raises(lesion.LesionError, match="Another run"):
        run(small, tmp_path / "out")


def test_a_full_disk_and_a_cut_off_file_lose_nothing(small, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    run(small, tmp_path / "out", until="register")
    with monkeypatch.context() as patch, pytest.raises(lesion.RunError, match="No space left.*Finished work is kept"):
        patch.setattr(os, "fsync", full)
        run(small, tmp_path / "out")
    audit = run(small, tmp_path / "out")
    verdict, file = audit.verdict, next(audit.path.glob("scores/*.parquet"))
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(lesion.LesionError, match="cut off"):
        audit.report()
    assert run(small, tmp_path / "out").verdict == verdict


def edit_json(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def edit_table(file, column, change, row=0):
    table = pq.read_table(file)
    values, at = table[column].to_pylist(), table.column_names.index(column)
    values[row] = change(values[row])
    pq.write_table(table.set_column(at, table.field(at), pa.array(values, table.field(at).type)), file)


@pytest.mark.parametrize(
    "tamper",
    [
        lambda folder: edit_json(folder / "registration.json", lambda found: found["families"]["alpha"]["1"].pop()),
        lambda folder: edit_json(
            folder / "verdict.json", lambda found: found["families"]["gamma"].update(verdict="robust")
        ),
        lambda folder: next(folder.glob("scores/*.parquet")).unlink(),
        lambda folder: shutil.copy(next(folder.glob("scores/*.parquet")), folder / "scores" / "again.parquet"),
    ],
)
def test_verify_notices_tampering(copied, tamper):
    tamper(copied.path)
    assert any(copied.verify().values())


def test_a_newer_format_is_refused(copied):
    edit_json(copied.path / "registration.json", lambda found: found.update(format_version=99))
    with pytest.raises(lesion.LesionError, match="Upgrade lesion"):
        copied.report()


def test_bad_models_are_refused_before_any_work(small, tmp_path):
    with pytest.raises(lesion.LesionError, match="leaves 1 of 12 experts"):
        run(text_study(tmp_path, TOML + "[families]\nsize = 11"), tmp_path / "out")
    small_config(transformers.LlamaConfig).save_pretrained(tmp_path / "model")
    refused = command("run", text_study(tmp_path), "--out", tmp_path / "out")
    assert refused.returncode == 2 and refused.stderr.startswith("Error: llama is a dense model")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "advice"), [(hub_errors.GatedRepoError, "hf auth login"), (hub_errors.LocalEntryNotFoundError, "network")]
)
def test_a_gated_model_and_no_network_are_explained(monkeypatch, kind, advice):
    def unavailable(*_, **__):
        raise OSError("transformers' own wording") from kind.__new__(kind)

    monkeypatch.setattr(checkpoint, "cached_file", unavailable)
    with pytest.raises(lesion.LesionError, match=advice):
        checkpoint.Checkpoint("some/model")


def test_task_metrics_and_one_of_the_users_own(tmp_path):
    model, tokenizer = save_tiny("qwen3_moe", tmp_path / "model"), byte_tokenizer()
    text_study(tmp_path)
    for axis in ("en", "el"):
        rows = ({"question": f"{axis} {n}?", "choices": ["x", "y", "z"], "answer": n % 3} for n in range(9))
        write_rows(tmp_path / f"quiz-{axis}.jsonl", rows)
    lesion.add_metric(
        "even", prompt=lambda item: item.problem, grade=lambda _, output: len(output) % 2 == 0 if output else None
    )
    quiz = {"data": "quiz-{axis}.jsonl", "metric": "choice"}
    passes = {
        "letter": quiz,
        "written": quiz | {"generate": True, "max_new_tokens": 3},
        "own": quiz | {"metric": "even", "max_new_tokens": 4},
    }
    study = lesion.Study(
        model="model",
        domains={"d": ["en", "el"]},
        atlas={"data": "{axis}.jsonl"},
        passes=passes,
        controls={"random_draws": 2},
    )
    audit = run(study.within(tmp_path), tmp_path / "out")
    rows = audit.scores.query("condition == 'baseline' and axis == 'en'").set_index(["pass", "item"])
    for n in range(9):
        asked = [tokenizer(f"en {n}?\nA. x\nB. y\nC. z\nAnswer: {letter}").input_ids for letter in "ABC"]
        best = np.argmin([plain_nll(model, tokens, len(tokens) - 2) for tokens in asked])
        assert rows.loc[("letter", str(n + 1)), "score"] == (best == n % 3)
    own = rows.loc["own"]
    assert (own["score"] == [bool(text) and len(text) % 2 == 0 for text in own["output"]]).all()
    assert audit.verdict["families"]["en"]["passes"]["written"]["outcome"] == "uninformative"
    assert audit.tables["failures"].query("`pass` == 'written'")["unparsed"].min() > 0.5
    assert len(scores_of(audit)) == 3 * 2 * 9 * 5 and not any(audit.verify().values())
