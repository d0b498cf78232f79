import csv
import io
import json
import re
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from architectures import byte_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from studies import TOML, text_study, write_rows

import lesion
from lesion.items.sampling import draw_samples, read_pools
from lesion.study.items import read_pool
from lesion.study.source import Source

TEXTS = ["NA", "null", "    indented = 1\n\treturn", 'a, b; "c"', "مرحبا", "007", "one\u2028line"]


def read(path, /, **columns):
    study = lesion.Study.model_construct().within(path.parent)
    return read_pool(study, Source(**{"path": path.name} | columns))


def problems(path, /, **columns):
    return [item.problem for item in read(path, **columns).items]


@given(
    st.lists(st.text('ab,;"\t\n |é中', min_size=1).filter(str.strip), min_size=1, max_size=6, unique=True),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "My export\n\n", "sep=;\n"]),
    st.sampled_from(["text", "Text", "TEXT "]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_table_reads_the_same_however_it_was_saved(texts, separator, ending, title, header, encoding):
    saved = io.StringIO()
    rows = [["id", header], *([f"r{index}", text] for index, text in enumerate(texts)), [], ["", ""]]
    csv.writer(saved, delimiter=separator, lineterminator=ending).writerows(rows)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.CSV").write_bytes((title + saved.getvalue()).encode(encoding))
        assert problems(Path(folder, "a.CSV")) == texts


def test_every_format_keeps_awkward_texts(tmp_path):
    frame = pd.DataFrame({"text": TEXTS})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "a.tsv", sep="\t")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True, force_ascii=False)
    frame.to_json(tmp_path / "a.json", orient="records")
    for path in tmp_path.iterdir():
        assert problems(path) == TEXTS, path.name


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"txet": "b"}\n', "row 2: there is no `text`"),
        ("a.jsonl", b'{"text": ["a"]}', "row 1: `text` should be text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "row 1"),
        ("a.jsonl", b"[" * 100_000, "nested too deeply"),
        ("a.jsonl", b'{"body": "a"}', "columns body"),
        ("a.jsonl", b"\n\n", "is empty"),
        ("a.csv", "text\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", "text\na".encode("utf-16-le"), "UTF-16"),
        ("a.csv", b"id,text\n1,a, b\n", "line 2: more cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: broken quoting"),
        ("a.csv", b'text\n"a\nb\n', "line 2: broken quoting"),
        ("a.csv", b"id, text\n1, a\n", "a space after each separator"),
        ("a.csv", b"sentence\na\n", "no header"),
        ("a.parquet", b"PAR1", "not a whole Parquet"),
        ("a.xlsx", b"PK", "not a whole workbook"),
        ("a.pdf", b"%PDF", "Save it as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_place_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(lesion.LesionError, match=f"{name}.*{re.escape(message)}"):
        read(tmp_path / name)


def test_named_columns_and_groups(tmp_path):
    write_rows(tmp_path / "a.jsonl", ({"Q": f"q{n}", "A": " a", "Title": n // 2} for n in range(4)))
    items = read(tmp_path / "a.jsonl", prompt="q", completion="A").items
    assert [item.text for item in items] == ["q0 a", "q1 a", "q2 a", "q3 a"]
    assert items[0].group == items[1].group != items[2].group


def samples(path):
    study = lesion.Study.from_file(path)
    return draw_samples(study, read_pools(study), byte_tokenizer(), None)


def test_nothing_is_lost_silently_and_the_atlas_shares_no_item(tmp_path):
    path = text_study(
        tmp_path, TOML.replace("items = 8\nmax_tokens = 24\n", "items = 99\nmax_tokens = 24\n").replace("99", "8", 1)
    )
    with (tmp_path / "en.jsonl").open("a") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in ["", None, "x", "twice", "twice"])
    drawn = samples(path)
    atlas, test = (drawn[name, "en"] for name in ("atlas", "first"))
    assert not {case.item.text for case in atlas.cases} & {case.item.text for case in test.cases}
    assert test.summary.left_out == {"empty": 2, "repeated": 1, "too_short": 1, "in_atlas": 8}
    assert test.summary.items == 13
    assert test.summary.cut == sum(len(case.item.text) > 24 for case in test.cases) > 0


def test_sampling_follows_the_seed_and_pairs_up_parallel_items(tmp_path):
    def ids(toml, axis):
        return [case.item.id for case in samples(text_study(tmp_path, toml))["first", axis].cases]

    assert ids(TOML, "en") == ids(TOML, "el") != ids("seed = 1" + TOML, "en")


def test_a_study_saved_on_windows_and_an_axis_named_no(tmp_path):
    (tmp_path / "s.toml").write_bytes(TOML.replace('"en"', '"no"').replace("\n", "\r\n").encode("utf-8-sig"))
    assert lesion.Study.from_file(tmp_path / "s.toml").hypotheses == ["no", "el", "num"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_tokens", "max_token", "unknown key 'max_token'. Did you mean 'max_tokens'"),
        ("[atlas]", "[Atlas]", "Did you mean 'atlas'"),
        ('model = "model"', "", "`model` is missing"),
        ("items = 8", "items = 7", "`atlas.items` cannot be 7"),
        ("items = 8", "items = 15", "leaves 5 usable items (15 in atlas)"),
        ("{axis}.jsonl", "data/{axis}.jsonl", "There is no file"),
        ("{axis}.jsonl", "C:\\data\\{axis}.jsonl", "Write paths with /"),
        ("{axis}.jsonl", "en.jsonl", "from the same place"),
        ('"el", "num"]', '"el"]\nother = ["num"]', "nothing to compare 'num' with"),
        ("[domains]", 'hypotheses = ["nun"]\n[domains]', "Did you mean 'num'"),
        ("[passes.first]", '[passes.first]\nmetric = "nl"', "Did you mean 'nll'"),
        ("[passes.first]", '[passes.first]\nmetric = "solution_nll"', "has no solution"),
        ("[passes.first]", '[passes.first]\nmetric = { en = "choice" }', "mixes nats and accuracy"),
    ],
)
def test_a_bad_study_names_the_cause(tmp_path, old, new, message):
    with pytest.raises(lesion.LesionError, match=re.escape(message)):
        samples(text_study(tmp_path, TOML.replace(old, new, 1)))
