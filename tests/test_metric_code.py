"""A change to an added metric is noticed, and nothing else is taken for one."""

import os
import subprocess
import sys

import pytest
from studies import planted_study

import lesion
from lesion.metrics.code_hash import code_hash
from lesion.metrics.registry import METRICS

SOURCE = """
import functools, operator, re
from dataclasses import dataclass
LIMIT, WORDS, PATTERN, UNUSED = 3, {"yes", "ja", "oui"}, re.compile("a+"), 0
LOG, CACHE, CALLS, FIRST = [], {}, 0, operator.itemgetter(0)
@dataclass
class Rule:
    least: int
    def holds(self, text):
        return len(text) > self.least
RULE = Rule(1)
@functools.cache
def tidy(text):
    return tidy(text[1:]) if text.startswith("#") else text.lower()
def make(weight):
    def grade(item, output, scale=1.0, *, shift=0):
        global CALLS
        CALLS += 1
        LOG.append(output)
        CACHE[output] = [word for word in tidy(output).split() if word in WORDS or word in {"si", "da"}]
        return (len(CACHE[output]) < LIMIT and RULE.holds(FIRST(output)) and not PATTERN.match(output)) * weight * scale
    return grade
grade = make(0.5)
"""


def graded_by(source, file="first.py"):
    names = {"__name__": "__main__"}
    exec(compile(source, file, "exec"), names)
    return names["grade"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("< LIMIT", "<= LIMIT"),
        ("= 3,", "= 4,"),
        ('"oui"', '"non"'),
        ('"da"', '"nie"'),
        ('"a+"', '"b+"'),
        ("lower", "upper"),
        ("scale=1.0", "scale=0.9"),
        ("shift=0", "shift=1"),
        ("make(0.5)", "make(0.6)"),
        ("Rule(1)", "Rule(2)"),
        ("> self.least", ">= self.least"),
        ("itemgetter(0)", "itemgetter(1)"),
        ("WORDS or", "WORDS and"),
    ],
)
def test_a_change_in_what_it_does_changes_the_hash(old, new):
    assert code_hash(graded_by(SOURCE)) != code_hash(graded_by(SOURCE.replace(old, new)))


def test_moving_describing_or_calling_it_does_not():
    edited = SOURCE.replace('"a+"), 0', '"a+"), 1').replace(
        "        global", '        "Words."\n        # why\n        global'
    )
    grade = graded_by("\n\n" + edited, "second.py")
    grade(None, "yes")
    assert code_hash(grade) == code_hash(graded_by(SOURCE))


@pytest.mark.parametrize(
    "source",
    [
        "import own_helpers\ngrade = lambda item, output: own_helpers.least() < 1",
        "from own_helpers import least\ngrade = lambda item, output: least() < 1",
        "def grade(item, output):\n    from own_helpers import least\n    return least() < 1",
        "import own_helpers, pandas\nT = pandas.DataFrame([own_helpers.least()])\ngrade = lambda item, output: T[0][0]",
    ],
)
def test_helpers_in_another_file_and_tables_count(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    hashes = []
    for least in (1, 22, 1):
        (tmp_path / "own_helpers.py").write_text(f"def least(): return {least}")
        hashes.append(code_hash(graded_by(source)))
        sys.modules.pop("own_helpers", None)
    assert hashes[0] == hashes[2] != hashes[1]


def test_every_process_agrees():
    script = f"{SOURCE}\nfrom lesion.metrics.code_hash import code_hash\nprint(code_hash(grade))"
    for seed in "12":
        printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
        assert printed.decode().strip() == code_hash(graded_by(SOURCE))


def test_a_folder_is_not_resumed_with_another_grader(planted, tmp_path, monkeypatch):
    def run(least):
        lesion.add_metric("own", prompt=lambda item: item.text, grade=lambda item, output: len(output) > least)
        passes = {"own": {"metric": "own", "data": "short/{axis}.jsonl", "items": 8, "max_new_tokens": 2}}
        controls = {"random_draws": 2, "load_matched": False, "critical_screen": False}
        return lesion.run(planted_study(planted[0], passes=passes, controls=controls), tmp_path / "run", progress=False)

    monkeypatch.setitem(METRICS, "own", None)
    run(1)
    run(1)
    with pytest.raises(lesion.LesionError, match="the code of its metric"):
        run(99)
