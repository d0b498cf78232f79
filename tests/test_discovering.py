"""Search and discovery inside a whole run."""

import json
from pathlib import Path

import pytest
from studies import planted_study
from test_run import run

import lesion
from lesion.core.experts import pairs
from lesion.discovery.probe import EngineProbe
from lesion.engines.protocol import Options
from lesion.planted.model import Plan, write
from lesion.tools.dry_run import estimate
from lesion.tools.families import find_families

QUICK = {"passes": {"short": {"data": "short/{axis}.jsonl", "items": 24}}, "controls": {"load_matched": False}}


def test_discovery_finds_the_planted_modules_untold(planted, tmp_path):
    study, modules = planted_study(planted[0], hypotheses="discover", **QUICK), planted[1].modules
    plan, audit = estimate(study, Options()), run(study, tmp_path / "run")
    assert sorted(audit.families) == ["alpha", "beta", "gamma+delta"]
    for name, experts in audit.families.items():
        # Every other expert adds noise, and one may happen to help an axis.
        assert pairs(modules[name.partition("+")[0]]) <= pairs(experts) and len(pairs(experts)) <= 6
    assert {each["verdict"] for each in audit.verdict["families"].values()} == {"modular"}
    found = audit.verdict["discovery"]
    assert 0 < found["token_passes"] <= plan.further_work["search"] and len(found["attempts"]) > 3
    assert not any(audit.verify().values()) and not (audit.path / "search").exists()
    (exported, *_) = find_families(audit.path, export=tmp_path / "families").exported
    family = json.loads(Path(exported).read_text())
    assert family["ranked"] == [
        [each["layer"], each["expert"]] for each in found["families"][family["axis"]]["members"]
    ]


def test_a_search_that_is_stopped_resumes_without_asking_again(planted, tmp_path, monkeypatch):
    study = planted_study(planted[0], hypotheses=["beta"], families={"method": "search", "max_experts": 6}, **QUICK)
    asked, nll = [], EngineProbe.nll

    def counted(probe, sets, texts):
        asked.append(repr((sets, texts)))
        if len(asked) == 5:
            raise KeyboardInterrupt
        return nll(probe, sets, texts)

    monkeypatch.setattr(EngineProbe, "nll", counted)
    with pytest.raises(KeyboardInterrupt):
        run(study, tmp_path, until="register")
    assert pairs(run(study, tmp_path, until="register").families["beta"]) >= pairs(planted[1].modules["beta"])
    assert asked[5] == asked[4] and len(set(asked)) == len(asked) - 1


def test_where_nothing_is_found_nothing_is_claimed(tmp_path):
    write(tmp_path, Plan({}, {}), seed=0)
    audit = run(planted_study(tmp_path, hypotheses="discover", **QUICK), tmp_path / "run")
    assert audit.verdict["families"] == {} and audit.verdict["discovery"]["sets_ablated"] > 0
    assert audit.export(tmp_path / "paper") and not any(audit.verify().values())
    assert find_families(audit.path).families == {}
    with pytest.raises(lesion.LesionError, match="no family"):
        audit.scan()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hypotheses": "alpha"}, 'such as \\["alpha"\\], or "discover"'),
        ({"hypotheses": "discover", "families": {"method": "lift"}}, "finds its own families"),
        ({"hypotheses": "discover", "atlas": None}, "needs text to search"),
        ({"families": {"method": "search", "size": 2}}, "any shape"),
        ({"families": {"max_experts": 2}}, 'are for `method = "search"`'),
        ({"families": {"method": "search", "budget": 10}}, "too small"),
        ({"groups": {"alpha": ["beta", "gamma"]}}, "name of an axis"),
        ({"groups": {"all": ["alpha", "beta", "gamma", "delta"]}}, "leave an axis"),
        ({"groups": {"pair": ["alpha", "betta"]}}, "Did you mean 'beta'"),
    ],
)
def test_settings_that_do_not_fit_are_refused_before_any_work(planted, tmp_path, settings, message):
    with pytest.raises(lesion.LesionError, match=message):
        run(planted_study(planted[0], **settings), tmp_path / "run")
    assert not (tmp_path / "run").exists()
