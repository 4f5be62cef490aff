"""Where the tests of one rank run: `TEST_DEVICE=cuda` moves them to a GPU. Those of several ranks stay on CPUs."""

import os

import pytest

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
ON_GPU = DEVICE == "cuda"
# A GPU would default to half precision and compiled kernels, which tests ask for where they want them.
PLAIN = {"bf16": False, "compile": False, "sampler": "torch"} if ON_GPU else {}


if ON_GPU:  # asking the driver itself whether there is a GPU would leave forks unable to use it
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"


def skip_several_ranks():
    if ON_GPU:
        pytest.skip("runs on CPU ranks")
