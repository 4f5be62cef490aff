"""The tokens that top-k and top-p keep at each position, for a learner that normalises over those alone."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

# Low enough for a probability of 0, but finite, so that sums of p · log p stay so. It fits float16.
_REMOVED_LOGIT = -3e4


def is_past_top_p(ranked: Tensor, top_p: float) -> Tensor:
    """`ranked` is [rows, k]: probabilities or their multiples, the largest first."""
    mass_above = ranked.cumsum(dim=-1) - ranked
    return mass_above >= top_p * ranked.sum(dim=-1, keepdim=True)


@dataclass(eq=False)
class KeptTokens:
    """The ids that top-k and top-p keep. The old policy chooses them, and they stay fixed through a step's updates."""

    top_k: int
    top_p: float
    ids: Tensor | None = None  # [tokens, top_k + 1], with -1 for a place that is not used

    @torch.no_grad()
    def chosen_from(self, logit_chunks: Iterable[Tensor], targets: Tensor, temperature: float) -> Tensor:
        """The sampled token is always among them, though rounding or older weights may have put it just outside."""
        best = torch.zeros(len(targets), 0, device=targets.device)
        ids = best.long()
        start = 0
        for logits in logit_chunks:
            values, columns = logits.topk(min(self.top_k, logits.shape[1]))
            candidates = torch.cat([best, values.float()], dim=1)
            best, places = candidates.topk(min(self.top_k, candidates.shape[1]))
            ids = torch.cat([ids, columns + start], dim=1).gather(1, places)
            start += logits.shape[1]
        if self.top_p < 1:
            ids = ids.masked_fill(is_past_top_p((best / temperature).softmax(dim=-1), self.top_p), -1)
        return torch.cat([ids, targets[:, None]], dim=1).int()


def without_the_rest(logits: Tensor, columns: Tensor) -> Tensor:
    """`logits` [tokens, width] with all but each row's `columns` removed. Columns outside the width are ignored."""
    width = logits.shape[1]
    places = torch.where((columns >= 0) & (columns < width), columns, width).long()
    is_kept = torch.zeros(len(logits), width + 1, dtype=torch.bool, device=logits.device).scatter_(1, places, True)
    return logits.masked_fill(~is_kept[:, :width], _REMOVED_LOGIT)
