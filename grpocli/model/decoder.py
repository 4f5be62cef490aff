"""A transformers model as a function from trajectories to per-token log-probs or values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from grpocli.model.attention import Attend, SegmentAttention
from grpocli.model.compiler import Compiler
from grpocli.model.head import logit_chunks, target_logprobs
from grpocli.model.kept import KeptTokens, without_the_rest
from grpocli.model.layout import Layout, Slots, lay_out
from grpocli.model.parts import text_backbone
from grpocli.model.state_dict_adapter import StateDictAdapter
from grpocli.model.vision.sight import Sight
from grpocli.model.vision.tower import Tower
from grpocli.records import ModelInput, TokenIds
from grpocli.trajectory import Trajectory

Wrap = Callable[[Attend], Attend]


@dataclass(frozen=True)
class FastPath:
    """Which parts of the fast path are exact for a model; see probe.py."""

    packed: bool = False
    flash: bool = False
    chunked_head: bool = False


class Decoder(nn.Module):
    """A transformers model that runs on packed rows where it can, and else on padded ones."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.path = FastPath()
        self.compiler: Compiler | None = None
        self.tower: Tower | None = None  # where the data has pictures
        self.kept_layers: frozenset[nn.Module] = frozenset()  # those that gradient checkpointing leaves out

    @property
    def backbone(self) -> Any:
        return text_backbone(self.model)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.model.device, torch.long)

    def run_packed(self, token_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Hidden states [tokens, dim] of one packed row."""
        output = self.backbone(input_ids=token_ids[None], position_ids=positions[None], attend=attend, use_cache=False)
        return output.last_hidden_state.squeeze(0)

    def run_shared(self, inputs: Sequence[ModelInput], around: Wrap = lambda attend: attend) -> tuple[Tensor, Layout]:
        """The same for these inputs, packed so that each shared prefix stands once. `around` wraps the attention."""
        sight = self._sight(inputs)
        layout = lay_out(sight.sequences if sight else [each.token_ids for each in inputs])
        token_ids, positions = self.tensor(layout.token_ids), self.tensor(layout.positions)
        attend: Attend = SegmentAttention(layout, self.model.device, flash=self.path.flash)
        if sight is None:
            return self.run_packed(token_ids, positions, around(attend)), layout
        plain = {"position_ids": positions[None], "attend": around(sight.attention(attend, layout.paths))}
        with sight.arguments(self.model.get_input_embeddings(), token_ids[None], layout.paths) as arguments:
            return self.backbone(**plain | arguments, use_cache=False).last_hidden_state.squeeze(0), layout

    def run_padded(self, inputs: Sequence[ModelInput], *, use_cache: bool = False) -> tuple[Any, list[Slots]]:
        """The backbone's output for one row each, and where each input's tokens lie among all the rows'."""
        sight = self._sight(inputs)
        token_ids, paths = self._padded(sight.sequences if sight else [each.token_ids for each in inputs])
        if sight is None:
            return self.backbone(input_ids=token_ids, use_cache=use_cache), paths
        with sight.arguments(self.model.get_input_embeddings(), token_ids, paths) as arguments:
            return self.backbone(**arguments, use_cache=use_cache), paths

    def hidden_states(self, trajectories: Sequence[Trajectory]) -> tuple[Tensor, Slots]:
        """Hidden states [slots, dim], and the slot that predicts each response token."""
        inputs = [ModelInput(each.context[:-1], each.prompt.input.pictures) for each in trajectories]
        if not self.path.packed:
            output, paths = self.run_padded(inputs)
            return output.last_hidden_state.flatten(0, 1), _predicting_slots(trajectories, paths)
        hidden, layout = self.run_shared(inputs)
        return hidden, _predicting_slots(trajectories, layout.paths)

    def _sight(self, inputs: Sequence[ModelInput]) -> Sight | None:
        if not any(each.pictures for each in inputs):
            return None
        assert self.tower is not None
        return Sight(self.tower, inputs)

    def _padded(self, sequences: Sequence[TokenIds]) -> tuple[Tensor, list[Slots]]:
        # Padding on the right needs no mask: a causal model never looks ahead.
        token_ids = pad_sequence([self.tensor(each) for each in sequences], batch_first=True)
        return token_ids, [index * token_ids.shape[1] + np.arange(len(each)) for index, each in enumerate(sequences)]


def _predicting_slots(trajectories: Sequence[Trajectory], paths: Sequence[Slots]) -> Slots:
    return np.concatenate(
        [path[len(each.prompt.token_ids) - 1 :] for each, path in zip(trajectories, paths, strict=True)]
    )


class Policy(Decoder):
    """A language model, as a function from trajectories to their tokens' log-probs."""

    state_dict_adapter: StateDictAdapter
    float32_head = False
    trains_entropy = False
    keeps_logits = False  # for backward, which then need not compute them again

    def forward(
        self, trajectories: Sequence[Trajectory], temperature: float, kept: KeptTokens | None = None
    ) -> tuple[Tensor, Tensor]:
        """Float32 log-probs and entropies of all the response tokens, in order: both [tokens].

        With `kept` they are normalised over those tokens, which the first call chooses.
        """
        targets = np.concatenate([each.token_ids for each in trajectories])
        if not self.path.chunked_head:
            return self._stock_forward(trajectories, self.tensor(targets), temperature, kept)
        hidden, slots = self.hidden_states(trajectories)
        # Responses with a common start make the same predictions; each is scored once.
        distinct, firsts, copies = np.unique(np.stack([slots, targets]), axis=1, return_index=True, return_inverse=True)
        hidden = hidden.index_select(0, self.tensor(distinct[0]))
        distinct_targets, copy_of = self.tensor(distinct[1]), self.tensor(copies.reshape(-1))
        kept_ids = None
        if kept is not None:
            if kept.ids is None:
                chunks = logit_chunks(hidden, self.model.get_output_embeddings(), float32=self.float32_head)
                kept.ids = kept.chosen_from(chunks, distinct_targets, temperature)[copy_of]
            kept_ids = kept.ids[self.tensor(firsts)]
        scores = self.score(hidden, distinct_targets, temperature, kept_ids)
        logprobs, entropy = (each.index_select(0, copy_of) for each in scores)
        return logprobs, entropy

    def score(
        self, hidden: Tensor, targets: Tensor, temperature: float, kept_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return target_logprobs(
            hidden,
            self.model.get_output_embeddings(),
            targets,
            temperature,
            float32=self.float32_head,
            compiler=self.compiler,
            trains_entropy=self.trains_entropy,
            kept_ids=kept_ids,
            keeps_logits=self.keeps_logits,
        )

    def _stock_forward(
        self, trajectories: Sequence[Trajectory], targets: Tensor, temperature: float, kept: KeptTokens | None
    ) -> tuple[Tensor, Tensor]:
        token_ids, paths = self._padded([each.context[:-1] for each in trajectories])
        logits = self.model(input_ids=token_ids, use_cache=False).logits.flatten(0, 1)
        logits = logits.index_select(0, self.tensor(_predicting_slots(trajectories, paths))).float()
        if kept is not None:
            if kept.ids is None:
                kept.ids = kept.chosen_from([logits], targets, temperature)
            logits = without_the_rest(logits, kept.ids)
        logprobs = (logits / temperature).log_softmax(dim=-1)
        if self.trains_entropy:
            entropy = -(logprobs.exp() * logprobs.clamp(min=torch.finfo(torch.float32).min)).sum(dim=-1)
        else:
            entropy = torch.special.entr(logprobs.detach().exp()).sum(dim=-1)
        return logprobs.gather(1, targets[:, None]).squeeze(1), entropy


class ValueModel(Decoder):
    """PPO's critic: a backbone with a linear head."""

    def __init__(self, backbone: Any) -> None:
        super().__init__(backbone)
        width = backbone.config.get_text_config().hidden_size
        self.value_head = nn.Linear(width, 1, device=backbone.device, dtype=backbone.dtype)
        # Values start at 0 rather than as noise, which would swamp the first advantages.
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)

    def forward(self, trajectories: Sequence[Trajectory]) -> Tensor:
        """The value of the state before each response token: [tokens]."""
        hidden, slots = self.hidden_states(trajectories)
        return self.value_head(hidden.index_select(0, self.tensor(slots))).squeeze(1).float()
