"""lesion's `choice` against lm-evaluation-harness on the same prompts: unmasked, and inside `lesion.mask`.

python benchmarks/harness_agreement.py CORPORA    # needs lm-eval
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import lesion
from lesion.metrics import prompts
from lesion.metrics.cases import Recipe, make_case
from lesion.routing.sites import find_routers
from lesion.study.items import read_pool
from lesion.study.source import Source

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@torch.no_grad()
def explain(model, tokens, letters, ours, theirs):
    """Set both beside the item run alone, and again with its closest routing choice tipped the other way."""

    def run_alone(label):
        output = model(torch.tensor([tokens]), output_router_logits=True)
        alone = output.logits[0, -1].log_softmax(-1)[letters].numpy()
        with np.printoptions(formatter={"float": "{:.0e}".format}):
            print(f"  {label}, by option: lesion {np.abs(ours - alone)}, harness {np.abs(theirs - alone)}")
        return torch.stack(output.router_logits)

    ranked = run_alone("against the item alone").topk(model.config.num_experts_per_tok + 1)
    margins = ranked.values[..., -2] - ranked.values[..., -1]
    layer, token = torch.unravel_index(margins.argmin(), margins.shape)
    router = find_routers(model).sites[layer].router
    last, runner_up = router.weight[ranked.indices[layer, token, -2:]]
    nudge = torch.zeros(len(tokens), len(last))
    nudge[token] = 1e-4 * (runner_up - last) / (runner_up - last).square().sum()
    with router.register_forward_pre_hook(lambda _, inputs: inputs[0] + nudge):
        run_alone(f"with a choice that {margins.min():.1e} decides tipped over")


def main(corpora):
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    pool = read_pool(lesion.Study.model_construct(), Source(path=str(corpora / "belebele" / "en.jsonl")))
    for count, experts in ((100, {}), (4, [0, 1, 2, 3])):
        items = pool.shuffled(0)[:count]
        pairs = [(prompts.choice(item, chat=False), f" {letter}") for item in items for letter in "ABCD"]
        spans = [span for item in items for span in make_case("", "", Recipe("choice"), item, [], tokenizer, 0).spans]
        assert [list(span.tokens) for span in spans] == [tokenizer("".join(pair)).input_ids for pair in pairs]
        ours = -(lesion.nll(model, pairs, [experts], tokenizer=tokenizer)[0] * [span.scored for span in spans]).reshape(
            -1, 4
        )
        with lesion.mask(model, experts):
            requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
            answers = HFLM(model, tokenizer=tokenizer, batch_size=4).loglikelihood(requests, disable_tqdm=True)
        theirs = np.array([likelihood for likelihood, _ in answers]).reshape(-1, 4)
        gaps = np.abs(ours - theirs).max(1)
        print(f"mask {experts}: the same answer on {(ours.argmax(1) == theirs.argmax(1)).sum()} of {count} items")
        print(
            f"  log-likelihoods: largest difference {gaps.max():.1e}, over 1e-3 on {(gaps > 1e-3).sum()} items",
            flush=True,
        )

        for item in np.flatnonzero(gaps > 1e-3) if not experts else ():
            options = spans[4 * item : 4 * item + 4]
            explain(model, options[0].tokens[:-1], [span.tokens[-1] for span in options], ours[item], theirs[item])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
