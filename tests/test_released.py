"""A folder of each released format, with its model: it opens, verifies, resumes and takes follow-ups."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from studies import scores_of
from test_run import edit_json, edit_table, run

import lesion
from lesion.execution import sweep

RELEASES = sorted((Path(__file__).parent / "released").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def old(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "old")


def effects(verdict):
    return [
        each["effect"]
        for axes in verdict["passes"].values()
        for axis in axes.values()
        for each in axis["effects"].values()
    ]


def test_it_opens_and_verifies_unchanged(old):
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}
    audit = lesion.load(old / "run")
    assert not any(audit.verify().values())
    assert audit.verdict == json.loads(before[old / "run" / "verdict.json"])
    assert lesion.Study.from_file(old / "study.toml").passes == lesion.Study(**audit.registration["study"]).passes
    assert len(audit.followups) == 3 and len(audit.tables["followups"]) and audit.figures["nulls"]
    assert before == {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}


def test_report_judges_it_anew_and_keeps_what_was_stored(old):
    audit = lesion.load(old / "run")
    # Its two passes are the same text, which that release could call robust.
    edit_json(old / "run" / "verdict.json", lambda found: found["families"]["alpha"].update(verdict="robust"))
    stored, text = audit.verdict, (old / "run" / "verdict.json").read_bytes()
    for _ in range(2):
        page = audit.report().read_text()
        assert "Scan of alpha" in page and "alpha was robust and is now modular" in page
        assert (old / "run" / "earlier" / "verdict.json").read_bytes() == text
    assert effects(audit.verdict) == pytest.approx(effects(stored), abs=1e-12)
    for name, family in stored["families"].items():
        for at, before in family["passes"].items():
            after = audit.verdict["families"][name]["passes"][at]
            for key in ("null_band", "point_rule", "ci_rule", "on_target_ci"):
                assert after[key] == pytest.approx(before[key])
    assert not any(audit.verify().values())


@pytest.mark.parametrize("other_batches", [False, True])
def test_half_done_it_resumes_with_the_same_effects(old, other_batches, monkeypatch):
    audit = lesion.load(old / "run")
    stored, scores = audit.verdict, scores_of(audit)
    shutil.rmtree(old / "run" / "followups")
    shutil.rmtree(old / "run" / "seeds" / "2" / "scores")
    (old / "run" / "verdict.json").unlink()
    lost, *kept = sorted((old / "run" / "scores").glob("*.parquet"))
    lost.unlink()
    if other_batches:
        monkeypatch.setattr(sweep, "batches", lambda lengths, *_, **__: [[at] for at in range(len(lengths))])
    run(old / "study.toml", old / "run")
    assert all(path.exists() for path in kept) and not any(audit.verify().values())
    np.testing.assert_allclose(scores_of(audit), scores, atol=1e-5)
    assert effects(audit.verdict) == pytest.approx(effects(stored), abs=1e-5)


def test_stopped_before_registering_it_keeps_the_defaults_it_was_begun_with(old):
    audit = lesion.load(old / "run")
    families = audit.families
    for name in ("registration.json", "verdict.json"):
        (old / "run" / name).unlink()
    for name in ("scores", "followups", "controls"):
        shutil.rmtree(old / "run" / name)
    run(old / "study.toml", old / "run")
    assert audit.families.keys() == families.keys() and len(audit.registration["null_of"]["family:alpha"]) == 10


def test_it_takes_follow_ups(old):
    audit = lesion.load(old / "run")
    (before,) = (each for each in audit.followups.values() if each["kind"] == "scan")
    (after,) = audit.scan("alpha", window=2, model=old / "model", progress=False)
    for first, second in zip(before["steps"], after["steps"], strict=True):
        assert second["effects"]["alpha"]["effect"] == pytest.approx(first["effects"]["alpha"]["effect"], abs=1e-5)
    assert not any(audit.verify().values())


def test_an_edit_to_it_is_still_noticed(old):
    edit_table(next((old / "run" / "scores").glob("*.parquet")), "group", lambda _: "one")
    faults = " ".join(filter(None, lesion.load(old / "run").verify().values()))
    assert "`group`" in faults


def test_a_changed_text_is_still_refused(old):
    rows = (old / "short" / "alpha.jsonl").read_text().splitlines()
    (old / "short" / "alpha.jsonl").write_text("\n".join(['{"text": "a1 a1 a1"}', *rows[1:]]))
    with pytest.raises(lesion.LesionError, match="the text or tokens of"):
        run(old / "study.toml", old / "run")
