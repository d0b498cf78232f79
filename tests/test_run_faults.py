"""Runs that are planned, edited, moved, damaged and resumed."""

import json
import shutil

import pandas as pd
import pytest
import transformers
from architectures import save_tiny
from studies import TOML, planted_study, scores_of, text_study
from test_run import edit_json, edit_table, run

import lesion
from lesion.core.experts import from_json, pairs
from lesion.engines.hf import memory
from lesion.engines.protocol import Options
from lesion.families import methods, nulls
from lesion.tools.dry_run import estimate

FEW = {"random_draws": 12, "load_matched": False}


def stream(monkeypatch):
    real = memory.footprint
    large = lambda *given: memory.Footprint(**vars(real(*given)) | {"weights": 10**15})  # noqa: E731
    monkeypatch.setattr("lesion.engines.hf.opening.footprint", large)


def test_the_dry_run_is_the_runs_own_plan(planted, tmp_path):
    given = {"alpha": {1: [0, 1]}, "beta": {1: [2], 2: [3, 4, 5]}, "gamma": [6]}
    study = planted_study(planted[0], hypotheses=list(given), families={"given": given}, controls={"random_draws": 12})
    plan, audit = estimate(study, Options()), run(study, tmp_path)
    further = pd.read_parquet(tmp_path / "controls" / "load_matched")
    rows = pd.concat([audit.scores, further]).query("`pass` == 'short'")
    assert plan.work["short"].token_passes == (rows["tokens"] + 1).sum()
    assert audit.scores["condition"].nunique() == 1 + 3 + 3 * 12
    assert plan.work["short"].conditions == 1 + 3 + 3 * 12 + further.query("axis == 'alpha'")["condition"].nunique()
    screened = pd.concat(pd.read_parquet(each) for each in tmp_path.glob("controls/critical_*"))
    assert plan.further_work["critical screen"] >= (screened["tokens"] + 1).sum() > 0
    assert plan.further_work["outlier tracing"] > 0


def test_a_key_added_to_the_verdict_fails_no_older_folder(copied):
    def as_if_older(verdict):
        del verdict["families"]["alpha"]["passes"]["short"]["null_p"], verdict["too_small_to_publish"]
        verdict["since_removed"] = 1

    edit_json(copied.path / "verdict.json", as_if_older)
    assert not any(copied.verify().values()) and len(copied.tables["nulls"]) == 8
    edit_json(copied.path / "verdict.json", lambda verdict: verdict["families"].pop("gamma"))
    assert "gamma" in copied.verify()["the verdict follows from the scores"]


def first_scores(folder):
    return next(folder.glob("scores/*.parquet"))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda at: edit_table(first_scores(at), "score", lambda score: score + 1e-9, row=-1), "`score`"),
        (lambda at: edit_table(first_scores(at), "group", lambda _: "one"), "`group`"),
        (lambda at: edit_table(first_scores(at), "unparsed", lambda _: True), "`unparsed`"),
        (lambda at: edit_table(next(at.glob("controls/critical_screen/*.parquet")), "score", lambda _: 0.0), "screen"),
        (lambda at: edit_table(at / "items.parquet", "fields", lambda text: text.replace("a", "b", 3)), "`fields`"),
        (lambda at: pd.read_parquet(first_scores(at)).to_parquet(first_scores(at)), "lost its seal"),
        (lambda at: edit_json(at / "run.json", lambda run: run["inputs"]["model"].update(weights="0")), "weights"),
        (lambda at: edit_json(at / "scores/_engine.json", lambda it: it["setup"].update(token_noise=9)), "_engine"),
    ],
)
def test_verify_names_any_edit_even_after_report(copied, edit, named):
    edit(copied.path)
    try:
        copied.report()
    except lesion.LesionError as refusal:
        assert named in str(refusal)
    assert named in " ".join(filter(None, copied.verify().values()))


def test_other_end_tokens_are_another_model(small, tmp_path):
    audit = run(small, tmp_path / "out")
    edit_json(tmp_path / "model" / "generation_config.json", lambda found: found.update(eos_token_id=7))
    for again in (lambda: run(small, tmp_path / "out"), lambda: audit.scan(progress=False)):
        with pytest.raises(lesion.LesionError, match="eos_token_id"):
            again()


def test_another_grader_under_the_same_name_is_refused(small, tmp_path):
    study = text_study(tmp_path, TOML + 'metric = "mine"\nmax_new_tokens = 2')
    lesion.add_metric("mine", prompt=lambda item: item.text, grade=lambda _, output: len(output) > 1)
    run(study, tmp_path / "out", until="register")
    lesion.add_metric("mine", prompt=lambda item: item.text, grade=lambda _, output: len(output) > 2)
    with pytest.raises(lesion.LesionError, match="the code of its metric"):
        run(study, tmp_path / "out")


def test_zeroing_needs_no_survivors(planted, tmp_path):
    study = planted_study(planted[0], hypotheses=["alpha"], operator="zero", families={"size": 14}, controls=FEW)
    audit = run(study, tmp_path)
    result = audit.verdict["families"]["alpha"]["passes"]["short"]
    assert len(audit.families["alpha"][1]) == 14 and result["on_target"] > 0.5
    assert "holds half of the family" in result["uninformative_because"]


def test_report_rebuilds_every_seeds_verdict(small, tmp_path):
    audit = run(text_study(tmp_path, "seeds = [1, 2]" + TOML), tmp_path / "out")
    lost = tmp_path / "out" / "seeds" / "2" / "verdict.json"
    before = lost.read_bytes()
    lost.unlink()
    audit.report()
    assert lost.read_bytes() == before and not any(audit.verify().values())


def test_a_damaged_follow_up_is_mended_as_its_error_advises(small, tmp_path):
    audit = run(small, tmp_path / "out")
    (before,) = audit.scan("en", window=2, progress=False)
    for again in (lambda: run(small, tmp_path / "out"), lambda: audit.scan("en", window=2, progress=False)):
        file = next(audit.path.glob("followups/scan*/scores/*.parquet"))
        file.write_bytes(file.read_bytes()[:100])
        with pytest.raises(lesion.LesionError, match="Delete it, and run"):
            audit.report()
        file.unlink()
        again()
        assert before in audit.followups.values() and not any(audit.verify().values())


def test_a_lost_atlas_is_redone_even_where_it_rounds_differently(tmp_path, monkeypatch):
    save_tiny("granitemoe", tmp_path / "model")
    study = text_study(tmp_path)
    audit = run(study, tmp_path / "out")
    families = audit.verdict["families"]
    (audit.path / "atlas.npz").unlink()
    stream(monkeypatch)
    monkeypatch.setattr(memory.Footprint, "batch_tokens", lambda *_: 64)
    monkeypatch.setattr("lesion.routing.tally.MASS_UNIT", 2.0**20)
    assert run(study, audit.path).verdict["families"] == families
    assert audit.verdict["atlas"]["redone"] and not any(audit.verify().values())


def test_a_moved_model_is_found_as_its_error_advises(small, tmp_path):
    audit = run(small, tmp_path / "out")
    (tmp_path / "model").rename(tmp_path / "moved")
    for again in (lambda: run(small, audit.path), lambda: audit.scan(progress=False)):
        with pytest.raises(lesion.LesionError, match="no such folder.*--model") as refusal:
            again()
        assert "login" not in str(refusal.value)
    assert audit.scan("en", model=tmp_path / "moved", progress=False)
    run(text_study(tmp_path, TOML.replace('"model"', '"moved"')), audit.path)
    assert not any(audit.verify().values())


def test_resident_and_streamed_scores_are_never_mixed(small, tmp_path, monkeypatch):
    audit = run(text_study(tmp_path, TOML.replace("random_draws = 3", "random_draws = 400")), tmp_path / "out")
    first_scores(audit.path).unlink()
    stream(monkeypatch)
    with pytest.raises(lesion.LesionError, match="never mixed.*delete that folder"):
        run(small, audit.path)
    shutil.rmtree(audit.path / "scores")
    run(small, audit.path)
    assert "streamed" in (audit.path / "scores" / "_engine.json").read_text() and not any(audit.verify().values())


def test_one_prompt_may_be_given_as_text(copied):
    (result,) = copied.inject("alpha", prompts="b1", items=8, draws=2, progress=False)
    assert [sample["prompt"] for sample in result["samples"]] == ["b1"]


def test_a_run_leaves_transformers_logging_as_found(small, tmp_path):
    transformers.logging.set_verbosity_info()
    try:
        run(small, tmp_path / "out")
        assert transformers.logging.get_verbosity() == transformers.logging.INFO
    finally:
        transformers.logging.set_verbosity_warning()


def test_all_axes_scores_other_domains_and_moves_no_verdict(planted, tmp_path):
    settings = {"domains": {"one": ["alpha", "beta"], "two": ["gamma", "delta"]}, "hypotheses": ["alpha", "gamma"]}
    own = run(planted_study(planted[0], **settings, controls=FEW), tmp_path / "own").verdict
    every = run(planted_study(planted[0], **settings, controls=FEW | {"all_axes": True}), tmp_path / "all").verdict
    assert list(own["passes"]["short"]["delta"]["effects"]) == ["family:gamma"]
    assert abs(every["passes"]["short"]["delta"]["effects"]["family:alpha"]["effect"]) < 0.1
    for name in settings["hypotheses"]:
        first, second = (each["families"][name]["passes"]["short"] for each in (own, every))
        assert first["outcome"] == second["outcome"] and list(first["effects"]) == list(second["effects"])


def test_a_new_method_and_a_new_null_are_a_row_each(planted, tmp_path, monkeypatch):
    busiest = methods.Method("mass", lambda atlas, tied, own: atlas.share(tied)[list(own)].min(0), "routing share")
    monkeypatch.setitem(methods.METHODS, "busiest", busiest)
    monkeypatch.setitem(nulls.NULLS, "last_layer", nulls.Null(lambda _, draw: {3: [draw % 16]}, "one late expert", 5))
    controls = FEW | {"nulls": ["last_layer"]}
    audit = run(
        planted_study(planted[0], hypotheses=["beta"], families={"method": "busiest"}, controls=controls), tmp_path
    )
    assert pairs(planted[1].modules["beta"]) <= pairs(audit.families["beta"])
    assert audit.verdict["families"]["beta"]["passes"]["long"]["last_layer"]["beaten"]
    assert audit.tables["nulls"]["last_layer_beaten"].all() and not any(audit.verify().values())


def test_given_families_need_no_atlas_and_still_get_the_screen(planted, tmp_path):
    study = planted_study(planted[0], atlas=None, families={"given": {"alpha": planted[1].modules["alpha"]}})
    audit = run(study, tmp_path)
    assert from_json(audit.registration["critical"]) == planted[1].critical
    assert {name: each["verdict"] for name, each in audit.verdict["families"].items()} == {"alpha": "robust"}
    assert len(scores_of(run(study, tmp_path))) and not any(audit.verify().values())
    with pytest.raises(lesion.LesionError, match=r"\[atlas\] needs text for hypothesis 'alpha'"):
        run(planted_study(planted[0], atlas=None), tmp_path / "other")


def test_a_resume_reads_no_hub_source_again(small, tmp_path):
    for axis in ("en", "el", "num"):
        (tmp_path / "hub" / axis).mkdir(parents=True)
        shutil.copy(tmp_path / f"{axis}.jsonl", tmp_path / "hub" / axis / "test.jsonl")
    study = text_study(tmp_path, "seeds = [1, 2]" + TOML.replace('"{axis}.jsonl"', '{ hub = "hub/{axis}" }'))
    registered = run(study, tmp_path / "out", until="register").registration
    shutil.rmtree(tmp_path / "hub")
    assert run(study, tmp_path / "out").verdict["registration"] == registered["hash"]
    assert json.loads((tmp_path / "out" / "run.json").read_text())["inputs"]["items"] == registered["items"]
