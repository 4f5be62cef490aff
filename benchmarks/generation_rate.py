"""Tokens sampled per second with and without --partial_rollouts, from a tiny model whose lengths are exponential.

python benchmarks/generation_rate.py [--sampler vllm]
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from statistics import fmean

import running_sums
import torch
from step_time import HERE, run
from transformers import AutoConfig, AutoModelForCausalLM

MEAN_LENGTH = 60
WARM_UP = 2  # steps


def write_model(folder: Path) -> None:
    """Random, but for a head that gives the end token the same chance at every position."""
    tokenizer = running_sums.make_tokenizer()
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=len(tokenizer), **shape, **ids))
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 100  # so this feature is about 8, the root of 64, after the last norm
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[tokenizer.eos_token_id, 0] = math.log((len(tokenizer) - 1) / (MEAN_LENGTH - 1)) / 8
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(folder: Path, options: argparse.Namespace, *, carrying: bool) -> float:
    with tempfile.TemporaryDirectory() as run_dir:
        flags = {
            "pretrain": folder,
            "prompt_data": folder / "prompts.jsonl",
            "prompt_template": "no",
            "reward_fn": f"{HERE / 'workload.py'}:hashed",
            "preset": "drgrpo",
            "device": "cpu",
            "sampler": options.sampler,
            "rollout_batch_size": options.prompts,
            "generate_max_length": 10 * MEAN_LENGTH,
            "learning_rate": 0,
            "max_steps": WARM_UP + options.steps,
            "run_dir": run_dir,
        }
        switch = "--partial_rollouts" if carrying else "--no-partial_rollouts"
        run(["-m", "grpocli", switch, *(f"--{name}={value}" for name, value in flags.items())])
        steps = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()[WARM_UP:]]
    tokens = sum(each["actor/response_tok_len"] * each["actor/num_data"] for each in steps)
    rate = tokens / sum(each["perf/generate_time"] for each in steps)
    occupancy = fmean(each["perf/sampler_occupancy"] for each in steps if "perf/sampler_occupancy" in each)
    print(f"{switch:<22}{rate:7.0f} tokens/s  occupancy {occupancy:.2f}", flush=True)
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sampler", choices=["torch", "vllm"], default="torch")
    parser.add_argument("--prompts", type=int, default=16, help="per step, with 8 samples each")
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder)
        rows = [{"problem": f"{number % 23}+{1 + number // 23}?"} for number in range(2000)]
        (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        plain, carried = (measure(folder, options, carrying=each) for each in (False, True))
    print(f"Gain: {carried / plain:.2f}×")


if __name__ == "__main__":
    main()
