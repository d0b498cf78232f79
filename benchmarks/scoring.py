"""lesion.nll, with masks and leak counting on, against stock transformers and the device's ceiling.

python benchmarks/scoring.py granite qwen3 command olmoe --cases mixed short long skewed
python benchmarks/scoring.py --model ibm-granite/granite-3.1-1b-a400m-instruct --tokens 3000 --masks 1
"""

import argparse
import gc

import numpy as np
import torch
import transformers
from peer import best_peer, timed
from shapes import LENGTHS, SHAPES, random_items, random_masks, random_model

import lesion
from lesion.engines.hf.memory import footprint
from lesion.routing.sites import find_routers
from lesion.tools.dry_run import matrix_rate


def skew(routers):
    """Give a few experts most of the traffic."""
    for site in routers.sites:
        site.router.weight.mul_(1 + 6 * torch.rand(len(site.router.weight), 1, device=site.router.weight.device) ** 6)


def compare(name, model, case, options):
    routers, on_gpu = find_routers(model), model.device.type == "cuda"
    if case == "skewed":
        skew(routers)
    items = random_items(case if case in LENGTHS else "mixed", options.tokens, model.config.vocab_size)
    masks = random_masks(routers.layout, options.masks)
    passes = sum(map(len, items)) * len(masks)
    first = timed(lambda: lesion.nll(model, items, masks))[0]
    warm = timed(lambda: lesion.nll(model, items, masks))[0]
    budgets = options.budgets or ([8192, 16384, 32768] if on_gpu else [1024, 2048])
    peer, settings = best_peer(
        model, items, budgets, options.experts or (["grouped_mm"] if on_gpu else ["eager", "grouped_mm"])
    )
    with torch.no_grad(), lesion.record(model) as routing:
        model(input_ids=torch.tensor([max(items, key=len)[: 1024 if on_gpu else 64]], device=model.device))
    busiest = np.mean(routing.counts.max(1) / routing.counts.mean(1))
    ceiling = matrix_rate(model.device, model.dtype, seconds=1) / (2 * footprint(model, routers).active_parameters)
    rate = passes / warm
    print(
        f"{name:8} {case:7} peer {peer:8,.0f} tok/s {settings}  lesion {rate:8,.0f} tok/s  {rate / peer:.2f}x  "
        f"{rate / ceiling:.0%} of ceiling {ceiling:,.0f}  first call {passes / first / peer:.2f}x "
        f"(+{first - warm:.1f} s)  "
        f"busiest expert {busiest:.1f}x the mean",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help=" ".join(SHAPES))
    parser.add_argument("--model", help="a real checkpoint, in place of the shapes")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--cases", nargs="+", default=["mixed"], choices=[*LENGTHS, "skewed"])
    parser.add_argument("--tokens", type=int, default=125_000)
    parser.add_argument("--masks", type=int, default=7)
    parser.add_argument("--budgets", type=int, nargs="+", help="the peer's batch sizes to try, in tokens")
    parser.add_argument("--experts", nargs="+", help="the peer's experts implementations to try")
    options = parser.parse_args()
    device, dtype = "cuda" if torch.cuda.is_available() else "cpu", getattr(torch, options.dtype)
    print(
        torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads",
        torch.__version__,
    )
    for name in [options.model] if options.model else options.shapes:
        if options.model:
            model = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, device_map=device
            ).requires_grad_(False)
        else:
            model = random_model(name, device, dtype)
        for case in sorted(options.cases, key=lambda case: case == "skewed"):
            compare(name, model, case, options)
        del model
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
