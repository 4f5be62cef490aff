"""A Hugging Face token-classification model as a source of step rewards."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForTokenClassification

from grpocli.errors import RunError, UserError
from grpocli.model.loading import load_weights
from grpocli.model.metadata import context_length, load_config
from grpocli.model.tokenizer import load_tokenizer


def check_reward_model(name: str, trust_remote_code: bool = False) -> None:
    if (labels := load_config("process_reward", name, trust_remote_code).num_labels) > 2:
        raise UserError(f"--process_reward {name} has {labels} labels. Choose a model with one, or two (bad, good).")
    load_tokenizer("process_reward", name, trust_remote_code)


class RewardModel:
    """A process reward model, which reads `question, step, separator, step, ...` as TRL's PRMTrainer lays it out.

    A step's reward is the probability, at its last token, that it is good.
    """

    def __init__(
        self, name: str, separator: str, dtype: torch.dtype, device: torch.device, trust_remote_code: bool = False
    ) -> None:
        self._tokenizer = load_tokenizer("process_reward", name, trust_remote_code)
        self._model = load_weights(AutoModelForTokenClassification, name, dtype, device, trust_remote_code)
        self._separator = self._encode(separator)

    def __call__(self, responses: Sequence[Any], steps: Sequence[list[str]]) -> list[list[float]]:
        pairs = zip(responses, steps, strict=True)
        return [self._score(response.prompt.question, each) if each else [] for response, each in pairs]

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False).input_ids

    @torch.no_grad()
    def _score(self, question: str, steps: list[str]) -> list[float]:
        bos = self._tokenizer.bos_token_id
        ids = ([] if bos is None else [bos]) + self._encode(question)
        ends = []
        for step in steps:
            ids += self._encode(step) + self._separator
            ends.append(len(ids) - 1)
        if len(ids) > (context := context_length(self._model.config)):
            raise RunError(f"--process_reward reads {context} tokens, not {len(ids)}. Lower --generate_max_length.")
        logits = self._model(input_ids=torch.tensor([ids], device=self._model.device)).logits[0, ends].float()
        return (logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(dim=1))[:, -1].tolist()
