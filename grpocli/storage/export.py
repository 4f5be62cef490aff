"""Save the policy as a folder that `from_pretrained` loads."""

from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from grpocli.cluster.world import World
from grpocli.model.weights import Weights
from grpocli.storage.files import atomically


def export_model(path: Path, weights: Weights, adapters: Any, tokenizer: Any, world: World) -> None:
    """A collective. With LoRA the folder holds the merged model, and the adapter alone in `adapter/`."""
    model = weights.policy.model
    merged = {name: tensor.cpu() for name, tensor in weights.tensors() if world.is_main}
    adapter_state = _adapter_state(weights, adapters)

    def write() -> None:
        for tied in model.all_tied_weights_keys.keys() & merged.keys():
            del merged[tied]
        with atomically(path) as draft:
            _save_model(model, merged, draft)
            tokenizer.save_pretrained(draft)
            if adapters is not None:
                adapters.save_pretrained(draft / "adapter", state_dict=adapter_state, save_embedding_layers=False)

    world.on_main(write)


def _adapter_state(weights: Weights, adapters: Any) -> dict[str, Tensor]:
    state = {}
    for name, parameter in adapters.named_parameters() if adapters is not None else ():
        if ".lora_" in name:
            with weights.gathered([parameter]):
                state[name] = parameter.detach().to("cpu", copy=True)
    return state


def _save_model(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    # transformers refuses to save an inconsistent generation config, though published models ship them.
    original, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=state)
    finally:
        model.generation_config = original
    original.to_json_file(folder / "generation_config.json")
