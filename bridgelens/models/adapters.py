"""PEFT adapters: held ones, and folders or hub repositories that hold one."""

from __future__ import annotations

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ..errors import BridgelensError
from .files import optional_file

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def unwrapped(source: Any) -> Any:
    """The transformers model inside a `PeftModel`, with the adapter's layers in it."""
    peft = sys.modules.get("peft")
    if peft is None or not isinstance(source, peft.PeftModel | peft.PeftMixedModel):
        return source
    for config in source.peft_config.values():
        kind = config.peft_type.value
        if config.is_prompt_learning or config.is_adaption_prompt:
            cause = "adds tokens of its own in each call. Feed them as embeddings instead"
        elif getattr(config, "alora_invocation_tokens", None) or kind in ("XLORA", "POLY"):
            cause = "decides from the whole input where it acts. Use one that only changes weights"
        else:
            continue
        raise BridgelensError(f"bridgelens cannot run this adapter ({kind}): it {cause}.")
    return source.base_model.model


def base_of(name: str, revision: str | None, **_: object) -> tuple[str, str | None] | None:
    """The name and revision of the model that `name` is an adapter for, if it is one."""
    file = optional_file(name, CONFIG, revision)
    if file is None:
        return None
    if find_spec("peft") is None:
        raise ValueError("it is a PEFT adapter, which needs `pip install peft`")
    if optional_file(name, _WEIGHTS, revision) is None:
        raise ValueError(f"it is a PEFT adapter without {_WEIGHTS}, and pickles are not loaded")
    if optional_file(name, "config.json", revision):
        return None  # transformers itself loads an adapter that lies beside a whole model.
    config = json.loads(Path(file).read_bytes())
    if not config.get("base_model_name_or_path"):
        raise ValueError(f"its {CONFIG} has no base_model_name_or_path")
    return config["base_model_name_or_path"], config.get("revision")


def adapted(name: str, module: Any, revision: str | None, **_: object) -> Any:
    from peft import PeftModel

    # An adapter that was trained with added tokens holds an embedding table of its own size.
    embed = module.get_input_embeddings()
    path = next(path for path, part in module.named_modules() if part is embed)
    with safe_open(optional_file(name, _WEIGHTS, revision) or "", "pt") as file:
        for key in file.keys():  # noqa: SIM118
            if key.endswith((f"{path}.weight", f"{path}.base_layer.weight")):
                module.resize_token_embeddings(
                    file.get_slice(key).get_shape()[0], mean_resizing=False
                )
    options = {"revision": revision, "strict_adapter_check": "ignore"}
    model = PeftModel.from_pretrained(module, name, **options)
    found = model.load_adapter(name, "default", **options)
    # peft saves such a table twice, and then takes the second copy for a stranger.
    strange = [key for key in found.unexpected_keys if ".modules_to_save." not in key]
    if found.missing_keys or strange:
        fault = "missing" if found.missing_keys else "unexpected"
        raise ValueError(
            f"it has {fault} adapter keys, such as {[*found.missing_keys, *strange][0]}"
        )
    return model
