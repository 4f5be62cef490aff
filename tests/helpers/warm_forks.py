"""Only the fork server imports this. DeepSpeed would cost each forked rank more than the rest of a tiny run."""

import gc
import os

from grpocli.learner.engine import import_deepspeed

if os.environ.get("DS_ACCELERATOR") == "cpu":  # on a GPU, importing it would leave the forks unable to use CUDA
    import_deepspeed()
    gc.freeze()
