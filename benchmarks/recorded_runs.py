"""Record tiny runs of eight kinds, to show that a change to the code leaves their samples and weights as they were.

    PYTHONPATH=OLD_CHECKOUT python benchmarks/recorded_runs.py /tmp/before
    python benchmarks/recorded_runs.py /tmp/after --against /tmp/before

It uses only the Python names that the manual shows, so it runs on earlier releases too.
"""

import argparse
import json
import os
import sys
from pathlib import Path

HELPERS = Path(__file__).resolve().parents[1] / "tests" / "helpers"
sys.path.append(str(HELPERS))
os.environ.update(HF_HUB_OFFLINE="1", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")

from reciters import real_template, write_babbler  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from grpocli.cluster.placement import Placement  # noqa: E402
from grpocli.cluster.world import join  # noqa: E402
from grpocli.config.resolve import resolve  # noqa: E402
from grpocli.run import open_run  # noqa: E402

WORDS = ["\\boxed{7}", "\\boxed{8}", "```python\nprint(add(3, 4))\n```", "7", "1 + 1 = 2\n\n", "a", "b"]
VERL_REWARD = "def score(data_source, solution_str, ground_truth):\n    return solution_str.count(ground_truth) / 4\n"
COMMON = {
    "pretrain": "model",
    "prompt_data": "sums.jsonl",
    "device": "cpu",
    "rollout_batch_size": 4,
    "num_samples": 4,
    "generate_max_length": 12,
    "num_prompt_epoch": 10,
    "max_steps": 3,
    "beta": 0,
    "learning_rate": 1e-3,
}
SEVENS = f"{HELPERS}/rewards.py:sevens"
KINDS = {
    "maths": {"val_size": 3, "eval_data": "held.jsonl", "eval_n": 2, "eval_temperature": 1},
    "mixture": {"prompt_data": "sums.jsonl,choices.jsonl", "data_weights": "1,2", "reward_fn": ["math", SEVENS]},
    "verl": {"prompt_data": "verl.jsonl", "reward_fn": "verl.py:score", "beta": 0.1},
    "carried": {"fast": True, "generate_max_length": 40, "dynamic_sampling": "refill", "prompt_selection": "history"},
    "ppo": {"preset": "ppo", "process_reward": "arithmetic"},
    "thinking": {"thinking_budget": 4, "lora_rank": 2, "prompt_template": "r1_distill_qwen"},
    "tools": {"tool": f"{HELPERS}/tools.py:add", "tool_format": "fenced", "fast": True, "generate_max_length": 90},
    "environment": {"env": f"{HELPERS}/tools.py:Counting", "prompt_template": "no", "generate_max_length": 60},
}
# What the model was asked, wrote and earned.
SAMPLED = ("prompt", "response", "reward", "advantage", "problem_id", "format_input", "output", "scores")


def write_inputs() -> None:
    write_babbler("model", WORDS)
    Path("model/chat_template.jinja").write_text(real_template("qwen2_5"))
    Path("verl.py").write_text(VERL_REWARD)
    sums = [{"problem": f"What is {n} + {7 + n % 2 - n}?", "answer": str(7 + n % 2)} for n in range(16)]
    files = {
        "sums": sums[:12],
        "held": sums[12:],
        "choices": [{"question": f"Pick {n}.", "choices": ["7", "8", "9"], "answer": "7"} for n in range(5)],
        "verl": [
            {
                "data_source": "sums",
                "prompt": [{"role": "user", "content": row["problem"] + " Put it in \\boxed{}."}],
                "reward_model": {"ground_truth": row["answer"]},
            }
            for row in sums
        ],
    }
    for name, rows in files.items():
        Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def samples(run: Path) -> list[dict]:
    rows = [json.loads(line) for path in sorted(run.glob("rollouts/*")) for line in path.read_text().splitlines()]
    rows += [row for path in sorted(run.glob("eval_results/*")) for row in json.loads(path.read_text())]
    return [{name: row.get(name) for name in SAMPLED} for row in rows]


def weights(run: Path) -> dict[str, bytes]:
    tensors = load_file(max(run.glob("saved_models/step_*")) / "model.safetensors")
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve(), help="a new folder for the runs")
    parser.add_argument("--against", type=lambda text: Path(text).resolve(), help="an earlier recording")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    os.chdir(arguments.folder)
    write_inputs()
    world = join(Placement(), "cpu")
    for kind, flags in KINDS.items():
        with open_run(resolve(COMMON | flags | {"run_dir": kind}), world) as run:
            run.execute()
    if not arguments.against:
        return 0
    differences = 0
    for kind in KINDS:
        for read in (samples, weights):
            is_same = read(arguments.folder / kind) == read(arguments.against / kind)
            differences += not is_same
            print(f"{kind}: {read.__name__} {'are the same' if is_same else 'DIFFER'}")
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
