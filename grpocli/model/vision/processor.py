"""Choose the resolution of a prompt's pictures, and give their tokens and their pixels."""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from grpocli.config.sections import DataConfig
from grpocli.errors import UserError
from grpocli.model import files
from grpocli.model.metadata import from_pretrained
from grpocli.model.vision.families import NAMES, Family, family_of
from grpocli.pictures import PictureStore
from grpocli.records import ModelInput, Picture, ShownPicture, TokenIds

_FEWEST_SLOTS = 64  # To make room for a long question, the limit for a picture falls no lower than this.
_LARGE_PICTURE = Picture("", 4096, 4096)


class PictureProcessor:
    """It reads nothing of the model until the data proves to have a picture."""

    def __init__(self, flags: DataConfig, model_config: Any, folder: Path, tokenizer: Any) -> None:
        self.store = PictureStore()
        self._flags, self._config, self._folder, self._tokenizer = flags, model_config, folder, tokenizer
        self._length = lru_cache(4096)(lambda text: len(tokenizer(text, add_special_tokens=False).input_ids))

    @property
    def takes_pictures(self) -> bool:
        return family_of(self._config) is not None

    def require_support(self, where: str) -> None:
        if not self.takes_pictures:
            raise UserError(
                f"{where} has a picture, which cannot be shown to a {self._config.model_type} model. Choose one of"
                f" {NAMES}, or remove the pictures if the questions do not need them."
            )

    @cached_property
    def family(self) -> Family:
        kind = family_of(self._config)
        assert kind is not None
        family = kind(self._config, self._images, self._token)
        limit, fewest = self._flags.max_image_tokens, family.spell(_LARGE_PICTURE, 1).slots
        if limit and limit < fewest:
            raise UserError(f"A picture takes at least {fewest} tokens in this model. Raise --max_image_tokens.")
        return family

    @cached_property
    def highest_resolution(self) -> int:
        """Of any prompt. Without --max_image_tokens, a wide picture may fit at one at which a square one does not."""
        family, limit = self.family, self._flags.max_image_tokens
        return family.resolution_within(limit) if limit else min(family.own_resolution, self._flags.prompt_max_length)

    @property
    def most_slots(self) -> int:
        """Of a large square picture."""
        return self.family.spell(_LARGE_PICTURE, self.highest_resolution).slots

    def is_shrunk(self, shown: ShownPicture) -> bool:
        """Whether the model by itself would give it more tokens."""
        return self.family.spell(shown.picture, self.family.own_resolution).slots > len(shown.slots)

    def show(self, text: str, pictures: Sequence[Picture], encode: Callable[[str], TokenIds]) -> ModelInput:
        """`text` is a prompt with the family's mark for each picture."""
        family, unexpanded = self.family, encode(text)
        first, *following = text.split(family.placeholder)
        if len(following) != len(pictures):
            raise UserError(
                f"A prompt has {len(following)} place(s) for {len(pictures)} picture(s): {text[:300]!r}. Check that"
                " --system_prompt and the template hold no mark of a picture, and that the template keeps each one."
            )
        resolution = self._resolution(pictures, words=len(unexpanded) - len(pictures))
        spellings = [family.spell(each, resolution) for each in pictures]
        token_ids = encode(first + "".join(each.text + rest for each, rest in zip(spellings, following, strict=True)))
        slots = np.flatnonzero(token_ids == family.slot_id)
        ends = np.cumsum([each.slots for each in spellings])
        if len(slots) != ends[-1]:
            raise UserError(f"The tokenizer does not read a picture's tokens in {text[:300]!r}. Use the model's own.")
        places = zip(pictures, np.split(slots, ends[:-1]), spellings, strict=True)
        shown = tuple(ShownPicture(picture, resolution, own, spelling.grid) for picture, own, spelling in places)
        return ModelInput(token_ids, shown, unexpanded)

    def pixels(self, shown: ShownPicture) -> dict[str, Any]:
        """The tower's arguments."""
        options = self.family.options(shown.resolution) | self.family.pixel_options
        processed = self._images([self.store.open(shown.picture)], return_tensors="pt", **options)
        return {name: processed[name] for name in self.family.tower_inputs if name in processed}

    def saved_settings(self) -> dict[str, str]:
        """By name, the files with which a saved model keeps to --max_image_tokens."""
        options = self.family.options(self.highest_resolution) if self._flags.max_image_tokens else {}
        changed = {}
        for path in (self._folder / name for name in files.IMAGE_PROCESSOR_FILES):
            if options and path.exists():
                settings = files.read_json(path)
                own = settings if path.name == files.IMAGE_PROCESSOR_FILES[0] else settings.get("image_processor", {})
                own.update(options)
                for name, entry in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
                    if own.get(name):  # Qwen's older names, which would prevail
                        own[name] = options["size"][entry]
                changed[path.name] = json.dumps(settings, indent=2)
        return changed

    def _resolution(self, pictures: Sequence[Picture], words: int) -> int:
        """The highest that keeps to --max_image_tokens, or without it to --prompt_max_length."""
        family, limit, longest = self.family, self._flags.max_image_tokens, self._flags.prompt_max_length
        highest = self.highest_resolution

        def is_too_high(resolution: int) -> bool:
            spellings = [family.spell(each, resolution) for each in pictures]
            if limit:
                return any(each.slots > limit for each in spellings)
            if words + sum(each.slots for each in spellings) > longest:  # which is known without the tokenizer
                return True
            return words + sum(self._length(each.text) for each in spellings) > longest

        if not is_too_high(highest):
            return highest
        lowest = 1 if limit else family.resolution_within(min(_FEWEST_SLOTS, longest))
        return lowest + bisect_left(range(lowest + 1, highest), True, key=is_too_high)

    @cached_property
    def _images(self) -> Any:
        from transformers import AutoImageProcessor  # Qwen's AutoProcessor would need torchvision, for videos

        if not any((self._folder / name).exists() for name in files.IMAGE_PROCESSOR_FILES):
            raise UserError(
                f"--pretrain has no {files.IMAGE_PROCESSOR_FILES[0]}, which says how it reads pictures."
                " Copy that file from the model that it was made from."
            )
        return from_pretrained(AutoImageProcessor, "--pretrain", self._folder)

    def _token(self, token_id: int) -> str:
        if (token := self._tokenizer.convert_ids_to_tokens(token_id)) is None:
            raise UserError(f"The tokenizer lacks the id {token_id}, which marks a picture. Use the model's own.")
        return token
