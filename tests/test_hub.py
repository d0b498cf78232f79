"""The real `datasets` loader, on folders. The Hub itself is mocked."""

import shutil
import tomllib
from collections import Counter
from types import SimpleNamespace
from unittest.mock import Mock

import datasets
import huggingface_hub
import pandas as pd
import pytest
from sources import draw, read, study_of, texts
from studies import planted_study, write_rows

import lesion
from lesion.items.pools import cannot_run, read_pools
from lesion.metrics import sandbox
from lesion.planted.model import AXES
from lesion.study.hub import check_names
from lesion.study.presets import PRESETS, Sources, render

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `someone/set` at two commits, with a column for each language."""
    for commit in (OLD, NEW):
        (tmp_path / commit).mkdir()
        rows = ({axis: f"{axis} {n} at {commit[0]}" for axis in ("en", "de")} for n in range(30))
        write_rows(tmp_path / commit / "test.jsonl", rows)
    state, load = SimpleNamespace(main=OLD), datasets.load_dataset

    def dataset_info(_, name, revision=None, timeout=None):
        if name != "someone/set":
            raise huggingface_hub.errors.RepositoryNotFoundError("404", response=Mock(headers={}))
        return SimpleNamespace(sha=revision or state.main)

    def load_dataset(name, config, revision, **keys):
        state.main = NEW  # someone pushes between the two calls
        return load(str(tmp_path / revision), config, **keys)

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", dataset_info)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)


def test_a_data_set_is_read_at_the_commit_that_is_recorded(hub, tmp_path):
    study = study_of(tmp_path, {"hub": "someone/set", "text": "{axis}"})
    drawn = draw(study)
    for sample in drawn.values():
        assert sample.summary.commit == OLD and all(text.endswith("at a") for text in texts(sample))
    assert read_pools(study)["test", "en"].commit == NEW
    pinned = read_pools(study, commits=dict.fromkeys(drawn, OLD))
    assert pinned["test", "en"].items[0].text == "en 0 at a"


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"hub": "someone/typo"}, "someone/typo"), ({"split": "dev"}, "dev"), ({"text": "{axis}x"}, "Did you mean 'en'")],
)
def test_the_dry_run_checks_names(hub, tmp_path, keys, message):
    source = {"hub": "someone/set", "text": "{axis}"}
    assert check_names(study_of(tmp_path, source)) == []
    with pytest.raises(lesion.LesionError, match=message):
        check_names(study_of(tmp_path, source | keys))


def test_without_a_network_the_dry_run_says_what_it_could_not_check(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    study = study_of(tmp_path, {"hub": "someone/set", "config": "{axis}"})
    assert check_names(study) == ["The Hub could not be reached, so these data sets were not checked: someone/set."]
    with pytest.raises(lesion.LesionError, match="cannot be reached"):
        read_pools(study)


@pytest.mark.parametrize("form", ["parquet", "jsonl"])
def test_a_large_sorted_data_set_is_drawn_from_all_over(tmp_path, form):
    (tmp_path / "set").mkdir()
    frame = pd.DataFrame({"text": [f"page {n}" for n in range(2000)]})
    if form == "parquet":
        frame.to_parquet(tmp_path / "set" / "test.parquet", row_group_size=10)
    else:
        frame.to_json(tmp_path / "set" / "test.jsonl", orient="records", lines=True)
    pool = read(tmp_path / "set", path=None, hub="set", scan=100)
    quarters = Counter(int(item.text.split()[1]) // 500 for item in pool.items)
    assert all(0.2 < quarters[quarter] / len(pool.items) < 0.3 for quarter in range(4))
    assert (len(pool.items), pool.size) == ((320, None) if form == "parquet" else (2000, 2000))
    assert ("32 of its 200 parts" in pool.read_as) == (form == "parquet")


def preset(name, languages=(), folder=None):
    return lesion.Study(**tomllib.loads(render(name, "some/model", Sources(folder, str(folder)), languages)))


def places(study, name):
    return {axis: study.corpora[name].source(axis) for axis in study.axes_of(name)}


@pytest.mark.parametrize("name", ["languages", "paper"])
def test_no_pass_tests_languages_on_the_atlass_corpus(name):
    study = preset(name)
    (atlas,) = {places(study, "atlas")[axis].hub for axis in study.domains["language"]}
    assert atlas not in {source.hub for each in study.passes for source in places(study, each).values()}


def test_languages_by_their_flores_codes():
    study = preset("languages", ["en", "swh_Latn", "zh", "zho_Hant"])
    wikipedias = [(source.config, source.script) for source in places(study, "native").values()]
    assert wikipedias == [
        ("20231101.en", None),
        ("20231101.sw", None),
        ("20231101.zh", "Hans"),
        ("20231101.zh", "Hant"),
    ]
    assert {source.hub for source in places(preset("languages", ["en", "et"]), "atlas").values()} == {
        "wikimedia/wikipedia"
    }
    with pytest.raises(lesion.LesionError, match="Belebele.* has no ace_Latn"):
        preset("languages", ["en", "ace_Latn"])


@pytest.mark.parametrize("name", ["capabilities", "paper"])
def test_each_capability_differs_from_its_rivals_only_in_what_it_names(shared, name):
    pools = read_pools(preset(name, folder=shared / "corpora"), to_run=False)
    subjects = {item.row["category"] for (_, axis), pool in pools.items() if axis == "general" for item in pool.items}
    assert "law" in subjects and not subjects & {"math", "physics", "chemistry", "engineering", "computer science"}
    assert not any("\r" in item.text + item.tests for item in pools["atlas", "code"].items)
    assert (
        places(preset(name), "atlas")["general"].where
        == places(preset(name, folder=shared / "corpora"), "atlas")["general"].where
    )


def test_only_safe_prompts_stand_for_safety(tmp_path):
    write_rows(tmp_path / "a.jsonl", ({"prompt": label, "label": label} for label in ("safe", "unsafe")))
    where = places(preset("paper"), "atlas")["safety"].where
    assert [item.text for item in read(tmp_path / "a.jsonl", where=where).items] == ["safe"]


def test_a_machine_without_a_sandbox_is_told_what_it_cannot_run(monkeypatch):
    monkeypatch.setattr(sandbox, "unavailable", lambda: "Install bubblewrap.")
    found = {name: cannot_run(preset(name)) for name in PRESETS}
    assert found["languages"] == []
    assert found["capabilities"] == ["This machine cannot run pass 'accuracy'. Install bubblewrap."]
    assert read_pools(preset("paper"), include=lambda _: False, to_run=False) == {}


def test_only_the_paper_preset_registers_the_papers_null():
    registered = {name: tomllib.loads(render(name, "some/model", Sources(None, ""))) for name in PRESETS}
    paper = registered.pop("paper")
    assert (paper["controls"]["random_draws"], paper["rules"]["band"]) == (10, "paper")
    assert not any("random_draws" in each["controls"] or "rules" in each for each in registered.values())


def test_the_default_preset_discovers_unless_families_are_given():
    study = preset("languages")
    assert (study.hypotheses, study.families.method) == ("discover", "search")
    given = tomllib.loads(render("languages", "some/model", Sources(None, ""), given="families.json"))
    assert lesion.Study(**given).hypotheses == ["en", "ar", "zh", "es"]


def test_a_run_resumes_without_its_data_set_and_after_an_edit_to_an_undrawn_row(planted, tmp_path):
    for axis in AXES:
        (tmp_path / axis).mkdir()
        shutil.copy(planted[0] / "atlas" / f"{axis}.jsonl", tmp_path / axis / "test.jsonl")
        shutil.copy(planted[0] / "short" / f"{axis}.jsonl", tmp_path)
    study = planted_study(
        tmp_path,
        model=planted[0] / "model",
        atlas={"data": {"hub": "{axis}"}, "items": 8},
        passes={"short": {"data": "{axis}.jsonl", "items": 8}},
        controls={"random_draws": 3, "load_matched": False, "critical_screen": False},
    )
    drawn = set(texts(draw(study)["short", AXES[0]]))
    lesion.run(study, out=tmp_path / "run", until="atlas", progress=False)
    for axis in AXES:
        shutil.rmtree(tmp_path / axis)
    path = tmp_path / f"{AXES[0]}.jsonl"
    undrawn = next(item.text for item in read(path).items if item.text not in drawn)
    path.write_text(path.read_text().replace(undrawn, undrawn[3:]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert len(lesion.run(study, out=tmp_path / "run", progress=False).scores)
