"""A weight's shape, whether or not it is sharded."""

import torch
from torch import Tensor


def whole_shape(weight: Tensor) -> torch.Size:
    """ZeRO-3 empties the tensor itself, and keeps the shape beside it."""
    return getattr(weight, "ds_shape", weight.shape)
