"""A positive control in a trained model: teach eight experts of Granite a cipher, and see if the search finds them.

python benchmarks/implant.py CORPORA FOLDER    # FOLDER keeps the implants for the next run

Beside the cipher stand English, Spanish and a second cipher that was never taught. Granite has experts of its own for
gibberish of any kind: without the second cipher they belong in the family too, and the right answer is not known.
"""

import re
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from granite import load, probe_for, read, space_for, tokenized
from implanting import cipher, implanted, train
from safetensors.torch import load_file, save_file

from lesion.core.experts import from_pairs, pairs
from lesion.discovery.discover import discover

SEEDS, WORDS, TEXTS, LENGTH, BUDGET = (0, 1, 2), 200, 40, 32, 120_000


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
        others = [torch.tensor(tokenized(texts, 32, LENGTH)) for texts in ordinary]
        save_file(train(model, torch.tensor(tokenized(ciphered, 200, LENGTH)), others, seed), path)
    return implanted(model, load_file(path))


def main(corpora, folder):
    folder.mkdir(parents=True, exist_ok=True)
    model, results = load(), []
    for seed in SEEDS:
        with implant(model, corpora, folder, seed) as members:
            by_axis = {axis: tokenized(texts, TEXTS, LENGTH) for axis, texts in axes(corpora, "ntrex", seed).items()}
            probe = probe_for(model, by_axis)
            found = discover(probe, space_for(probe, by_axis), {"cipher": ["cipher"]}, False, BUDGET)
            before, after = probe.nll([{}, from_pairs(members)], range(0, len(probe.tokens), 4))
        family = found.families["cipher"]
        print(f"implant {seed}: {members}; its effects {(after - before).reshape(len(by_axis), -1).mean(1).round(2)}")
        for experts, measured in (
            (family.experts, family.curve[-1]),
            (family.second_seed.experts, family.second_seed.measured),
        ):
            results.append((len(pairs(experts) & set(members)), measured.size))
            print(
                f"  {results[-1][0]} of {len(members)} among {measured.size}: "
                f"{measured.on_target:.2f} on the cipher, {measured.worst_off_target:.2f} elsewhere",
                flush=True,
            )
    print("mean over implants and both seeds: {:.1f} among {:.1f}".format(*np.mean(results, 0)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
