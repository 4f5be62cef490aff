"""The reference run's memory per 80 GiB GPU, on paper: python benchmarks/memory.py"""

from grpocli.config.memory import GIB, ModelShape, memory_lines
from grpocli.config.resolve import resolve

SHAPES = {
    "1.5B": ModelShape(1.78e9, 28, 1536, 8960, 151936, 256),
    "7B": ModelShape(7.62e9, 28, 3584, 18944, 152064, 512),
}
FLAGS = {
    "print_plan": True,
    "device": "cuda",
    "sampler": "vllm",
    "bf16": True,
    "beta": 0,
    "vllm_sleep": True,
    "vllm_gpu_ratio": 0.35,
    "gradient_checkpointing": True,
    "generate_max_length": 4096,
    "train_batch_size_per_device": 8,
    "num_samples": 8,
}

if __name__ == "__main__":
    for name, shape in SHAPES.items():
        for gpus in (8, 64):
            for topic, text in memory_lines(resolve(FLAGS), shape, gpus, 80 * GIB):
                print(f"{name} on {gpus} GPUs. {topic}: {text}")
