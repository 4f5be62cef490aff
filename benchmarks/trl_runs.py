"""TRL's GRPOTrainer on the work of step_time.py or time_to_accuracy.py."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from PIL import Image
from running_sums import LIMIT
from slow_tool import look_up
from transformers import AutoProcessor, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workload import hashed

from grpocli.cluster.resources import peak_resident_bytes
from grpocli.model.parts import freeze_towers
from grpocli.prompts.templates import TEMPLATES


class TimedTrainer(GRPOTrainer):
    generate_seconds = 0.0

    def _generate(self, *arguments: Any, **keywords: Any) -> Any:
        started = time.perf_counter()
        result = super()._generate(*arguments, **keywords)
        self.generate_seconds = time.perf_counter() - started
        return result


class Clock(TrainerCallback):
    """Ends up with the second step's time. The first warms up and creates Adam's state."""

    started = seconds = 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.started


def time_a_step(job: dict[str, Any]) -> None:
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    prompts = [{"prompt": TEMPLATES["qwen_math"].replace("{question}", row["problem"])} for row in rows]
    if job.get("tool"):
        prompts = [{"prompt": [{"role": "user", "content": row["problem"]}]} for row in rows]
    processor = None
    if job.get("pictures"):  # one tile each, as under --max_image_tokens 64
        prompts = [
            {"prompt": [{"role": "user", "content": row["problem"]}], "image": Image.open(row["image"])} for row in rows
        ]
        processor = AutoProcessor.from_pretrained(job["model"], do_image_splitting=False, size={"longest_edge": 512})
    responses, on_gpu = job["prompts"] * job["samples"], job["device"] == "cuda"
    config = GRPOConfig(
        output_dir=job["folder"],
        model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
        use_cpu=not on_gpu,
        bf16=on_gpu,
        use_vllm=job["vllm"],
        vllm_mode="colocate",
        gradient_checkpointing=False,
        per_device_train_batch_size=job["micro_batch"],
        gradient_accumulation_steps=responses // job["micro_batch"],
        num_generations=job["samples"],
        max_completion_length=job["tokens"],
        loss_type="dr_grpo",
        scale_rewards="none",
        beta=0.0,
        learning_rate=1e-6,
        lr_scheduler_type="constant",
        max_steps=2,
        max_tool_calling_iterations=2,
        logging_steps=1,
        seed=job["seed"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tools = [look_up] if job.get("tool") else None
    trainer = TimedTrainer(
        job["model"], hashed, config, Dataset.from_list(prompts), processing_class=processor, tools=tools
    )
    freeze_towers(trainer.model)
    trainer.add_callback(clock := Clock())
    trainer.train()
    length = [entry for entry in trainer.state.log_history if "completions/mean_length" in entry][-1]
    result = {
        "step": clock.seconds,
        "generate": trainer.generate_seconds,
        "tokens": length["completions/mean_length"] * responses,
        "memory": (torch.cuda.max_memory_allocated() if on_gpu else peak_resident_bytes()) / 2**30,
    }
    print(json.dumps(result))


MICRO_BATCH = 16


def boxed(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(text.endswith(f"\\boxed{{{gold}}}")) for text, gold in zip(completions, answer, strict=True)]


class Curve(TrainerCallback):
    def __init__(self, held_out: Dataset, tokenizer: Any, every: int) -> None:
        self._rows, self._tokenizer, self._every = held_out.to_dict(), tokenizer, every
        self._started = self._seconds = 0.0
        self.points: list[tuple[float, float]] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._evaluate(model)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started = time.process_time()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._seconds += time.process_time() - self._started
        if state.global_step % self._every == 0:
            self._evaluate(model)

    @torch.no_grad()
    def _evaluate(self, model: Any) -> None:
        texts = []
        for start in range(0, len(self._rows["problem"]), 32):
            inputs = self._tokenizer(self._rows["problem"][start : start + 32], return_tensors="pt")
            outputs = model.generate(inputs.input_ids, do_sample=False, max_new_tokens=LIMIT, use_cache=True)
            texts += self._tokenizer.batch_decode(outputs, skip_special_tokens=True)
        self.points.append((self._seconds, sum(boxed(texts, self._rows["answer"])) / len(texts)))


def learning_curve(job: dict[str, Any]) -> list[tuple[float, float]]:
    train, held_out = (
        Dataset.from_list([json.loads(line) for line in Path(job["problems"], name).read_text().splitlines()])
        for name in ("train.jsonl", "held_out.jsonl")
    )
    config = GRPOConfig(
        output_dir=job["folder"],
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=job["prompts"] * job["samples"] // MICRO_BATCH,
        num_generations=job["samples"],
        max_completion_length=LIMIT,
        loss_type="dr_grpo",
        scale_rewards="none",
        beta=0.0,
        learning_rate=job["learning_rate"],
        adam_beta2=0.95,
        lr_scheduler_type="constant",
        num_train_epochs=job["epochs"],
        seed=job["seed"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = job["model"]
    trainer = GRPOTrainer(model, boxed, config, train.rename_column("problem", "prompt"))
    curve = Curve(held_out, AutoTokenizer.from_pretrained(model), job["eval_steps"])
    trainer.add_callback(curve)
    trainer.train()
    return curve.points


if __name__ == "__main__":
    time_a_step(json.loads(sys.argv[1]))
