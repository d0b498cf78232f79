"""Every column that bears on an item is used or named."""

import json

import pandas as pd
import pytest
from architectures import byte_tokenizer
from sources import draw, problems, read, read_rows, study_of, texts
from studies import write_rows

import lesion
from lesion.items.preview import preview
from lesion.study.formats import Item

QA = {"question": "Who?", "answer": "Ann"}
OPTIONS = ["tin", "zinc", "iron", "gold"]


@pytest.mark.parametrize(
    ("row", "keys", "question", "solution"),
    [
        (QA, {}, "Who?", "Ann"),
        ({"Context": "Ann ran.", **QA}, {}, "Ann ran.\n\nWho?", "Ann"),
        ({"text": "Ann ran.", **QA}, {}, "Ann ran.\n\nWho?", "Ann"),
        ({"passage": "Ann ran.", **QA}, {}, "Ann ran.\n\nWho?", "Ann"),
        ({"notes": "Ann ran.", **QA}, {"context": "notes"}, "Ann ran.\n\nWho?", "Ann"),
        ({"context": "Ann ran.", **QA}, {"context": False}, "Who?", "Ann"),
        ({"text": "Q: Who? A: Ann", **QA}, {}, "Who?", "Ann"),
        ({"article": "wiki/17", **QA}, {}, "Who?", "Ann"),
        ({"article": "x" * 200, **QA}, {}, "x" * 200 + "\n\nWho?", "Ann"),
        ({"long": "It was Ann.", **QA}, {"completion": "long"}, "Who?", "It was Ann."),
        ({"solution": "It was Ann.", **QA}, {}, "Who?", "It was Ann."),
        ({"other": "Why?", **QA}, {"prompt": "other", "completion": "answer"}, "Why?", "Ann"),
        ({"problem": "1+1", "solution": "2", "long": "two"}, {"completion": "long"}, "1+1", "two"),
        ({"text": "1+1", "long": "two"}, {"completion": "long"}, "1+1", "two"),
        ({"context": "c", "question": "q", "answers": {"text": ["a"]}, "b": "B"}, {"answer": "b"}, "c\n\nq", "B"),
        ({"context": "c", "prompt": "p", "completion": "x"}, {}, "c\n\np", "x"),
        ({"translation": {"EN": "Hi", "de": "Tag"}}, {"text": "translation.en"}, "Hi", ""),
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, {}, "Add.\n\n1, 2", "3"),
    ],
)
def test_the_parts_of_an_item(tmp_path, row, keys, question, solution):
    pool = read_rows(tmp_path, [row], **keys)
    assert (pool.items[0].question, pool.items[0].solution) == (question, solution)
    assert all(f"`{column.lower()}" in pool.read_as for column in row)


def test_unused_columns_are_named_and_rival_passages_are_a_question(tmp_path):
    assert read_rows(tmp_path, [{"id": 1, "hint": "h", **QA}]).read_as == (
        "Read as questions and answers: `question` as prompt; `answer`. Ids from `id`. Not used: `hint`."
    )
    with pytest.raises(lesion.LesionError, match="both `context` and `passage`"):
        read_rows(tmp_path, [{"context": "a", "passage": "b", **QA}])


def test_a_column_that_only_late_rows_have(tmp_path):
    rows = [{"question": f"q{n}", "answer": "a"} for n in range(70)] + [{"context": "c", **QA}]
    assert read_rows(tmp_path, rows).items[-1].question == "c\n\nWho?"


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        (dict(zip("ABCD", OPTIONS, strict=True), answer="B"), {}),
        (dict(zip("ABCDE", [*OPTIONS, ""], strict=True), answer="(b)"), {}),
        (dict(zip("ABCD", OPTIONS, strict=True), answer="zinc"), {}),
        ({f"Option {n}": each for n, each in enumerate(OPTIONS, 1)} | {"answer": 2}, {}),
        ({f"choice_{n}": each for n, each in zip("abcd", OPTIONS, strict=True)} | {"correct_answer": "B"}, {}),
        (dict(zip("wxyz", OPTIONS, strict=True), key="B"), {"options": list("wxyz"), "answer": "key"}),
        ({"choices": OPTIONS, "answer": 1.0}, {}),
        ({"choices": json.dumps(OPTIONS), "answer": "2"}, {"answers_from": 1}),
        ({"choices": {"text": OPTIONS, "label": list("1234")}, "answerKey": "2"}, {}),
        ({"options": dict(zip("ABCD", OPTIONS, strict=True)), "answer": "B"}, {}),
        ({"options": OPTIONS, "answer": "A", "mended": "B"}, {"answer": "mended"}),
    ],
)
def test_the_options_and_the_right_one(tmp_path, row, keys):
    item = read_rows(tmp_path, [{"question": "Which?", **row}], **keys).items[0]
    assert (item.problem, item.options, item.answer, item.solution) == ("Which?", OPTIONS, "B", "zinc")


@pytest.mark.parametrize("answers", [[1, 2, 3, 4], [1, 2, 3] * 6])
def test_answers_numbered_from_1(tmp_path, answers):
    rows = [{"question": f"q{n}", "choices": OPTIONS, "answer": answer} for n, answer in enumerate(answers)]
    with pytest.raises(lesion.LesionError, match="numbered from 1.*answers_from = 1"):
        read_rows(tmp_path, rows)
    assert [item.solution for item in read_rows(tmp_path, rows, answers_from=1).items[:3]] == OPTIONS[:3]


def test_options_that_are_numbers(tmp_path):
    def rights(options, answers):
        rows = [{"question": f"q{n}", "options": options, "answer": each} for n, each in enumerate(answers)]
        return [item.answer for item in read_rows(tmp_path, rows).items]

    assert rights(["2", "7", "1"], ["7", "2"]) == ["B", "A"]
    assert rights(["2", "7", "1"], [0, 2]) == ["A", "C"]
    with pytest.raises(lesion.LesionError, match="text, or their numbers"):
        rights(["2", "7", "1"], ["1", "2"])


TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"messages": TURNS}, {}),
        (TURNS, {}),
        ({"messages": json.dumps(TURNS), "prompt": "Hi"}, {}),
        ({"Chosen": TURNS}, {"messages": "chosen"}),
        ({"messages": [*TURNS, {"role": "user", "content": "Bye"}]}, {}),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, {}),
        ({"prompt": TURNS[:1], "completion": TURNS[1:]}, {}),
        ({"messages": [{"role": "User", "content": [{"type": "text", "text": "Hi"}], "name": None}, TURNS[1]]}, {}),
    ],
)
def test_conversations(tmp_path, row, keys):
    (item,) = read_rows(tmp_path, [row], **keys).items
    assert item.messages == TURNS
    assert Item(**json.loads(json.dumps(vars(item)))) == item


def test_conversations_that_cannot_be_scored(tmp_path):
    pool = read_rows(tmp_path, [{"messages": TURNS[:1]}, {"messages": []}, {"system": "Be kind.", "messages": TURNS}])
    assert pool.empty == 2 and [turn["role"] for turn in pool.items[0].messages] == ["system", "user", "assistant"]
    assert "`weight`" in read_rows(tmp_path, [[TURNS[0], TURNS[1] | {"weight": 0}]]).read_as
    for turn, message in (({"role": "bob", "content": "x"}, "role 'bob'"), ("Hi", "a turn should be")):
        with pytest.raises(lesion.LesionError, match=f"row 1: .*{message}"):
            read_rows(tmp_path, [{"messages": [turn, *TURNS]}])


def test_a_preview_shows_what_is_scored(tmp_path):
    for axis in ("en", "de"):
        write_rows(tmp_path / f"{axis}.jsonl", ({"question": f"{axis} {n}?", "answer": "Ann"} for n in range(20)))
        talks = ([{"role": "user", "content": f"{axis} {n}"}, TURNS[1], *TURNS] for n in range(20))
        write_rows(tmp_path / f"chat-{axis}.jsonl", talks)
    drawn = draw(
        study_of(tmp_path, "{axis}.jsonl", atlas={"data": "chat-{axis}.jsonl"}, test={"metric": "solution_nll"})
    )
    case = drawn["test", "en"].cases[0]
    parts = preview(case, byte_tokenizer()).parts
    assert [(part.text, part.scored) for part in parts] == [(f"{case.item.problem}\n", False), ("Ann", True)]
    parts = preview(drawn["atlas", "en"].cases[0], byte_tokenizer()).parts
    assert [part.text for part in parts if part.scored] == ["Hello", "Hello"]


def test_one_table_for_all_axes_in_any_letter_case(tmp_path):
    rows = [(language, f"{language.strip().lower()} {n}") for n in range(20) for language in ("EN", " De", "fr")]
    pd.DataFrame([*rows, (None, "stray")], columns=["Language", "Text"]).to_csv(tmp_path / "all.csv", index=False)
    drawn = draw(study_of(tmp_path, {"path": "all.csv", "axis": "LANGUAGE"}))
    assert sorted(texts(drawn["atlas", "en"]) + texts(drawn["test", "en"])) == sorted(f"en {n}" for n in range(20))
    assert [text.replace("en", "de") for text in texts(drawn["test", "en"])] == texts(drawn["test", "de"])
    assert "Rows not used: fr (20), blank (1)." in drawn["test", "de"].summary.read_as
    with pytest.raises(lesion.LesionError, match="no row whose `language` is 'fra'. Did you mean 'fr'"):
        draw(study_of(tmp_path, {"path": "all.csv", "axis": "language"}, axes=("en", "fra")))


def test_chinese_in_one_script(tmp_path):
    simplified, traditional = "这个国家的经济发展很快。", "這個國家的經濟發展很快。"
    write_rows(tmp_path / "a.jsonl", [simplified, traditional, simplified + traditional])
    assert problems(tmp_path / "a.jsonl", script="Hans") == [simplified]
    assert problems(tmp_path / "a.jsonl", script="Hant") == [traditional]
    assert "not in the script Hans: 2" in read(tmp_path / "a.jsonl", script="Hans").read_as
