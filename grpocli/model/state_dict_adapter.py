"""The checkpoint that a model started from, and the way back to its names.

transformers renames, stacks and fuses tensors as it loads them. Saved models and vLLM need the checkpoint's own layout,
so both get their tensors through `StateDictAdapter.translate`, which checks them against it.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from grpocli.errors import RunError
from grpocli.model.files import weight_files
from grpocli.model.source import Source

log = logging.getLogger(__name__)

NamedTensors = Iterator[tuple[str, Tensor]]
Shape = tuple[int, ...]


class StateDictAdapter:
    """Translates a model's tensors back into its checkpoint's layout. Make it before adding adapters or sharding."""

    def __init__(self, source: Source, model: Any, *, was_quantised: bool = False) -> None:
        self.source, self._model = source, model
        self._stored = _stored_shapes(source.folder)
        state = model.state_dict(keep_vars=True)
        self._outlines = {name: torch.empty_like(tensor, device="meta") for name, tensor in state.items()}
        self._converts = True
        self._adopt(state)
        if was_quantised:
            # What was not loaded is scales, or needs them. MXFP4 stores a weight under other names than its own.
            packed = {name.removesuffix("_blocks") for name in self._stored}
            self._stored = {name: shape for name, shape in self._shapes.items() if name in packed}
        if stray := self._first_stray():
            log.warning(
                f"{source.name} is saved under transformers' own names: its checkpoint has no {stray} to return to."
            )
            self._converts = False
            self._stored = {name: tuple(tensor.shape) for name, tensor in state.items()}
            self._adopt(state)

    def translate(self, tensors: Iterable[tuple[str, Tensor]]) -> NamedTensors:
        """The model's whole state, tied copies included, in the checkpoint's layout. Holds one layer at a time."""
        missing = set(self._shapes)
        for name, tensor in self._renamed(tensors):
            if name not in missing or tensor.shape != self._shapes[name]:
                raise self._mismatch(f"{name} of shape {list(tensor.shape)} has no place in it")
            missing.remove(name)
            yield name, tensor
        if missing:
            raise self._mismatch(f"{min(missing)} is missing")

    def stores(self, name: str) -> bool:
        """Whether the checkpoint holds this tensor. It may leave out a tied copy."""
        return name in self._stored

    def unloaded_tensors(self) -> NamedTensors:
        """What the checkpoint holds but transformers does not load, such as a head for speculative decoding."""
        unloaded = self._stored.keys() - self._shapes.keys()
        if unloaded:
            for path in weight_files(self.source.folder):
                yield from _read(path, unloaded)

    def name_of(self, name: str) -> str | None:
        """The checkpoint's name for a tensor that is only renamed; None if it is also split, fused or permuted."""
        outline = self._outlines[name]
        if outline.ndim > 2:
            return None
        renamed = list(self._renamed([(name, outline)]))
        return renamed[0][0] if len(renamed) == 1 and renamed[0][1] is outline else None

    def _adopt(self, state: dict[str, Tensor]) -> None:
        self._shapes = {name: tuple(tensor.shape) for name, tensor in self._renamed(self._outlines.items())}
        aliases = defaultdict(list)
        for name, tensor in state.items():
            aliases[tensor].append(name)
        tied = [[self.name_of(name) for name in names] for names in aliases.values() if len(names) > 1]
        self._copies = {name for names in tied if any(each in self._stored for each in names) for name in names}

    def _first_stray(self) -> str | None:
        for name, shape in self._shapes.items():
            if self._stored.get(name, shape if name in self._copies else None) != shape:
                return name
        return None

    def _renamed(self, tensors: Iterable[tuple[str, Tensor]]) -> NamedTensors:
        if not self._converts:
            yield from tensors
            return
        # A checkpoint that was saved from the backbone alone lacks its prefix.
        prefix = f"{self._model.base_model_prefix}."
        for _, layer in groupby(tensors, key=lambda named: _layer_of(named[0])):
            for name, tensor in revert_weight_conversion(self._model, dict(layer)).items():
                is_bare = name not in self._stored and name.removeprefix(prefix) in self._stored
                yield name.removeprefix(prefix) if is_bare else name, tensor

    def _mismatch(self, detail: str) -> RunError:
        return RunError(
            f"The trained weights do not match the layout of {self.source.name}: {detail}."
            " They were neither saved nor sampled from. With LoRA, try other --target_modules."
        )


def _layer_of(name: str) -> str:
    numbered = re.match(r".*?\.\d+\.", name)
    return numbered[0] if numbered else ""


def _stored_shapes(folder: Path) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for path in weight_files(folder):
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                shapes |= {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
        else:
            shapes |= {name: tuple(each.shape) for name, each in torch.load(path, "meta", weights_only=True).items()}
    return shapes


def _read(path: Path, names: set[str]) -> NamedTensors:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in sorted(names.intersection(file.keys())))
    else:
        yield from ((name, each) for name, each in torch.load(path, "cpu", weights_only=True).items() if name in names)
