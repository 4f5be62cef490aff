"""Claim this rank's device, and explain a GPU that torch cannot use."""

import re
from pathlib import Path

import torch

from grpocli.cluster.placement import Placement
from grpocli.cluster.resources import avoid_page_faults
from grpocli.errors import UserError, first_line

_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_OLDEST_DRIVERS = {"12": 525, "13": 580}  # by CUDA's major version


def driver_version() -> str:
    found = re.search(r"\b\d{3,}\.[\d.]+", _DRIVER_FILE.read_text()) if _DRIVER_FILE.exists() else None
    return found[0] if found else "unknown"


def check_driver() -> None:
    """torch counts GPUs through NVML, which answers even where the driver is too old to start CUDA."""
    if torch.cuda.is_available():
        return
    oldest = _OLDEST_DRIVERS.get(str(torch.version.cuda).partition(".")[0])
    needed = f"driver {oldest} or newer" if oldest else "a driver for that version"
    raise UserError(
        f"A GPU is present, but CUDA does not start. The NVIDIA driver's version is {driver_version()}, and torch"
        f" {torch.__version__} is built for CUDA {torch.version.cuda}, which needs {needed}. Upgrade the driver,"
        " install a torch built for an older CUDA (see pytorch.org), or use --device cpu."
    )


def claim_device(placement: Placement, device_type: str) -> torch.device:
    if device_type == "cpu":
        avoid_page_faults()
        return torch.device("cpu")
    # With --gpus-per-task=1 each task sees only its own GPU, so its local rank is no device index.
    visible = torch.cuda.device_count()
    if visible > 1 and placement.local_rank >= visible:
        raise UserError(f"{placement.local_size} ranks share a node with {visible} GPUs. Start one rank per GPU.")
    device = torch.device("cuda", placement.local_rank if visible > 1 else 0)
    try:
        torch.cuda.set_device(device)
    except RuntimeError as error:
        raise UserError(
            f"Cannot use {device} ({first_line(error)}). Check the GPU and its driver ({driver_version()}) with"
            " nvidia-smi, or use --device cpu."
        ) from error
    # cuDNN's attention plans again for every shape, and gives NaN gradients for some lengths (pytorch 196678).
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def has_native_bf16(device_type: str) -> bool:
    """GPUs before Ampere only emulate it, slowly, and vLLM refuses that."""
    return device_type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
