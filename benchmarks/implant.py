"""A positive control in a trained model: teach eight experts of Granite a cipher, and see if the search finds them.

python benchmarks/implant.py CORPORA FOLDER [SEED ...]    # FOLDER keeps the implants for the next run

Beside the cipher stand English, Spanish and a second cipher that was never taught. Granite has experts of its own for
gibberish of any kind: without the second cipher they belong in the family too, and the right answer is not known.
"""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from granite import effects, load, probe_for, read, search_for, space_for, tokenized
from implanting import cipher, implanted, train
from safetensors.torch import load_file, save_file

from lesion.core.experts import from_pairs, pairs

WORDS, LENGTH, TOKENS, ALLOWANCE = 200, 32, 160, 32_000


def axes(corpora, corpus, seed):
    """The plain text is English cut down to its commonest words, which a few dozen steps can teach."""
    counts = Counter(re.findall("[a-z]+", " ".join(read(corpora / "flores200" / "en.jsonl")).lower()))
    common = {word for word, _ in counts.most_common(WORDS)}
    english, spanish = (read(corpora / corpus / f"{language}.jsonl") for language in ("en", "es"))
    plain = [" ".join(word for word in re.findall("[a-z]+", text.lower()) if word in common) for text in english]
    taught, untaught = ([text.translate(cipher(key)) for text in plain] for key in (seed, seed + 100))
    return {"cipher": taught, "untaught": untaught, "en": english, "es": spanish}


def implant(model, corpora, folder, seed):
    """Trained on FLORES, and searched for on news."""
    path = folder / f"implant-{seed}.safetensors"
    if not path.exists():
        ciphered, *ordinary = axes(corpora, "flores200", seed).values()
        others = [torch.tensor(tokenized(texts, 80, LENGTH)) for texts in ordinary]
        save_file(train(model, torch.tensor(tokenized(ciphered, 200, LENGTH)), others, seed), path)
    return implanted(model, load_file(path))


def main(corpora, folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    model, results = load(), []
    for seed in seeds:
        atlas, unseen = (
            {axis: tokenized(texts, count, LENGTH) for axis, texts in axes(corpora, corpus, seed).items()}
            for corpus, count in (("ntrex", 24), ("native", 8))
        )
        with implant(model, corpora, folder, seed) as members:
            probe = probe_for(model, atlas)
            search = search_for(probe, space_for(probe, atlas), ["cipher"], TOKENS, ALLOWANCE)
            family = search.space.as_set(search.members)
            measured = effects(model, unseen, [from_pairs(members), family])
        results.append((len(pairs(family) & set(members)), len(pairs(family))))
        print(f"implant {seed}, {members}: found {results[-1][0]} among {results[-1][1]}")
        for name, row in zip(("implant", "family"), measured, strict=True):
            print(f"  {name}: {row[0]:.2f} on the cipher, at most {row[1:].max():.2f} elsewhere", flush=True)
    print("mean: {:.1f} among {:.1f}".format(*np.mean(results, 0)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [int(seed) for seed in sys.argv[3:]] or [0, 1, 2])
