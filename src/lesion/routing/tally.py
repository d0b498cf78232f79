"""Sum routing decisions by text, layer and expert."""

import torch
from torch import Tensor

from lesion.core.requests import Traffic

# Integer sums do not depend on the order of a GPU's atomic additions, so an atlas is the same every time.
MASS_UNIT, SIZE_UNIT = 2.0**32, 2.0**20


class Tally:
    def __init__(self, texts: int, layers: int, experts: int, device: torch.device) -> None:
        shape = (layers, (texts + 1) * (experts + 1))  # a spare text takes padding, a spare expert the dummy slots
        self.texts, self.experts = texts, experts
        self.counts, self.mass, self.saliency = torch.zeros(3, *shape, dtype=torch.long, device=device)
        self.peak = torch.zeros(shape, device=device)
        self.singled_out = True

    def add(self, row: int, owners: Tensor, indices: Tensor, weights: Tensor) -> None:
        """`owners` gives each token's text, or `texts` for padding."""
        cells = self._cells(owners, indices)
        gates = weights.detach().float().to(cells.device)
        shares = gates / gates.sum(-1, keepdim=True).clamp(min=1e-30)
        self.counts[row].index_add_(0, cells, torch.ones_like(cells))
        self.mass[row].index_add_(0, cells, (shares * MASS_UNIT).long().flatten())

    def add_sizes(self, row: int, owners: Tensor, indices: Tensor, sizes: Tensor) -> None:
        """`sizes` is gate weight x output norm for each slot, or one norm of the sum for each token."""
        self.singled_out &= sizes.shape == indices.shape
        cells = self._cells(owners, indices)
        sizes = sizes.to(cells.device).float().expand(indices.shape).flatten()
        self.peak[row].scatter_reduce_(0, cells, sizes, "amax")
        self.saliency[row].index_add_(0, cells, (sizes * SIZE_UNIT).long())

    def traffic(self) -> Traffic:
        counts, mass, peak, saliency = (
            table.view(len(table), self.texts + 1, -1)[:, :-1, :-1].transpose(0, 1).cpu().numpy()
            for table in (self.counts, self.mass, self.peak, self.saliency)
        )
        return Traffic(counts, mass / MASS_UNIT, peak, saliency / SIZE_UNIT if self.singled_out else None)

    def _cells(self, owners: Tensor, indices: Tensor) -> Tensor:
        device = self.counts.device
        return (owners.to(device)[:, None] * (self.experts + 1) + indices.to(device)).flatten()
