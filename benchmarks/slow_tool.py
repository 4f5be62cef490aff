"""The step benchmark's case with a tool: a look-up that takes 0.2 s on average, and a model taught to call it."""

import asyncio
import random
from pathlib import Path
from typing import Any

MEAN_SECONDS = 0.2
_LESSONS = 24
_REMARKS = (
    "I do not know it by heart.",
    "The ledger will have it.",
    "That is easy to find out.",
    "It would be wrong to guess.",
    "Let me check that first.",
)


async def look_up(entry: int) -> int:
    """Read the ledger.

    Args:
        entry: Its number.
    """
    await asyncio.sleep(random.expovariate(1 / MEAN_SECONDS))
    return entry * 7


def question(entry: int) -> str:
    return f"What does entry {entry} of the ledger hold?"


def _lesson(rng: random.Random) -> list[dict[str, Any]]:
    """The remarks vary in length, so that responses make their calls at different times."""
    entry = rng.randrange(10, 100)
    before, after = (" ".join(rng.sample(_REMARKS, rng.randint(1, 4))) for _ in range(2))
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"entry": entry}}}
    return [
        {"role": "user", "content": question(entry)},
        {"role": "assistant", "content": before, "tool_calls": [call]},
        {"role": "tool", "content": str(entry * 7)},
        {"role": "assistant", "content": f"{after} It holds {entry * 7}."},
    ]


def write_model(base: str, folder: Path) -> None:
    """`base` under Qwen2.5's chat template, whose calls both trainers read, after a few lessons in making them."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.chat_template_utils import qwen2_5_chat_template

    tokenizer, model = AutoTokenizer.from_pretrained(base), AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    tokenizer.chat_template = qwen2_5_chat_template
    optimiser, rng = torch.optim.AdamW(model.parameters(), 2e-4), random.Random(0)
    for _ in range(_LESSONS):
        chat = _lesson(rng)
        ids = tokenizer.apply_chat_template(chat, [look_up], return_tensors="pt").input_ids
        labels = ids.clone()
        labels[:, : len(tokenizer.apply_chat_template(chat[:1], [look_up]).input_ids)] = -100
        model(ids, labels=labels).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
