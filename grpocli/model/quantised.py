"""Quantised checkpoints. Training needs dense weights, which transformers can restore from FP8 and MXFP4."""

from typing import Any

import transformers

from grpocli.errors import UserError

_DEQUANTISERS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}


def quantisation(config: Any) -> str | None:
    """The name of the checkpoint's method; None for a dense one."""
    found = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    settings = next(filter(None, found), None)
    return settings and str(settings.get("quant_method", "bitsandbytes"))


def check_restorable(described: str, config: Any) -> None:
    if (method := quantisation(config)) and method not in _DEQUANTISERS:
        raise UserError(
            f"{described} is quantised with {method}, from which no dense weights can be restored."
            " Use the model that it was made from."
        )


def loading_arguments(config: Any) -> dict[str, Any]:
    """What makes `from_pretrained` give dense weights."""
    if method := quantisation(config):
        return {"quantization_config": getattr(transformers, _DEQUANTISERS[method])(dequantize=True)}
    return {}
