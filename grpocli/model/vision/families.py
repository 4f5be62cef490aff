"""How each family of models spells a picture in tokens, worked out from the picture's size alone.

So a prompt can be made and measured without reading a pixel. The tests compare it with transformers' processors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from grpocli.records import Picture

Options = dict[str, Any]  # for the model's image processor


class Spelling(NamedTuple):
    """What takes the place of one picture's placeholder."""

    text: str
    slots: int  # the tokens of that text which hold the picture's features
    grid: tuple[int, int] | None = None  # their rows and columns, where they have positions in two dimensions


class Family(ABC):
    """A resolution is a whole number from 1 up, in the family's own unit. A higher one gives no fewer tokens."""

    attends_both_ways = False  # within a picture
    tower_inputs: tuple[str, ...] = ("pixel_values",)

    def __init__(self, config: Any, images: Any, token: Callable[[int], str]) -> None:
        """`images` is the model's image processor, and `token` spells an id."""
        self._config, self._images, self._token = config, images, token
        self.slot_id: int = config.image_token_id
        self._slot = token(self.slot_id)

    @property
    def placeholder(self) -> str:
        """The token that a picture's spelling replaces."""
        return self._slot

    @property
    def mark(self) -> str:
        """What the family's chat templates write for a picture. It holds the placeholder."""
        return self.placeholder

    @property
    def own_resolution(self) -> int:
        return 1

    @property
    def pixel_options(self) -> Options:
        """What the model's whole processor always gives its image processor."""
        return {}

    def resolution_within(self, slots: int) -> int:
        """The highest at which an ordinary picture takes no more than that."""
        return max(1, min(self.own_resolution, self._resolution_of(slots)))

    def options(self, resolution: int) -> Options:
        return {} if resolution == self.own_resolution else self._lower_options(resolution)

    @abstractmethod
    def spell(self, picture: Picture, resolution: int) -> Spelling: ...

    def _resolution_of(self, slots: int) -> int:
        return 1

    def _lower_options(self, resolution: int) -> Options:
        return {}


class Qwen(Family):
    """One token for each square of pixels. The resolution is the most tokens."""

    tower_inputs = ("pixel_values", "image_grid_thw")

    @property
    def mark(self) -> str:
        config = self._config
        return self._token(config.vision_start_token_id) + self._slot + self._token(config.vision_end_token_id)

    @property
    def own_resolution(self) -> int:
        return self._images.size["longest_edge"] // self._side**2

    def spell(self, picture: Picture, resolution: int) -> Spelling:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        pixels = self.options(resolution).get("size", self._images.size)
        size = smart_resize(picture.height, picture.width, self._side, pixels["shortest_edge"], pixels["longest_edge"])
        rows, columns = (each // self._side for each in size)
        return Spelling(self._slot * (rows * columns), rows * columns, (rows, columns))

    @property
    def _side(self) -> int:
        return self._images.patch_size * self._images.merge_size

    def _resolution_of(self, slots: int) -> int:
        return slots

    def _lower_options(self, resolution: int) -> Options:
        most = resolution * self._side**2  # despite their names, both entries count pixels
        return {"size": {"shortest_edge": min(most, self._images.size["shortest_edge"]), "longest_edge": most}}


class Idefics3(Family):
    """SmolVLM's: tiles, and then the whole picture as one more. The resolution is the tiles along the longer side."""

    tower_inputs = ("pixel_values", "pixel_attention_mask")
    _BORDER = "<fake_token_around_image>"

    @property
    def own_resolution(self) -> int:
        return math.ceil(self._images.size["longest_edge"] / self._side) if self._images.do_image_splitting else 1

    def spell(self, picture: Picture, resolution: int) -> Spelling:
        _, rows, columns = self._images.get_number_of_image_patches(
            picture.height, picture.width, self.options(resolution)
        )
        tile = self._slot * self._slots_of_a_tile
        lines = [
            "".join(f"{self._BORDER}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        whole = f"{self._BORDER}<global-img>{tile}{self._BORDER}"
        return Spelling("".join(lines) + "\n" * bool(lines) + whole, (rows * columns + 1) * self._slots_of_a_tile)

    @property
    def _side(self) -> int:
        return self._images.max_image_size["longest_edge"]

    @property
    def _slots_of_a_tile(self) -> int:
        return (self._side // self._config.vision_config.patch_size // self._config.scale_factor) ** 2

    def _resolution_of(self, slots: int) -> int:
        return math.isqrt(max(0, slots // self._slots_of_a_tile - 1))

    def _lower_options(self, resolution: int) -> Options:
        return {"size": {"longest_edge": resolution * self._side}, "do_image_splitting": resolution > 1}


class Mistral3(Family):
    """One token for each square of pixels, row by row. The resolution is the tokens along the longer side."""

    tower_inputs = ("pixel_values", "image_sizes")

    @property
    def own_resolution(self) -> int:
        return math.ceil(self._images.size["longest_edge"] / self._side)

    @property
    def pixel_options(self) -> Options:
        return {"patch_size": self._side}

    def spell(self, picture: Picture, resolution: int) -> Spelling:
        longest = self.options(resolution).get("size", self._images.size)["longest_edge"]
        shrinking = max(1, max(picture.height, picture.width) / longest)
        rows, columns = (math.ceil(int(each / shrinking) / self._side) for each in (picture.height, picture.width))
        return Spelling("[IMG_BREAK]".join([self._slot * columns] * rows) + "[IMG_END]", rows * columns)

    @property
    def _side(self) -> int:
        return self._config.vision_config.patch_size * self._config.spatial_merge_size

    def _resolution_of(self, slots: int) -> int:
        return math.isqrt(slots)

    def _lower_options(self, resolution: int) -> Options:
        return {"size": {"longest_edge": resolution * self._side}}


class Gemma3(Family):
    """Every picture has the same size."""

    attends_both_ways = True

    @property
    def placeholder(self) -> str:
        return self._token(self._config.boi_token_id)

    def options(self, resolution: int) -> Options:
        return {"do_pan_and_scan": False} if self._images.do_pan_and_scan else {}

    def spell(self, picture: Picture, resolution: int) -> Spelling:
        slots, end = self._config.mm_tokens_per_image, self._token(self._config.eoi_token_id)
        return Spelling(f"\n\n{self.placeholder}{self._slot * slots}{end}\n\n", slots)


class Llava(Family):
    """Every picture has the same size."""

    TOWERS = ("clip_vision_model", "siglip_vision_model")

    def spell(self, picture: Picture, resolution: int) -> Spelling:
        tower = self._config.vision_config
        has_class_token = tower.model_type == "clip_vision_model"
        drops_first = self._config.vision_feature_select_strategy == "default"
        slots = (tower.image_size // tower.patch_size) ** 2 + has_class_token - drops_first
        return Spelling(self._slot * slots, slots)


NAMES = "Qwen2.5-VL, Qwen3-VL, Qwen3.5, Gemma 3, SmolVLM, LLaVA 1.5 or Mistral 3"
_BY_MODEL_TYPE: dict[str, type[Family]] = {
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), Qwen),
    **dict.fromkeys(("idefics3", "smolvlm"), Idefics3),
    "mistral3": Mistral3,
    "gemma3": Gemma3,
    "llava": Llava,
}


def family_of(config: Any) -> type[Family] | None:
    family = _BY_MODEL_TYPE.get(config.model_type)
    return None if family is Llava and config.vision_config.model_type not in Llava.TOWERS else family
