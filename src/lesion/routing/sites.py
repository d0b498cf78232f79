"""Where a transformers model routes tokens to experts."""

import inspect
import re
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from lesion.core.errors import LesionError
from lesion.core.experts import Layout
from lesion.routing.wrappers import bare

NOT_TEXT_MLP = re.compile(r"vision|visual|audio|attention|attn|mtp")
LAYER_PATH = re.compile(r"(.*?)\.(\d+)(?:\.|$)")
REFUSED = {"DogeCDMoE": "it picks experts by product keys, and has no score per expert to mask"}

Handover = Literal["indices", "dense", "sorted"]
"""How the choice reaches the experts: as `experts(hidden, indices, weights)`, a full gate matrix, or sorted slots."""


@dataclass(frozen=True)
class Site:
    layer: int
    row: int
    """The position among the MoE layers."""
    decoder_layer: nn.Module
    block: nn.Module
    router: nn.Module
    selector: nn.Module
    """The module whose forward pass takes the top k."""
    experts: list[nn.Module]
    handover: Handover
    columns: int
    """Scores per token: one for each expert, then any for doing nothing."""

    @property
    def adapted(self) -> bool:
        """An adapter changes the experts' weights while they run, so their stored weights are not the whole story."""
        return any(experts not in self.block.children() for experts in self.experts)


@dataclass(frozen=True)
class Routers:
    layout: Layout
    sites: list[Site]
    backbone: nn.Module
    layers: nn.ModuleList
    layers_path: str


def is_other_modality(name: str) -> bool:
    """Whether a weight plays no part in scoring text."""
    return any(found not in ("attention", "attn") for found in NOT_TEXT_MLP.findall(name))


def first_device(model: nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))


def find_routers(model: nn.Module) -> Routers:
    name = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    sites: list[Site] = []
    shapes, paths, hashed = set(), set(), []
    for path, block in model.named_modules():
        if reason := REFUSED.get(type(block).__name__):
            raise LesionError(f"{name} cannot be masked exactly: {reason}. Choose another model.")
        # Children only: a wrapper answers for the attributes of what it wraps.
        router = block._modules.get("router", block._modules.get("gate"))
        place = LAYER_PATH.match(path)
        is_block = router is not None and ("experts" in block._modules or "input_linear" in block._modules)
        if not is_block or not place or NOT_TEXT_MLP.search(path):
            continue
        router = bare(router)
        if hasattr(router, "tid2eid"):
            hashed.append(int(place[2]))
            continue
        layer = model.get_submodule(f"{place[1]}.{place[2]}")
        site, shape = _site(name, int(place[2]), len(sites), layer, block, router)
        sites.append(site)
        shapes.add(shape)
        paths.add(place[1])
    if not sites:
        raise LesionError(f"{name} is a dense model: it has no routed experts. Choose a Mixture-of-Experts model.")
    numbers = tuple(site.layer for site in sites)
    if len(shapes) > 1 or len(paths) > 1 or len(set(numbers)) < len(numbers):
        raise LesionError(f"{name} is not supported: lesion needs one decoder whose MoE layers all have one shape.")
    layers_path = paths.pop()
    layers = model.get_submodule(layers_path)
    assert isinstance(layers, nn.ModuleList)
    layout = Layout(numbers, *shapes.pop(), hash_layers=tuple(hashed))
    return Routers(layout, sites, model.get_submodule(layers_path.rpartition(".")[0]), layers, layers_path)


def _site(
    name: str, layer: int, row: int, decoder_layer: nn.Module, block: Any, router: Any
) -> tuple[Site, tuple[int, int, int, int]]:
    handover: Handover
    if not hasattr(block, "experts"):
        experts, handover = [bare(block.input_linear), bare(block.output_linear)], "sorted"
    elif len(inspect.signature(bare(block.experts).forward).parameters) >= 3:
        experts, handover = [bare(block.experts)], "indices"
    elif type(router).__name__ == "Llama4Router":
        experts, handover = [bare(block.experts)], "dense"
    else:
        raise LesionError(
            f"{name} is not supported: its experts are not called as experts(hidden, indices, weights), so a mask "
            "could not be proved. Load the model with transformers' own code, not remote code."
        )
    owners = [router, block, getattr(router, "config", None)]
    count = _attribute([router, *experts], "num_experts")
    active = _attribute(owners, "top_k", "top_k_experts")
    if not isinstance(count, int) or not isinstance(active, int):
        raise LesionError(f"{name} is not supported: its router does not say how many experts it has and selects.")
    grouped = getattr(router, "topk_method", None) != "greedy"
    groups = (grouped and _attribute(owners[:2], "num_group", "n_group")) or 1
    active_groups = _attribute(owners[:2], "topk_group") if groups > 1 else 1
    columns = _attribute([router], "num_router_classes", "n_routed_experts") or count
    selector = block if hasattr(block, "route_tokens_to_experts") else router
    site = Site(layer, row, decoder_layer, block, router, selector, experts, handover, columns)
    return site, (count, active, groups, active_groups)


def _attribute(owners: list[Any], *names: str) -> Any:
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if value is not None), None)
