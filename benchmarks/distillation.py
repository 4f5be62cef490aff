"""Distil SmolLM2-360M-Instruct into the 135M on the demo: python benchmarks/distillation.py

The KL is the exact KL(student‖teacher) per token, along the student's own samples for the held-out problems.
"""

import json
import tempfile
from pathlib import Path

import torch
from step_time import run
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpocli.config.presets import DEMO
from grpocli.prompts import demo

STUDENT, TEACHER = DEMO["pretrain"], "HuggingFaceTB/SmolLM2-360M-Instruct"


@torch.no_grad()
def held_out_kl(student_path: str | Path) -> float:
    student, teacher = (AutoModelForCausalLM.from_pretrained(each, dtype="float32") for each in (student_path, TEACHER))
    tokenizer = AutoTokenizer.from_pretrained(STUDENT, padding_side="left")
    texts = [demo.TEMPLATE.replace("{question}", row["problem"]) for row in demo.splits()["held_out"]]
    prompts = tokenizer(texts, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    ids = student.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=DEMO["generate_max_length"])

    responses = ids[:, prompts.input_ids.shape[1] :]
    is_end = responses == tokenizer.eos_token_id
    is_sampled = is_end.cumsum(dim=1) - is_end.long() == 0
    mask = torch.cat([prompts.attention_mask, is_sampled], dim=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0)}
    ours, theirs = (
        model(ids, **inputs, logits_to_keep=responses.shape[1] + 1).logits[:, :-1].log_softmax(dim=-1)
        for model in (student, teacher)
    )
    return (ours.exp() * (ours - theirs)).sum(dim=-1)[is_sampled].mean().item()


def accuracies(folder: Path, *flags: str) -> list[float]:
    run(["-m", "grpocli", "--demo", f"--run_dir={folder}", *flags])
    steps = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [step["eval/average/accuracy"] for step in steps if "eval/average/accuracy" in step]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        *_, of_teacher = accuracies(folder / "teacher", "--eval_only", f"--pretrain={TEACHER}")
        before, *_, after = accuracies(folder / "student", "--preset=distill", f"--teacher={TEACHER}")
        distilled = max((folder / "student" / "saved_models").iterdir())
        print(f"Held-out KL to the teacher: {held_out_kl(STUDENT):.3f} to {held_out_kl(distilled):.3f} nats a token")
        print(f"Held-out accuracy: {before:.1%} to {after:.1%}; the teacher's is {of_teacher:.1%}")


if __name__ == "__main__":
    main()
