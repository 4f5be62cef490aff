"""Only the fork server imports this. DeepSpeed would cost each forked rank more than the rest of a tiny run."""

import gc
import os

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from grpocli.learner.engine import import_deepspeed

get_checkpoint_conversion_mapping("llama")  # builds the table of every architecture, as the first load would
if os.environ.get("DS_ACCELERATOR") == "cpu":  # on a GPU, importing it would leave the forks unable to use CUDA
    import_deepspeed()
    # The first engine imports these, and with them torch's whole compiler.
    import deepspeed.module_inject.auto_ep_layer
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401
gc.freeze()
