"""A study of the size of the paper's decisive pass, over made-up words."""

import json

from shapes import random_items
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import lesion

LANGUAGES = ["en", "es", "fr", "ar", "zh", "ja"]
SIZES = dict.fromkeys(LANGUAGES, 120) | {"math": 80, "code": 120, "general": 150}
WORDS = 250


def write_study(folder, passes=1, scale=1, lengths="mixed", **settings):
    """Expects the model in `folder / "model"`, and adds a tokenizer to it."""
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / "model")
    for seed, (axis, size) in enumerate(SIZES.items()):
        items = random_items(lengths, int(size * scale + 40) * (350 if lengths == "mixed" else 40), WORDS, seed)
        rows = [json.dumps({"text": " ".join(f"w{token}" for token in item)}) for item in items]
        (folder / f"{axis}.jsonl").write_text("\n".join(rows))
    test = {
        "data": "{axis}.jsonl",
        "items": {axis: int(size * scale) for axis, size in SIZES.items()},
        "max_tokens": 320,
    }
    return lesion.Study(
        model="model",
        hypotheses=["ar", "zh", "es", "math", "code", "general"],
        domains={"language": LANGUAGES, "capability": ["math", "code", "general"]},
        atlas={"data": "{axis}.jsonl", "items": 36, "max_tokens": 128},
        controls={"load_matched": False},
        passes={f"pass{index}": test for index in range(passes)},
        **settings,
    ).within(folder)
