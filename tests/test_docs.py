"""The examples in the docs, run on a tiny model in place of Granite."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
from architectures import save_tiny
from studies import write_rows
from test_cli import invoke

import lesion

ROOT = Path(__file__).parent.parent
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORDS = {"en": "the cat", "ar": "القطة", "zh": "猫在这里", "es": "el gato"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def run_commands(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        assert invoke(*shlex.split(line)[1:])


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    save_tiny("granitemoe", folder / GRANITE)  # a folder of that name is found before the Hub's model
    for corpus in ("ntrex", "native"):
        (folder / corpus).mkdir()
        for axis, words in WORDS.items():
            write_rows(folder / corpus / f"{axis}.jsonl", ({"text": f"{corpus[1]}{n} {words}"} for n in range(16)))
    (folder / "study.toml").write_text(
        blocks("docs/study-file.md", "toml")[0].partition("[passes.flores]")[0].replace("120", "8")
    )
    return folder


def test_the_commands(workplace, monkeypatch):
    monkeypatch.chdir(workplace)
    run_commands("docs/commands.md")
    assert len(lesion.load("runs/first").followups) == 3 and Path("families/ar.json").exists()


def test_the_tutorial(workplace, monkeypatch):
    monkeypatch.chdir(workplace)
    run_commands("docs/tutorial.md")
    assert Path("figures/selectivity.svg").exists()


def test_the_tutorial_quotes_its_verdict():
    verdict = json.loads((ROOT / "examples/granite/verdict.json").read_text())
    expected = [
        f"| {axis} | {family['size']} | {name} | {each['on_target']:.2f} "
        f"[{each['on_target_ci'][0]:.2f}, {each['on_target_ci'][1]:.2f}] | {each['null_band']:.2f} | "
        f"{each['worst_off_target']:.2f} {each['worst_off_axis']} | `{each['outcome']}` | `{family['verdict']}` |"
        for axis, family in verdict["families"].items()
        for name, each in family["passes"].items()
    ]
    assert re.findall(r"^\| \S+ \| \d+ \| .*\|$", (ROOT / "docs/tutorial.md").read_text(), re.MULTILINE) == expected


def test_the_python_examples(workplace, monkeypatch):
    monkeypatch.chdir(workplace)
    names = {}
    exec("".join(blocks("docs/python.md", "python")), names)
    assert (names["routing"].counts[:, 3] == names["inputs"].input_ids.numel()).all()
    assert Path("paper/selectivity.pdf").exists() and "echo" in names["second"].verdict["passes"]


def test_every_study_and_option_in_the_docs_exists():
    pages = [path.relative_to(ROOT) for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))]
    corpus = {"data": "{axis}.txt"}  # for blocks that show only a part of a study
    around = {"model": "m", "domains": {"all": [*WORDS, "ja", "ko"]}, "atlas": corpus, "passes": {"p": corpus}}
    for page in pages:
        assert all(lesion.Study(**around | tomllib.loads(text)).passes for text in blocks(page, "toml"))
        for name, rest in re.findall(r"\blesion (\w+) (.*)", "".join(blocks(page, "sh"))):
            assert set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", invoke(name, "--help"))), rest
        for link in re.findall(r"\]\((?!http|#)([^)#]+)", (ROOT / page).read_text()):
            assert (ROOT / page).parent.joinpath(link).exists(), link
    assert all(lesion.Study.from_file(path).passes for path in ROOT.glob("examples/*/study.toml"))
