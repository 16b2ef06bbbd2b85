"""PEFT adapters: held ones, and folders or hub repositories that hold one."""

from __future__ import annotations

import json
import re
import sys
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ..errors import BridgelensError
from .files import optional_file

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def unwrap(source: Any) -> Any:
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


def load_adapter(name: str, module: Any, revision: str | None, **_: object) -> Any:
    from peft import PeftModel

    old_size, size = len(module.get_input_embeddings().weight), _vocabulary(name, module, revision)
    if size is not None:
        module.resize_token_embeddings(size, mean_resizing=False)
        for table in (module.get_input_embeddings(), module.get_output_embeddings()):
            table.weight.data[old_size:] = torch.nan  # The adapter must fill in each new row.
    options = {"revision": revision, "strict_adapter_check": "ignore"}
    model = PeftModel.from_pretrained(module, name, **options)
    found = model.load_adapter(name, "default", **options)
    # peft saves a trained embedding table twice, and reports the second copy as unexpected.
    copies = re.compile(r"\.modules_to_save\.|lm_head\.token_adapter\.")
    strange = [key for key in found.unexpected_keys if not copies.search(key)]
    if found.missing_keys or strange:
        fault = "missing" if found.missing_keys else "unexpected"
        raise ValueError(
            f"it has {fault} adapter keys, such as {[*found.missing_keys, *strange][0]}"
        )
    if size is not None and size > old_size:
        with torch.no_grad():
            logits = model(
                input_ids=torch.arange(old_size, size, device=module.device)[:, None]
            ).logits
        if logits.isnan().any():
            raise ValueError(
                "the adapter adds tokens, but does not hold all their embeddings. Save it again "
                "with save_embedding_layers=True"
            )
    return model


def _vocabulary(name: str, module: Any, revision: str | None) -> int | None:
    """How many tokens the adapter was trained with, if that is not the base model's number."""
    embed = module.get_input_embeddings()
    path = next(path for path, part in module.named_modules() if part is embed)
    table = re.compile(rf".*{re.escape(path)}(\.token_adapter)?(\.base_layer)?\.weight")
    config = json.loads(Path(optional_file(name, CONFIG, revision) or "").read_bytes())
    trained = config.get("trainable_token_indices") or config.get("token_indices") or []
    trained = [*chain(*trained.values())] if isinstance(trained, dict) else trained
    size = max([len(embed.weight), *(index + 1 for index in trained)])
    with safe_open(optional_file(name, _WEIGHTS, revision) or "", "pt") as file:
        for key in filter(table.fullmatch, file.keys()):
            size = file.get_slice(key).get_shape()[0]
    return None if size == len(embed.weight) else size
