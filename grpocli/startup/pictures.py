"""What start-up knows of the data's pictures, and what follows from that for the other models."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from grpocli.config.config import Config
from grpocli.config.memory.sizes import PictureSizes
from grpocli.errors import UserError
from grpocli.model.metadata import load_config
from grpocli.model.vision.processor import PictureProcessor
from grpocli.prompts.row_source import RowSource
from grpocli.startup.data import Data
from grpocli.startup.models import model_names

log = logging.getLogger(__name__)

# The settings of a wrapper, or of its tower, that decide a picture's tokens.
_LAYOUT = """
    model_type image_token_id image_size patch_size spatial_merge_size scale_factor mm_tokens_per_image
    vision_feature_select_strategy
""".split()


def check_pictures(config: Config, data: Data, processor: PictureProcessor, policy: Any) -> PictureSizes | None:
    """None if no problem has a picture. `policy` is the config of --pretrain."""
    most = max((each.most_pictures for each in data.sets.values()), default=0)
    if config.data.image_key and data.sets and (not most or ("image_key" in config.given and _all_lack_the_key(data))):
        raise UserError(f"No row has a picture in a column {config.data.image_key!r}. Correct or remove --image_key.")
    if not most:
        if "max_image_tokens" in config.given and data.sets:
            log.info("No effect: --max_image_tokens (the data has no picture).")
        return None
    _check_other_models(config, policy)
    if processor.family.attends_both_ways and (config.sampler.sampler, config.cluster.device) == ("vllm", "cpu"):
        raise UserError("On a CPU vLLM lacks this model's two-way attention within a picture. Use --sampler torch.")
    return PictureSizes(most, max(processor.most_slots, *(slots for slots, _ in _counts(data))))


def _all_lack_the_key(data: Data) -> bool:
    """A source without that column has used a usual one, which would hide a misspelt flag."""
    sources = [source for rows in data.sets.values() for source in rows.sources]
    return all(isinstance(each, RowSource) and not each.has_image_key for each in sources)


def _check_other_models(config: Config, policy: Any) -> None:
    """They score the policy's tokens, each through a tower of its own."""
    for flag, name in model_names(config).items():
        scores_tokens = flag in ("ref_pretrain", "critic_pretrain", "teacher")
        if scores_tokens and _layout(load_config(flag, name, config.model.trust_remote_code)) != _layout(policy):
            raise UserError(f"--{flag} does not read pictures as --pretrain does. Choose a model of its family.")


def picture_lines(config: Config, data: Data) -> Iterator[tuple[str, str]]:
    counts = _counts(data)
    slots = Counter(tokens for tokens, _ in counts.elements())
    fewest, most, mean = min(slots), max(slots), sum(slots.elements()) / slots.total()
    each = f"{most:,} tokens each" if fewest == most else f"{fewest:,} to {most:,} tokens each, {mean:,.0f} on average"
    flag = "max_image_tokens" if config.data.max_image_tokens else "prompt_max_length"
    shrunk = sum(is_shrunk for _, is_shrunk in counts.elements())
    limit = f"; {shrunk:,} made smaller for --{flag} {config.values()[flag]}" if shrunk else ""
    yield "Pictures", f"{slots.total():,}; {each}{limit}; the vision tower stays frozen"


def _counts(data: Data) -> Counter[tuple[int, bool]]:
    """Held-out problems share the counts of the training data, which are taken once."""
    distinct = {id(rows.picture_counts): rows.picture_counts for rows in data.sets.values()}
    return sum(distinct.values(), Counter())


def _layout(config: Any) -> list[Any]:
    parts = config, getattr(config, "vision_config", None)
    return [getattr(part, name, None) for part in parts for name in _LAYOUT]
