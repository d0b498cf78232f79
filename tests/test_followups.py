import shutil

import numpy as np
import pytest
import transformers
from architectures import random_items, tiny
from scipy.stats import spearmanr
from studies import planted_study

import lesion
from lesion.core.attribution import Attribution
from lesion.core.experts import pairs
from lesion.engines.hf.engine import TransformersEngine
from lesion.followups import dose
from lesion.planted.model import MODULE_LAYERS, MODULE_SIZE, Plan, write
from lesion.records.followup import FollowUpResult
from lesion.report.terminal import show_followups
from lesion.tools.families import find_families

QUICK = {"family": "alpha", "items": 16, "draws": 4, "progress": False}


@pytest.fixture(scope="module")
def audit(finished, tmp_path_factory):
    return lesion.load(shutil.copytree(finished.path, tmp_path_factory.mktemp("followed") / "run"))


@pytest.mark.parametrize("estimate", ["fast", "exact"])
def test_the_causal_atlas_finds_the_modules_and_not_the_decoy(tmp_path_factory, tmp_path, estimate):
    folder = tmp_path_factory.mktemp("decoy")
    answer = write(folder, Plan(critical=True, decoy=True), seed=1)
    atlas = {"data": "atlas/{axis}.jsonl", "items": 12}
    study = planted_study(folder, atlas=atlas, families={"method": "causal", "estimate": estimate})
    audit = lesion.run(study, tmp_path, until="register", progress=False)
    for axis, module in answer.modules.items():
        assert pairs(module) <= pairs(audit.families[axis])
    assert pairs(answer.decoy) <= pairs(find_families(tmp_path, "contrast").families["alpha"])
    assert not pairs(answer.decoy) & pairs(audit.families["alpha"])
    assert estimate == "exact" or audit.registration["causal"]["spearman"] > 0.8


@pytest.mark.parametrize(("name", "operator"), [("deepseek_v3", "mask"), ("olmoe", "mask"), ("granitemoe", "zero")])
def test_the_estimate_follows_real_ablations(name, operator):
    model, items = tiny(name), random_items(20, 9)
    for key, weight in model.state_dict().items():
        weight.mul_(0.05 if "experts.down_proj" in key else 1)
    estimated = TransformersEngine(model, items, 0).attribute(items, Attribution(operator), lambda _: None)[:, -1]
    baseline, *real = lesion.nll(model, items, [{}, *({3: [expert]} for expert in range(12))], operator=operator)
    assert spearmanr(estimated.T.ravel(), (real - baseline).ravel()).statistic > 0.9


def test_dose_levels_off_at_the_planted_size(audit):
    (result,) = audit.dose(**QUICK)
    effects = {step["at"]: step["effects"]["alpha"]["effect"] for step in result["steps"] if step["series"] == "family"}
    assert max(effects) == 12 and result["exploratory"] and result["smallest_modular"] <= MODULE_SIZE
    assert result["full_effect_at"] == MODULE_SIZE


def test_scan_finds_the_planted_layers(audit):
    (result,) = audit.scan(**QUICK | {"draws": 10})
    assert result["acts_in"] == list(map(str, MODULE_LAYERS))


def test_injection_reports_its_mass_and_samples(audit):
    (forced,) = audit.inject(**QUICK, prompts=["b1 b2"])
    assert forced["mass"]["beta"]["injected"] > forced["mass"]["beta"]["baseline"]
    assert forced["samples"][0]["baseline"].split()[:2] == ["b3", "b4"]
    (favoured,) = audit.inject(**QUICK, strength=0.0)
    assert all(each["effect"] == 0 for each in favoured["steps"][0]["effects"].values())
    assert "Inject of alpha in short (exploratory)" in (audit.path / "report.html").read_text()
    assert not any(audit.verify().values())


def test_an_exported_family_works_in_the_users_own_code(planted, finished, tmp_path):
    find_families(finished.path, export=tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(planted[0] / "model")
    baseline, from_file, direct = lesion.nll(
        model, [list(range(8))], [{}, tmp_path / "alpha.json", finished.families["alpha"]]
    )
    assert from_file == direct and np.all(from_file > baseline + 0.5)


@pytest.mark.parametrize("method", ["risk_difference", "reap", "lift"])
def test_other_selectors_find_a_planted_module(planted, finished, method):
    found = find_families(finished.path, method, layers=[1, 2])
    assert found.families["beta"] == planted[1].modules["beta"] and not found.registered


def test_tables_show_the_off_target_effect_and_open_sizes_are_unresolved(audit, capsys):
    result = FollowUpResult(**audit.dose(**QUICK, sizes=[1, 2])[0])
    steps = [step.model_copy(update={"outcome": step.outcome and "boundary"}) for step in result.steps]
    show_followups([dose.findings(result.model_copy(update={"steps": steps}))])
    shown, first = capsys.readouterr().out, result.steps[0]
    assert f"{first.effects[first.worst_off_axis].effect:z.2f} {first.worst_off_axis}" in shown
    assert "unresolved at every size" in shown


def test_a_lead_is_confirmed_on_items_that_no_earlier_run_scored(planted, tmp_path):
    passes = {"short": {"data": "short/{axis}.jsonl", "items": 12}}
    study = planted_study(planted[0], hypotheses=["alpha"], passes=passes, controls={"load_matched": False})
    first = lesion.run(study, tmp_path / "first", progress=False)
    second = first.confirm("alpha", tmp_path / "second", layers=[1, 2], progress=False)
    third = second.confirm("alpha", tmp_path / "third", size=1, progress=False)
    assert second.families["alpha"] == planted[1].modules["alpha"]
    assert len(pairs(third.families["alpha"])) == 2 and pairs(third.families["alpha"]) < pairs(second.families["alpha"])
    tested = [set(each.scores.query("axis == 'alpha'")["item"]) for each in (first, second, third)]
    assert len(set.union(*tested)) == 36
    family = third.verdict["families"]["alpha"]
    assert second.verdict["families"]["alpha"]["verdict"] == "modular" and family["picked_on"] == {}
    assert all(step in " ".join(family["history"]) for step in ("by contrast", "layers 1-2", "Resized to 1"))
    assert second.verdict == first.confirm("alpha", tmp_path / "second", layers=[1, 2], progress=False).verdict
    with pytest.raises(lesion.LesionError, match="seen before"):
        third.confirm("alpha", tmp_path / "fourth", progress=False)


def test_a_group_is_tested_with_each_members_effect(planted, tmp_path):
    settings = {"groups": {"pair": ["gamma", "delta"]}, "hypotheses": ["pair"], "families": {"layers": "1-2"}}
    audit = lesion.run(planted_study(planted[0], **settings), tmp_path, progress=False)
    assert audit.families["pair"] == planted[1].modules["gamma"]
    assert audit.verdict["families"]["pair"]["verdict"] == "robust"
    members = audit.tables["members"].query("`pass` == 'short'").set_index("axis")["effect"]
    assert members["gamma"] > members["delta"] == audit.verdict["families"]["pair"]["passes"]["short"]["on_target"]
    assert audit.scan(progress=False)[0]["acts_in"] == ["1", "2"] and not any(audit.verify().values())
