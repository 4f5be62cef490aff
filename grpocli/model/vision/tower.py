"""The frozen vision tower. It runs outside DeepSpeed's engine, so ranks need not agree on who has a picture."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from grpocli.errors import RunError
from grpocli.model.parts import towers
from grpocli.model.vision.processor import PictureProcessor
from grpocli.records import ShownPicture


class Tower:
    """Encodes each picture once, and keeps the features of the latest `cached_tokens` on the host.

    A picture always runs alone, so its features do not depend on the batch, the rank or a restart.
    """

    def __init__(self, model: Any, processor: PictureProcessor, cached_tokens: int, beat: Callable[[], None]) -> None:
        """`model` is the whole wrapper, of which only the parts that text never reaches are used.

        `beat` is called after each picture, which may take seconds on a CPU.
        """
        self.attends_both_ways = processor.family.attends_both_ways
        self._model, self._processor, self._beat = model, processor, beat
        self._weight = next(weight for part in towers(model).values() for weight in part.parameters())
        self._cache = LRUCache[tuple[str, int], Tensor](cached_tokens, getsizeof=lambda features: features.shape[1])

    def features(self, shown: ShownPicture) -> Tensor:
        """[depth, slots, dim]. The first is the embeddings; Qwen3-VL adds any others after its first layers."""
        features = self._cache.get(shown.key)
        if features is None:
            features = self._encode(shown)
            self._beat()
            if features.shape[1] <= self._cache.maxsize:
                self._cache[shown.key] = features
        return features

    @torch.no_grad()
    def _encode(self, shown: ShownPicture) -> Tensor:
        device, dtype = self._weight.device, self._weight.dtype
        copies = 2 if len(shown.slots) == 1 else 1  # Mistral 3 squeezes a lone token's dimension away, and fails
        inputs = {
            name: torch.cat([each] * copies).to(device, dtype if each.is_floating_point() else None)
            for name, each in self._processor.pixels(shown).items()
        }
        output = self._model.base_model.get_image_features(**inputs, return_dict=True)
        features = torch.stack([_rows(each) for each in (output.pooler_output, *output.get("deepstack_features", ()))])
        features = features[:, : features.shape[1] // copies]
        if features.shape[1] != len(shown.slots):
            raise RunError(
                f"The vision tower gave {features.shape[1]} features for the {len(shown.slots)} tokens of a picture of"
                f" {shown.picture.width} × {shown.picture.height}. Check that the image processor is this model's."
            )
        return features.cpu()


def _rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([each.flatten(0, -2) for each in parts])
