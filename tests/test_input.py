import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tempfile
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow
import pytest
from architectures import byte_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from sources import problems, read
from studies import TOML, text_study, write_rows

import lesion
from lesion.items.pools import read_pools
from lesion.items.sampling import draw_samples
from lesion.study.readers import json_rows

TEXTS = ["NA", "null", "    indented = 1\n\treturn", 'a, b; "c"', "مرحبا", "007", "one\u2028line"]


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
    frame.to_excel(tmp_path / "a.xlsx", startrow=2, startcol=1)
    frame.to_json(tmp_path / "lines.json", orient="records", lines=True)
    for path in list(tmp_path.iterdir()):
        content = path.read_bytes()
        for suffix, compress in {"gz": gzip.compress, "BZ2": bz2.compress, "xz": lzma.compress, "zst": zstd}.items():
            Path(f"{path}.{suffix}").write_bytes(compress(content))
        with zipfile.ZipFile(f"{path}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(path.name, content)
            archive.writestr(f"__MACOSX/._{path.name}", b"\0")
    with pytest.raises(lesion.LesionError, match="Unpack it"):
        read(tmp_path / "a.parquet.zst")
    (tmp_path / "a.parquet.zst").unlink()
    for path in tmp_path.iterdir():
        assert problems(path) == TEXTS, path.name


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt", "csv.gz"])
@pytest.mark.parametrize(
    ("encoding", "text"), [("Windows-1252", "café “5 €”"), ("utf-16", "مرحبا"), ("gb18030", "中文")]
)
def test_a_named_encoding(tmp_path, suffix, encoding, text):
    content = (("" if suffix == "txt" else "text\r\n") + f"{text}\r\n").encode(encoding)
    (tmp_path / f"a.{suffix}").write_bytes(gzip.compress(content) if suffix.endswith("gz") else content)
    assert problems(tmp_path / f"a.{suffix}", encoding=encoding) == [text]


CELLS = st.text('ab" ', min_size=1).filter(str.strip)


@given(st.lists(st.tuples(st.text('ab" \t\n', min_size=1).filter(str.strip), CELLS), min_size=1, max_size=5))
def test_a_tsv_that_is_really_quoted(rows):
    rows = [('He said "so".', "x"), *((f"{index}{text}", note) for index, (text, note) in enumerate(rows))]
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(rows, columns=["text", "note"]).to_csv(Path(folder, "a.tsv"), sep="\t", index=False)
        assert problems(Path(folder, "a.tsv")) == [text for text, _ in rows]


@pytest.mark.parametrize(
    "lines",
    [
        ['"We will go on, he said.', "Nothing can stop us.", 'Not even rain."', "So they did."],
        ['"Go," he said.', '"No."', 'A 5" nail.'],
        ['"No."', "She left."],
        ['"It never closes.', "Next."],
    ],
)
@pytest.mark.parametrize("layout", ["text\tid", "id\ttext", "id\ttext\tnote", "text\r\tid\r"])
def test_a_tsv_without_quoting_is_a_row_a_line(tmp_path, lines, layout):
    rows = [layout.replace("id", str(index)).replace("text", line) for index, line in enumerate(lines)]
    (tmp_path / "a.tsv").write_bytes("\n".join([layout, *rows]).encode())
    assert problems(tmp_path / "a.tsv") == lines


def test_a_short_row_elsewhere_does_not_merge_rows_and_indented_code_stays_whole(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Go\n2\ton\n3\tnow"\n4\n')
    assert problems(tmp_path / "a.tsv") == ['"Go', "on", 'now"']
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"def f():\n\treturn 1"\n')
    assert problems(tmp_path / "a.tsv") == ["def f():\n\treturn 1"]


def test_a_lone_column_whose_quoting_cannot_be_told_is_a_question(tmp_path):
    (tmp_path / "a.tsv").write_text('text\n"One\ntwo"\nthree\n')
    with pytest.raises(lesion.LesionError, match="line 2: a quote opens here"):
        read(tmp_path / "a.tsv")
    assert problems(tmp_path / "a.tsv", quoted=True) == ["One\ntwo", "three"]
    assert problems(tmp_path / "a.tsv", quoted=False) == ['"One', 'two"', "three"]


def test_ntrex_joined_by_tabs(shared, tmp_path):
    columns = {
        axis: [json.loads(line)["text"] for line in (shared / "corpora" / "ntrex" / f"{axis}.jsonl").open()]
        for axis in ("en", "de", "ar")
    }
    (tmp_path / "a.tsv").write_text("\n".join(map("\t".join, [columns, *zip(*columns.values(), strict=True)])))
    for axis, expected in columns.items():
        assert problems(tmp_path / "a.tsv", text=axis) == expected


def test_a_workbooks_sheets_numbers_and_dates(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this file"])
    for name, answer in {"En": 42, "de": 0.1 + 0.2, "dated": pd.Timestamp("2024-01-02")}.items():
        for row in (["Question", "Answer"], [], ["How much?", answer]):
            (book[name] if name in book else book.create_sheet(name)).append(row)
    book.create_sheet("empty")
    book.save(tmp_path / "a.xlsx")
    assert [read(tmp_path / "a.xlsx", sheet=name).items[0].answer for name in ("en", "de")] == ["42", "0.3"]
    for sheet, message in {
        None: "sheets 'En', 'de'",
        "dated": "row 3: `answer` holds the date",
        "d": "no sheet",
    }.items():
        with pytest.raises(lesion.LesionError, match=message):
            read(tmp_path / "a.xlsx", sheet=sheet)


JSON = st.recursive(st.none() | st.integers(-9, 9) | st.text("a[\\"), lambda inner: st.lists(inner, max_size=2))


@given(st.lists(JSON, min_size=1, max_size=4), st.booleans())
def test_a_large_json_file_is_streamed_to_the_same_rows(extras, wrapped):
    rows = [{"text": f"t{index}", "extra": {"deep": extra}} for index, extra in enumerate(extras)]
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "LARGEST_PARSED_WHOLE", 1)
        document = {"about": {"tags": [1]}, "data": rows, "version": 1} if wrapped else rows
        Path(folder, "a.json").write_text(json.dumps(document, indent=1))
        assert [item.row for item in read(Path(folder, "a.json")).items] == rows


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
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "damaged or cut short"),
        ("a.jsonl.zst", zstd(b'{"text": "a"}\n' * 99)[:-4], "damaged or cut short"),
        ("a.csv.xz", b"text\na\n" * 9, "damaged or cut short"),
        ("a.zip", b"PK", "damaged or cut short"),
        ("a.json", b'{"text": {"0": "a"}}', 'orient="records"'),
        ("a.tsv", b'id\ttext\n1\t"a\nb\n', "line 2: broken quoting"),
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
        ('"{axis}.jsonl"', '{ path = "{axis}.jsonl", encoding = "ansi-x" }', "is no text encoding"),
        ('"{axis}.jsonl"', '{ path = "en.jsonl", axis = "txt" }', "no column 'txt'. Did you mean 'text'"),
        ('"{axis}.jsonl"', '{ path = "{axis}.jsonl", text = "a", completion = "b" }', "`completion` would go unused"),
        ("{axis}.jsonl", "{axis}/*.txt", "There is no file"),
        ("[domains]", 'hypotheses = ["nun"]\n[domains]', "Did you mean 'num'"),
        ("[passes.first]", '[passes.first]\nmetric = "nl"', "Did you mean 'nll'"),
        ("[passes.first]", '[passes.first]\nmetric = "solution_nll"', "has no solution"),
        ("[passes.first]", '[passes.first]\nmetric = { en = "choice" }', "mixes nats and accuracy"),
    ],
)
def test_a_bad_study_names_the_cause(tmp_path, old, new, message):
    with pytest.raises(lesion.LesionError, match=re.escape(message)):
        samples(text_study(tmp_path, TOML.replace(old, new, 1)))
