import gzip
import shutil
import tempfile
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sources import draw, problems, read, study_of
from studies import write_rows

import lesion


def paragraph(document, number):
    return textwrap.fill(f"Paragraph {number} of {document}. " + "It goes on for a while. " * (4 + number), 60)


def write_documents(folder, count=4, paragraphs=6):
    (folder / "deep").mkdir(parents=True)
    for index in range(count):
        text = "\n\n".join(paragraph(f"{folder.name}{index}", number) for number in range(paragraphs))
        (folder / ("deep" if index else "") / f"{index}.txt").write_text(text + "\n")


@pytest.mark.parametrize("path", ["{axis}", "{axis}/", "{axis}/**/*.txt", "{axis}\\**\\*", "{axis}/**", "{axis}.zip"])
def test_documents_are_cut_at_paragraphs_and_grouped(tmp_path, path):
    folder = tmp_path / "study [1]"
    for axis in ("en", "de"):
        write_documents(folder / axis)
        (folder / axis / ".DS_Store").write_bytes(b"\0")
        shutil.make_archive(folder / axis, "zip", folder / axis)
    drawn = draw(study_of(folder, path, test={"items": 99}))
    items = [case.item for name in ("atlas", "test") for case in drawn[name, "en"].cases]
    assert sorted(item.text for item in items) == sorted(paragraph(f"en{d}", n) for d in range(4) for n in range(6))
    assert len({(item.group, item.text.split()[3]) for item in items}) == len({item.group for item in items}) == 4
    assert [case.item.id for case in drawn["test", "en"].cases] == [case.item.id for case in drawn["test", "de"].cases]


def test_a_document_reads_the_same_however_it_was_saved(tmp_path):
    write_documents(tmp_path / "en")
    clean = [(item.id, item.group, item.text) for item in read(tmp_path / "en").items]
    first, second = tmp_path / "en" / "0.txt", tmp_path / "en" / "deep" / "1.txt"
    first.write_bytes(("\n" + first.read_text().replace("\n\n", "\n \n\n")).replace("\n", "\r\n").encode("utf-8-sig"))
    Path(f"{second}.gz").write_bytes(gzip.compress(second.read_bytes()))
    second.unlink()
    (tmp_path / "en" / "scan.PDF").write_bytes(b"%PDF")
    pool = read(tmp_path / "en")
    assert [(item.id, item.group, item.text) for item in pool.items] == clean
    assert "Files not read: 1 .pdf" in pool.read_as


@given(
    st.lists(st.sampled_from(["word ", "Stop. ", "字" * 700, "。", "\n", "\n\n", "    x", "a b " * 200]), max_size=25)
)
def test_cutting_loses_nothing_and_bounds_every_item(parts):
    text = "".join(f"{part}{index}" if part.strip() else part for index, part in enumerate(["Begin", *parts]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.md").write_text(text)
        pool = read(Path(folder, "a.md"))
    assert pool.repeated or "".join("".join(item.text for item in pool.items).split()) == "".join(text.split())
    assert max(len(item.text) for item in pool.items) <= 1280
    assert len({item.id for item in pool.items}) == len(pool.items)


def test_a_heading_stays_with_its_paragraph_and_sentences_stay_whole(tmp_path):
    (tmp_path / "a.md").write_text(
        f"# Title\n\n{paragraph('a', 1)}\n\n" + " ".join(f"It is day {n}." for n in range(300))
    )
    first, *others = problems(tmp_path / "a.md")
    assert first == f"# Title\n\n{paragraph('a', 1)}"
    assert len(others) > 2 and all(text.startswith("It is") and text.endswith(".") for text in others)


def test_a_folder_of_tables_is_one_table(tmp_path):
    (tmp_path / "set").mkdir()
    for shard in range(2):
        write_rows(tmp_path / "set" / f"{shard}.jsonl", ({"text": f"{shard}-{n}"} for n in range(2)))
    (tmp_path / "set" / "README.md").write_text("About.")
    assert problems(tmp_path / "set") == ["0-0", "0-1", "1-0", "1-1"]
    (tmp_path / "set" / "story.txt").write_text("Once.")
    with pytest.raises(lesion.LesionError, match="both tables"):
        read(tmp_path / "set")
