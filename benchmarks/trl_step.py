"""Time one step of TRL's GRPOTrainer and print it as JSON. step_time.py runs this in a process of its own."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from workload import hashed

from grpocli.cluster.resources import peak_resident_bytes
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


def main(job: dict[str, Any]) -> None:
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    prompts = [{"prompt": TEMPLATES["qwen_math"].replace("{question}", row["problem"])} for row in rows]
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
        logging_steps=1,
        seed=job["seed"],
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = TimedTrainer(job["model"], hashed, config, Dataset.from_list(prompts))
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


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
