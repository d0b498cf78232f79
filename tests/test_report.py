import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from architectures import save_tiny
from browser import opened
from studies import write_rows
from test_run import run

import lesion
from lesion.records.verdict import Verdict
from lesion.report import explorer
from lesion.report.terminal import show_verdict
from lesion.store.cards import read_sample
from lesion.store.folder import RunFolder
from lesion.tools.families import find_families

AXES = ["<script>x</script>", "=1+1", "$a_b$ & 50%", "../up", "العربية", "中文", "[red]\x1b[2J"]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    save_tiny("granitemoe", folder / "model")
    for index, axis in enumerate(AXES):
        write_rows(folder / f"{index}.jsonl", ({"text": f"{n} <img src=x> {axis}"} for n in range(16)))
    corpus = {"data": {axis: f"{index}.jsonl" for index, axis in enumerate(AXES)}, "items": 8}
    study = lesion.Study(
        model="model", atlas=corpus, passes={"<b>$": corpus}, controls={"random_draws": 2, "load_matched": False}
    )
    audit = run(study.within(folder), folder / "run")
    audit.expert(family=AXES[0], progress=False)
    return audit


def test_names_and_texts_stay_text_in_the_page(awkward):
    page = (awkward.path / "report.html").read_text()
    assert page.count("<script") == page.count("</script") == 2 and "<img" not in page and "&lt;script&gt;" in page
    assert not re.search(r'(?:src|href)="(?!data:|#)', page)
    assert "<script" not in awkward._repr_html_()


def test_exports_are_escaped(awkward, tmp_path):
    awkward.export(tmp_path)
    assert (tmp_path / "damage.pdf").read_bytes().startswith(b"%PDF") and "中文" in (
        tmp_path / "damage.svg"
    ).read_text()
    assert pd.read_csv(tmp_path / "verdicts.csv")["family"].tolist() == ["'" * (axis == "=1+1") + axis for axis in AXES]
    assert r"\$a\_b\$ \& 50\%" in (tmp_path / "passes.tex").read_text()
    written = list(map(Path, find_families(awkward.path, export=tmp_path / "families").exported))
    assert {path.parent for path in written} == {tmp_path / "families"}
    assert [json.loads(path.read_text())["axis"] for path in written] == AXES


def test_the_terminal_obeys_no_name(awkward, capsys):
    show_verdict(Verdict(**awkward.verdict), awkward.path)
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and r"[red]\x1b[2J" in shown


def test_tables_and_figures_hold_the_verdicts_numbers(finished):
    audit = lesion.load(finished.path)
    row = audit.tables["passes"].set_index(["family", "pass"]).loc["gamma", "long"]
    result = audit.verdict["families"]["gamma"]["passes"]["long"]
    assert (row["on_target"], row["high"], row["outcome"]) == (
        result["on_target"],
        result["on_target_ci"][1],
        "entangled",
    )
    assert audit.figures["damage"].axes[1].images[0].get_array()[2, 3] == result["worst_off_target"]


def test_findings_come_before_controls(finished):
    page = (finished.path / "report.html").read_text()
    assert re.findall(r'<h2 id="(\w+)"', page)[:2] == ["findings", "explorer"]
    assert re.findall(r'<h2 id="(\w+)"', page)[-2:] == ["controls", "record"]
    assert re.findall(r'class="badge (\w+)"', page) == ["robust", "robust", "not_modular", "not_modular"]


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("Chromium is not installed")
    with opened() as visit:
        yield visit


def marked(page, mark):
    cells = page.locator(f"#map .{mark}").evaluate_all("all => all.map(each => Number(each.dataset.cell))")
    return {divmod(cell, 16) for cell in cells}


def test_a_browser_shows_the_whole_report_as_text(awkward, browser):
    page, errors = browser(awkward.path / "report.html")
    assert page.locator("svg").count() == len(awkward.figures) and page.locator("dt").count() == len(AXES)
    assert page.locator("#axis option").all_text_contents() == ["all", *AXES]
    for index, axis in enumerate(AXES):
        page.select_option("#text", str(index))
        assert page.text_content("#tokens").endswith(f" <img src=x> {axis}")
    assert AXES[0] in page.text_content("#chosen") and "We audited model" in page.text_content("main")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2 and not errors


def test_the_browser_runs_no_other_script(awkward, browser, tmp_path):
    text = (awkward.path / "report.html").read_text()
    (tmp_path / "edited.html").write_text(text.replace("<main>", "<main><script>document.title = 'ran'</script>"))
    page, errors = browser(tmp_path / "edited.html")
    assert page.title() != "ran" and "Content Security Policy" in errors[0] and page.is_visible("#map")


def test_the_explorer_shows_what_was_planted(planted, finished, browser, tmp_path):
    audit, answer = lesion.load(shutil.copytree(finished.path, tmp_path / "run")), planted[1]
    layer, (member, _) = next(iter(answer.modules["beta"].items()))
    card = audit.expert(f"{layer}.{member}", progress=False)
    page, errors = browser(audit.path / "report.html")
    assert marked(page, "critical") == {(0, answer.critical[0][0])}
    modules = [audit.families[name] for name in ("alpha", "beta")]
    assert marked(page, "member") == {(at, e) for family in modules for at, members in family.items() for e in members}

    page.click(f'[data-cell="{layer * 16 + member}"]')
    assert "used most by \u2068beta\u2069, on 100.0%" in page.text_content("#pointed")
    assert page.text_content("#chosen h3") == f"Expert {layer}.{member}" and "Promotes" in page.text_content("#chosen")
    page.select_option("#colouring", "effect")
    page.select_option("#axis", "1")
    assert float(page.text_content("#pointed").split()[2]) == pytest.approx(card["effect"]["beta"], abs=0.005)

    page.select_option("#colouring", "rate")
    page.fill("#go", "3.5")
    counts = RunFolder(audit.path).load_atlas().total("counts")[:, 3]
    shown = page.locator("#chosen .bar").all_text_contents()[:4]
    assert [float(each[:-1]) for each in shown] == pytest.approx(400 * counts[:, 5] / counts.sum(1), abs=0.1)

    page.emulate_media(media="print")
    assert page.is_visible("#map") and page.is_visible("#chosen") and not page.is_visible("nav") and not errors


def test_the_explorer_works_by_keyboard(finished, browser):
    page, errors = browser(finished.path / "report.html")
    page.focus("#go")
    for key in ("Tab", "PageUp", "Home", "ArrowLeft", "ArrowDown", "ArrowDown", "End", "ArrowLeft"):
        page.keyboard.press(key)
    assert page.text_content("#chosen h3") == "Expert 2.14"
    assert page.get_attribute(":focus", "aria-label").startswith("Expert 2.14: ")
    for key in ("Tab", "ArrowDown", "Tab", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    sample, index = read_sample(RunFolder(finished.path)), int(page.input_value("#text"))
    assert page.text_content(":focus") == sample.texts[index].pieces[2]
    routed = sample.experts[:, sum(len(text.pieces) for text in sample.texts[:index]) + 2]
    colours = page.locator("#map [role=gridcell]").evaluate_all("all => all.map(each => each.style.backgroundColor)")
    lit = np.reshape(colours, (4, 16)) != max(colours, key=colours.count)
    assert [np.flatnonzero(row).tolist() for row in lit] == np.sort(routed).tolist() and not errors


def test_a_folder_without_single_tokens_gets_the_map(finished, browser, tmp_path):
    audit = lesion.load(shutil.copytree(finished.path, tmp_path / "run", ignore=shutil.ignore_patterns("routing.npz")))
    page, errors = browser(audit.report())
    page.click('[data-cell="17"]')
    for option in page.locator("#colouring option").all_text_contents():
        page.select_option("#colouring", label=option)
    assert page.text_content("#chosen h3") == "Expert 1.1" and page.locator("#tokens").count() == 0 and not errors


def test_texts_give_way_to_the_size_of_the_page(finished, monkeypatch):
    monkeypatch.setattr(explorer, "MOST_BYTES", 4000)
    shown = explorer.explorer(lesion.load(finished.path)._results, [])
    assert 3000 < len(shown.rate + shown.sample.experts + shown.sample.shares) * 3 / 4 <= 4000
    assert {text.axis for text in shown.sample.texts} == set(shown.axes)
