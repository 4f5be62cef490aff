"""Give vLLM a prompt's pictures, and make sure that it reads them in the learner's tokens."""

from typing import Any

from cachetools import LRUCache

from grpocli.errors import RunError
from grpocli.model.vision.processor import PictureProcessor
from grpocli.records import ModelInput
from grpocli.trajectory import Trajectory

_PROMPTS_KEPT = 16  # Their pixels are large, and a group's responses come together.


class PicturePrompts:
    """vLLM expands each prompt once. What follows the prompt is added as it is, whatever placeholders it holds."""

    def __init__(self, renderer: Any, processor: PictureProcessor) -> None:
        self._renderer, self._processor = renderer, processor
        self._expanded = LRUCache[bytes, dict[str, Any]](_PROMPTS_KEPT)

    def engine_input(self, trajectory: Trajectory) -> dict[str, Any]:
        prompt = trajectory.prompt.input
        if prompt.key not in self._expanded:
            self._expanded[prompt.key] = self._expand(prompt)
        expanded = {name: value for name, value in self._expanded[prompt.key].items() if name != "arrival_time"}
        return expanded | {"prompt_token_ids": trajectory.context.tolist()}

    def _expand(self, prompt: ModelInput) -> dict[str, Any]:
        assert prompt.unexpanded_ids is not None
        request = {
            "prompt_token_ids": prompt.unexpanded_ids.tolist(),
            "multi_modal_data": {"image": [self._processor.store.open(each.picture) for each in prompt.pictures]},
            "multi_modal_uuids": {"image": [repr(each.key) for each in prompt.pictures]},
            "mm_processor_kwargs": self._processor.family.options(prompt.pictures[0].resolution),
        }
        (expanded,) = self._renderer.render_cmpl([request])
        # A hint may follow in the learner's ids.
        theirs, last_slot = expanded["prompt_token_ids"], prompt.pictures[-1].slots[-1]
        if len(theirs) <= last_slot or theirs != prompt.token_ids[: len(theirs)].tolist():
            sizes = ", ".join(f"{each.picture.width} × {each.picture.height}" for each in prompt.pictures)
            raise RunError(f"vLLM spells pictures of {sizes} in other tokens than the learner. Use --sampler torch.")
        return expanded
