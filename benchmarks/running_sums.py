"""Generated tasks with worked steps, and for each a small model pre-trained on a flawed teacher's solutions.

A problem such as `7+13…+16?` asks for 7 + 13 + 14 + 15 + 16 modulo 23. The teacher writes each running total, and
sometimes starts again to check, so lengths vary widely. It tends to get some of the numbers wrong. Problems that hold
none of those are easy, and those that hold several are hardly ever solved.

There are two pools of problems. The mixed one is drawn like the teacher's, and the hard one has only long sums.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, get_cosine_schedule_with_warmup

MODULUS = 23
LARGEST = 96
MEAN_TERMS = 10
HARD_TERMS = (14, 24)  # the fewest and the most
POOLS = ("mixed", "hard")
LIMIT = 256  # tokens in a response
CHANCE_TO_CHECK = 0.3

_END = "</s>"
_CONCLUSION = " so \\boxed{%d}"  # the grader reads a box that touches the last total as a product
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
        return cls._with_terms(min(LARGEST, 2 + int(rng.expovariate(1 / (MEAN_TERMS - 2)))), rng)

    @classmethod
    def draw_hard(cls, rng: random.Random) -> "Problem":
        return cls._with_terms(rng.randint(*HARD_TERMS), rng)

    @classmethod
    def _with_terms(cls, terms: int, rng: random.Random) -> "Problem":
        first = rng.randint(1, LARGEST - terms + 1)
        return cls(rng.randrange(MODULUS), first, first + terms - 1)

    @property
    def question(self) -> str:
        return f"{self.start}+{self.first}…+{self.last}?"

    @property
    def answer(self) -> int:
        return (self.start + sum(range(self.first, self.last + 1))) % MODULUS

    @property
    def solution(self) -> str:
        """The right working, in the teacher's style."""
        numbers = range(self.first, self.last + 1)
        _, *totals = accumulate(numbers, initial=self.start)
        steps = (f"+{number}={total % MODULUS}" for number, total in zip(numbers, totals, strict=True))
        return "".join(steps) + _CONCLUSION % self.answer

    def worked(self, slips: Slips, rng: random.Random) -> str:
        """The teacher's working, which may be wrong."""
        text = ""
        total = self.start
        for number in range(self.first, self.last + 1):
            has_slipped = number in slips and rng.random() <= slips[number][0]
            total = (total + (slips[number][1] if has_slipped else number)) % MODULUS
            text += f"+{number}={total}"
        if rng.random() < CHANCE_TO_CHECK:
            return f"{text};{self.worked(slips, rng)}"
        return text + _CONCLUSION % total


Lesson = list[tuple[Problem, str]]  # one step of pre-training: problems, each with the teacher's working


def make_tokenizer() -> PreTrainedTokenizerFast:
    totals = [form % total for form in ("%d", "=%d", _CONCLUSION) for total in range(MODULUS)]
    tokens = [_END, "<unk>", *"…?;", *totals, *(f"+{number}" for number in range(1, LARGEST + 1))]
    backend = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r" so \\boxed\{\d+\}|[+=]?\d+|."), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=_END, pad_token=_END, unk_token="<unk>")


def write_tasks(folder: Path, training: int, held_out: int) -> None:
    """Each pool's `train.jsonl` and `held_out.jsonl`, and each task's model, which has met no held-out problem."""
    rng = random.Random(0)
    mixed = _distinct(lambda: Problem.draw(rng), training + held_out, excluded=set())
    met = set(mixed)
    earlier = None
    for name, (slips, steps) in TASKS.items():
        lessons = _lessons(slips, steps, set(mixed[training:]), rng if earlier is None else random.Random(1))
        met.update(problem for lesson in lessons for problem, _ in lesson)
        if not (folder / name).exists():
            _pretrain(folder / name, earlier, lessons)
        earlier = folder / name
    hard_rng = random.Random(2)
    hard = _distinct(lambda: Problem.draw_hard(hard_rng), training + held_out, excluded=met)
    for pool, problems in zip(POOLS, (mixed, hard), strict=True):
        _write_rows(folder / pool / "train.jsonl", problems[:training])
        _write_rows(folder / pool / "held_out.jsonl", problems[training:])


def _distinct(draw: Callable[[], Problem], count: int, excluded: set[Problem]) -> list[Problem]:
    problems: dict[Problem, None] = {}
    while len(problems) < count:
        if (problem := draw()) not in excluded:
            problems[problem] = None
    return list(problems)


def _write_rows(path: Path, problems: list[Problem]) -> None:
    rows = [{"problem": each.question, "answer": str(each.answer), "solution": each.solution} for each in problems]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def _lessons(slips: Slips, steps: int, unseen: set[Problem], rng: random.Random) -> list[Lesson]:
    lessons = []
    for _ in range(steps):
        drawn = [Problem.draw(rng) for _ in range(_SOLUTIONS_PER_STEP)]
        lessons.append([(each, each.worked(slips, rng)) for each in drawn if each not in unseen])
    return lessons


def _pretrain(folder: Path, start: Path | None, lessons: list[Lesson]) -> None:
    tokenizer = make_tokenizer()
    torch.manual_seed(0)
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    config = AutoConfig.for_model("llama", vocab_size=len(tokenizer), max_position_embeddings=2048, **ids, **_SHAPE)
    model = AutoModelForCausalLM.from_pretrained(start) if start else AutoModelForCausalLM.from_config(config)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98), weight_decay=0.1, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimiser, 100, len(lessons))
    for step, lesson in enumerate(lessons, 1):
        texts = sorted((problem.question + working + _END for problem, working in lesson), key=len)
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
