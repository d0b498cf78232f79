"""Every MoE language model in transformers, against the deletion and noise oracles.

`python tests/test_architectures.py` writes the table in docs/models.md.
"""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from architectures import candidates, plain_nll, random_items, tiny, without_experts

import lesion
from lesion.discovery.probe import EngineProbe
from lesion.engines.checkpoint import Checkpoint
from lesion.engines.hf.engine import TransformersEngine
from lesion.routing.oracles import routing_kind, run_checks
from lesion.routing.sites import find_routers

PAGE = Path(__file__).parent.parent / "docs" / "models.md"
REFUSED = {"doge"}
LOOPED = {"inkling2_loop", "inkling2_loop_text"}
ITEMS = random_items(14, 3, 9)


def one_from_each_group(layout, shift=0):
    return {layer: [4 * group + (layer + group + shift) % 4 for group in range(3)] for layer in layout.layers}


def table_row(name, model):
    routers, path = find_routers(model), TransformersEngine(model, ITEMS, 0).runner.mode
    kind = routing_kind(model, routers, torch.tensor(ITEMS[:1]))
    return f"| `{name}` | {kind} | {'yes' if path.packed else 'no'} | {'yes' if path.layerwise else 'no'} |"


@pytest.mark.parametrize("name", [name for name in candidates() if name not in REFUSED])
@torch.no_grad()
def test_architecture_is_exact(name, tmp_path):
    model = tiny(name)
    model.save_pretrained(tmp_path)
    assert not Checkpoint(str(tmp_path)).inventory.set_aside
    layout, ids = find_routers(model).layout, torch.tensor(random_items(8, 8))
    assert [check for check, holds in run_checks(model, ids).items() if not holds] == []

    removed = one_from_each_group(layout)
    smaller = without_experts(name, model, removed)
    prompt = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 3, "min_new_tokens": 3}
    with lesion.mask(model, removed):
        torch.testing.assert_close(model(input_ids=ids).logits, smaller(input_ids=ids).logits, atol=2e-5, rtol=1e-4)
        with lesion.record(model, tokens=name not in LOOPED) as routing:
            written = model.generate(**prompt)
        assert torch.equal(written, smaller.generate(**prompt))
    assert name in LOOPED or routing.token_ids.tolist() == written[:, :-1].flatten().tolist()

    # Several conditions at once, as in a sweep: whatever layers hand each other must not cross between them.
    scores = lesion.nll(model, ITEMS, [{}, removed, one_from_each_group(layout, 1), {}])
    expected = [[plain_nll(each, item) for item in ITEMS] for each in (model, smaller)]
    np.testing.assert_allclose(scores[:2], expected, atol=2e-5)
    assert (scores[0] == scores[3]).all()
    # So few texts are copied, and each copy takes a mask of its own in one batch.
    side_by_side = EngineProbe(TransformersEngine(model, ITEMS, 0), ITEMS).nll([{}, removed], range(len(ITEMS)))
    np.testing.assert_allclose(side_by_side, expected, atol=2e-5)
    assert table_row(name, model) in PAGE.read_text(), "Write docs/models.md again: python tests/test_architectures.py"


def test_what_cannot_be_exact_is_refused_by_name():
    with pytest.raises(lesion.LesionError, match="doge cannot be masked exactly"), lesion.mask(tiny("doge"), [0]):
        pass


if __name__ == "__main__":
    rows = "\n".join(table_row(name, tiny(name)) for name in candidates() if name not in REFUSED)
    PAGE.write_text(
        re.sub(r"(\| Architecture .*\n.*\n)(\|.*\n)*", lambda found: f"{found[1]}{rows}\n", PAGE.read_text())
    )
