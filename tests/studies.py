"""Small studies, and ways to run them as a user would."""

import json
import random
import subprocess
import sys

import lesion
from lesion.planted.model import AXES

ALPHABETS = {"en": "abcdefgh ", "el": "αβγδεζηθ ", "num": "0123456789+"}
TOML = """
model = "model"
[domains]
text = ["en", "el", "num"]
[atlas]
data = "{axis}.jsonl"
items = 8
max_tokens = 24
[controls]
random_draws = 3
load_matched = false
[passes.first]
data = "{axis}.jsonl"
items = 8
max_tokens = 24
"""


def planted_study(folder, **settings):
    passes = {corpus: {"data": f"{corpus}/{{axis}}.jsonl"} for corpus in ("short", "long")}
    usual = {"model": "model", "domains": {"toy": AXES}, "atlas": {"data": "atlas/{axis}.jsonl"}, "passes": passes}
    return lesion.Study(**usual | settings).within(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def text_study(folder, toml=TOML, items=20):
    """For a model with the byte tokenizer in `folder / "model"`."""
    chance = random.Random(0)
    for axis, letters in ALPHABETS.items():
        write_rows(
            folder / f"{axis}.jsonl",
            ({"text": "".join(chance.choices(letters, k=chance.randint(8, 30)))} for _ in range(items)),
        )
    (folder / "study.toml").write_text(toml)
    return folder / "study.toml"


def command(*arguments, **settings):
    return subprocess.run(
        [sys.executable, "-m", "lesion", *map(str, arguments)], capture_output=True, text=True, **settings
    )


def scores_of(audit):
    return audit.scores.set_index(["pass", "condition", "axis", "item"])["score"].sort_index()
