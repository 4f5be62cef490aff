"""Generated tasks with worked steps, and for each a small model pre-trained on a flawed teacher's solutions.

A problem such as `7+13…+16?` asks for 7 + 13 + 14 + 15 + 16 modulo 23. The teacher writes each running total, and
sometimes starts again to check, so lengths vary widely. It tends to get some of the numbers wrong. Problems that hold
none of those are easy, and those that hold several are hardly ever solved.
"""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, get_cosine_schedule_with_warmup

MODULUS = 23
LARGEST = 96
MEAN_TERMS = 10
LIMIT = 256  # tokens in a response
CHANCE_TO_CHECK = 0.3

_END = "</s>"
_SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
_SOLUTIONS_PER_STEP = 32


Slips = dict[int, tuple[float, int]]  # by number: the teacher's chance to slip, and what it then adds instead

# This teacher leaves out twelve numbers, all equally often. A run soon learns them all.
FORGOTTEN: Slips = dict.fromkeys(range(4, LARGEST, 8), (0.65, 0))
# This one misreads sixteen, each in its own way, and two of them always. A run is still climbing at its end.
_CHANCES = (0.55, 0.7, 0.8, 0.9, 0.6, 0.75, 0.85, 1.0)
MISREAD: Slips = {
    number: (_CHANCES[at % 8], number + 1 + 5 * at % 22) for at, number in enumerate(range(3, LARGEST, 6))
}
# The second model goes on from the first, since from scratch its teacher is too erratic to learn adding from.
TASKS = {"forgotten": (FORGOTTEN, 2500), "misread": (MISREAD, 500)}  # each with its pre-training steps


@dataclass(frozen=True)
class Problem:
    start: int
    first: int
    last: int

    @classmethod
    def draw(cls, rng: random.Random) -> "Problem":
        terms = min(LARGEST, 2 + int(rng.expovariate(1 / (MEAN_TERMS - 2))))
        first = rng.randint(1, LARGEST - terms + 1)
        return cls(rng.randrange(MODULUS), first, first + terms - 1)

    @property
    def question(self) -> str:
        return f"{self.start}+{self.first}…+{self.last}?"

    @property
    def answer(self) -> int:
        return (self.start + sum(range(self.first, self.last + 1))) % MODULUS

    def worked(self, slips: Slips, rng: random.Random) -> str:
        text = ""
        total = self.start
        for number in range(self.first, self.last + 1):
            has_slipped = number in slips and rng.random() <= slips[number][0]
            total = (total + (slips[number][1] if has_slipped else number)) % MODULUS
            text += f"+{number}={total}"
        if rng.random() < CHANCE_TO_CHECK:
            return f"{text};{self.worked(slips, rng)}"
        return f"{text}\\boxed{{{total}}}"


def make_tokenizer() -> PreTrainedTokenizerFast:
    totals = [form % total for form in ("%d", "=%d", "\\boxed{%d}") for total in range(MODULUS)]
    tokens = [_END, "<unk>", *"…?;", *totals, *(f"+{number}" for number in range(1, LARGEST + 1))]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\\boxed\{\d+\}|[+=]?\d+|."), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, pad_token=_END, unk_token="<unk>")


def write_tasks(folder: Path, training: int, held_out: int) -> None:
    """`train.jsonl`, `held_out.jsonl` and a model for each task. Pre-training meets none of the held-out problems."""
    rng = random.Random(0)
    problems: dict[Problem, None] = {}
    while len(problems) < training + held_out:
        problems[Problem.draw(rng)] = None
    splits = {"train": list(problems)[:training], "held_out": list(problems)[training:]}
    folder.mkdir(parents=True, exist_ok=True)
    for name, split in splits.items():
        rows = [{"problem": each.question, "answer": str(each.answer)} for each in split]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    earlier = None
    for name, (slips, steps) in TASKS.items():
        if not (folder / name).exists():
            _pretrain(
                folder / name,
                earlier,
                slips,
                steps,
                set(splits["held_out"]),
                rng if earlier is None else random.Random(1),
            )
        earlier = folder / name


def _pretrain(
    folder: Path, start: Path | None, slips: Slips, steps: int, unseen: set[Problem], rng: random.Random
) -> None:
    tokenizer = make_tokenizer()
    torch.manual_seed(0)
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048, **ids, **_SHAPE)
    model = AutoModelForCausalLM.from_pretrained(start) if start else AutoModelForCausalLM.from_config(config)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimiser, 100, steps)
    for step in range(1, steps + 1):
        problems = [each for each in (Problem.draw(rng) for _ in range(_SOLUTIONS_PER_STEP)) if each not in unseen]
        texts = sorted((each.question + each.worked(slips, rng) + _END for each in problems), key=len)
        total = sum(min(LIMIT, len(row)) for row in tokenizer(texts).input_ids)
        loss = 0.0
        for part in (texts[:16], texts[16:-4], texts[-4:]):  # by length, to spare padding
            batch = tokenizer(part, padding=True, truncation=True, max_length=LIMIT, return_tensors="pt")
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            loss += model(input_ids=batch.input_ids, labels=labels, num_items_in_batch=total).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % 250 == 0:
            print(f"pre-training step {step}: loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
