"""Parallel corpora stay in line, roles stay apart, and a large source gives the sample that a small one would."""

import json
import random
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from architectures import byte_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import draw, read, read_rows, study_of, texts
from studies import write_rows

import lesion
from lesion.core.hashing import seed_for
from lesion.items.pools import read_pools
from lesion.items.roles import marks
from lesion.items.sampling import draw_samples
from lesion.metrics import sandbox


def passage(axis, number):
    return f"{axis} {number} " + "x" * random.Random(number).randrange(60)


def numbers(sample):
    return [int(text.split()[1]) for text in texts(sample)]


def parallel_rows(axis, count=60):
    return [{"id": f"news{n // 3}:{n}-{n}", "text": passage(axis, n)} for n in range(count)]


@pytest.mark.parametrize(
    "slip",
    [
        lambda rows: rows.insert(9, rows[4]),
        lambda rows: rows[4].pop("id"),
        lambda rows: rows[4].update(id=None),
        lambda rows: rows[4].update(id="odd"),
        lambda rows: rows[4].update(id=rows[3]["id"]),
    ],
)
def test_a_slip_in_one_row_affects_only_that_row(tmp_path, slip):
    rows = parallel_rows("en")
    slip(rows)
    items = read_rows(tmp_path, rows).items
    assert len({item.id for item in items}) == 60
    del items[4]
    assert [item.id for item in items] == [f"news{n // 3}:{n}-{n}" for n in range(60) if n != 4]
    assert len({item.group for item in items}) == 20


def test_ids_that_pandas_made_floats_and_ids_that_are_no_ids(tmp_path):
    pd.DataFrame({"id": [7, None, 9], "text": list("abc")}).to_csv(tmp_path / "a.csv", index=False)
    assert [item.id for item in read(tmp_path / "a.csv").items] == ["7", "row 2", "9"]
    for given_ids, expected in ((["7.0", "7.1"], ["7.0", "7.1"]), (["x"] * 3, ["1", "2", "3"])):
        rows = [{"id": each, "text": f"t{n}"} for n, each in enumerate(given_ids)]
        assert [item.id for item in read_rows(tmp_path, rows).items] == expected


@pytest.mark.parametrize(
    ("english", "german"),
    [
        (lambda lines: None, lambda lines: lines.__setitem__(5, "")),
        (lambda lines: lines.__setitem__(0, ""), lambda lines: lines.__setitem__(30, " ")),
        (lambda lines: lines.append(""), lambda lines: lines.insert(5, "")),
        (lambda lines: None, lambda lines: lines.insert(20, lines[3])),
        (lambda lines: None, lambda lines: [lines.__setitem__(n, "") for n in (5, 59)]),
    ],
    ids=["missing", "one missing in each", "extra", "repeated", "also the last"],
)
@pytest.mark.parametrize("suffix", ["txt", "csv"])
def test_files_without_ids_stay_in_line(tmp_path, english, german, suffix):
    for axis, edit in (("en", english), ("de", german)):
        lines = [passage(axis, n) for n in range(60)]
        edit(lines)
        (tmp_path / f"{axis}.{suffix}").write_text(("text\n" if suffix == "csv" else "") + "\n".join(lines) + "\n")
    for pool in read_pools(study_of(tmp_path, f"{{axis}}.{suffix}")).values():
        assert all(int(item.id) == int(item.text.split()[1]) + 1 for item in pool.items)


@pytest.mark.parametrize("keep_ids", [True, False])
def test_no_translation_of_an_atlas_item_is_tested(tmp_path, keep_ids):
    for axis in ("en", "de", "fr", "es"):
        write_rows(tmp_path / f"{axis}.jsonl", (row if keep_ids else row["text"] for row in parallel_rows(axis)))
    atlas, test = {"axes": ["en", "de"], "items": {"en": 20, "de": 8}}, {"axes": ["de", "fr", "es"], "items": 99}
    drawn = draw(study_of(tmp_path, "{axis}.jsonl", ("en", "de", "fr", "es"), atlas, test))
    for axis in test["axes"]:
        assert set(numbers(drawn["test", axis])) == set(range(60)) - set(numbers(drawn["atlas", "en"]))
        assert drawn["test", axis].summary.available == 40


def test_unrelated_corpora_with_the_same_ids_lose_nothing(tmp_path):
    for shift, name in enumerate(["en", "de", "test-en", "test-de"]):
        write_rows(tmp_path / f"{name}.jsonl", ({"id": n, "text": passage(name, 100 * shift + n)} for n in range(40)))
    drawn = draw(study_of(tmp_path, "{axis}.jsonl", test={"data": "test-{axis}.jsonl", "items": 40}))
    assert drawn["test", "en"].summary.items == 40


def belebele(axis):
    options = {f"mc_answer{n}": f"option {n}" for n in (1, 2, 3, 4)}
    rows = [
        {"link": f"wiki/{n // 2}", "question_number": 1 + n % 2, "flores_passage": f"{axis} {n // 2}"}
        | {"question": f"Q{n}", **options, "correct_answer_num": "3"}
        for n in range(80)
    ]
    return random.Random(axis).sample(rows, len(rows))


@pytest.mark.parametrize("metric", ["nll", "choice"])
def test_belebele_in_another_order_in_each_language(tmp_path, metric):
    for axis in ("en", "de"):
        write_rows(tmp_path / f"{axis}.jsonl", belebele(axis))
    drawn = draw(study_of(tmp_path, "{axis}.jsonl", atlas={"items": {"en": 15, "de": 8}}, test={"metric": metric}))
    questions = [[case.item.problem for case in drawn["test", axis].cases] for axis in ("en", "de")]
    assert questions[0] == questions[1]
    assert not set(numbers(drawn["test", "de"])) & set(numbers(drawn["atlas", "en"]))
    assert drawn["test", "de"].cases[0].item.solution == "option 3"


def test_drawing_around_what_is_already_drawn_or_was_scored(tmp_path):
    for axis in ("en", "de"):
        write_rows(tmp_path / f"{axis}.jsonl", parallel_rows(axis))
    study = study_of(tmp_path, "{axis}.jsonl")
    first = draw(study)
    pools = {key: pool for key, pool in read_pools(study).items() if key[0] == "test"}
    again = draw_samples(study, pools, byte_tokenizer(), None, {key: each.cases for key, each in first.items()})
    assert {key: each.summary for key, each in again.items()} == {key: first[key].summary for key in pools}
    fresh = draw(study, avoid={mark for case in first["test", "en"].cases for mark in marks(case.item)})["test", "de"]
    assert not set(numbers(fresh)) & set(numbers(first["test", "en"]))
    assert fresh.summary.left_out["seen_before"] == 12


@settings(max_examples=6)
@given(st.integers(0, 99), st.booleans())
def test_a_large_source_is_thinned_without_changing_its_order(seed, with_ids):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr("lesion.items.pools.ALL_POOLS_BYTES", 1)
        ids = [f"é{n}" if with_ids else str(n + 1) for n in range(1500)]
        for axis in ("en", "de"):
            rows = ({"text": passage(axis, n)} | ({"id": ids[n]} if with_ids else {}) for n in range(1500))
            write_rows(Path(name, f"{axis}.jsonl"), rows)
        pool = read_pools(study_of(Path(name), "{axis}.jsonl", test={"shots": 2}, seed=seed))["test", "en"]
    assert len(pool.items) < 200 and pool.size == 1500
    for is_atlas in (True, False):
        expected = sorted(ids, key=lambda each: seed_for(seed_for(seed, is_atlas), each))
        found = [item.id for item in pool.shuffled(seed, is_atlas)]
        assert found[:12] == expected[:12] and found[-2:] == expected[-2:]


def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("lesion.study.readers.opening.LONGEST_ROW", 100)
    (tmp_path / "a.jsonl").write_text(json.dumps("a") + "\n" + json.dumps("b" * 200))
    with pytest.raises(lesion.LesionError, match="line 2: over the limit"):
        read(tmp_path / "a.jsonl")


def test_a_book_is_cut_when_read_and_scored_as_if_whole(tmp_path, monkeypatch):
    for axis in ("en", "de"):
        write_rows(tmp_path / f"{axis}.jsonl", (f"{axis} {n} " + "word " * 20_000 for n in range(20)))
    cut = draw(study_of(tmp_path, "{axis}.jsonl"))["test", "en"]
    monkeypatch.setattr("lesion.items.pools.LONGEST_TEXT", 10**9)
    whole = draw(study_of(tmp_path, "{axis}.jsonl"))["test", "en"]
    assert len(texts(cut)[0]) < len(texts(whole)[0])
    assert (cut.summary.fingerprints, cut.summary.cut) == (whole.summary.fingerprints, 12)


def test_a_corpus_whose_own_answers_fail_is_refused_when_drawn(tmp_path):
    if sandbox.unavailable():
        pytest.skip("there is no sandbox")
    for axis in ("en", "de"):
        rows = ({"text": f"{axis} {n}", "code": "x = 1", "test_list": ["assert x == 2"]} for n in range(20))
        write_rows(tmp_path / f"{axis}.jsonl", rows)
    with pytest.raises(lesion.LesionError, match="Pass 'test', axis 'en': the source's own reference answers fail"):
        draw(study_of(tmp_path, "{axis}.jsonl", test={"metric": "code"}))
