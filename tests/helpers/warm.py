"""Pay once for what every run needs. The fork server imports this, and so does each test process."""

import gc

import peft  # noqa: F401
import pytest  # noqa: F401
import transformers.models.llama.modeling_llama
import transformers.tokenization_utils_tokenizers  # noqa: F401

import grpocli.checkup.command
import grpocli.cluster.watchdog
import grpocli.run  # noqa: F401

# DeepSpeed collects garbage as it starts, which takes half a second over all these modules.
gc.freeze()
