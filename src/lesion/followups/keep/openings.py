"""Short texts that begin in many ways.

A model with no start token builds its attention sink on whichever token comes first. Experts that do this for one
token can be idle on an atlas whose texts all begin with another, and without them every later token is lost.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from lesion.metrics.cases import as_given

USUAL = ("\n", "\n\n", " ", "#", '"', "The", "1")
COMMONEST, TOKENS = 16, 16


def opening_texts(tokenizer: Any, texts: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
    """The beginnings of these texts, each behind a usual first token or one of their own commonest."""
    lead = tuple(token for token in texts[0][:1] if token in tokenizer.all_special_ids)
    usual = [tokenizer.encode(text, add_special_tokens=False)[:1] for text in USUAL] + [as_given(tokenizer, "The")[:1]]
    common = Counter(token for text in texts for token in text).most_common(COMMONEST)
    firsts = dict.fromkeys([*(token for each in usual for token in each), *(token for token, _ in common)])
    return [
        (*lead, first, *texts[index % len(texts)][len(lead) : TOKENS])
        for index, first in enumerate(firsts)
        if first not in lead
    ]
