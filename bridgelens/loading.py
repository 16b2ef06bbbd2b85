"""`load`: from a name, a folder or a held model to a `Model` that has passed its self-check."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.utils import cached_file

from .errors import BridgelensError
from .models.bridged import BridgeDriver
from .models.driver import Driver, evaluating, without_user_hooks
from .models.model import Model, Usage
from .models.native import NativeDriver
from .self_check import sample_ids, self_check

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load(
    source: Any,
    *,
    tokenizer: Any = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    revision: str | None = None,
) -> Model:
    """Loads a hub name or folder, or takes a transformers, nnsight or TransformerLens model.

    A held model keeps its dtype and device, and is left as it was found. Otherwise the default is
    the best device there is, and bfloat16 where that is fast. `device="auto"` spreads the model
    over all devices. A model that bridgelens cannot run exactly is refused.
    """
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _fetch(transformers.AutoTokenizer.from_pretrained, os.fspath(tokenizer))
    if not isinstance(source, str | os.PathLike):
        if (dtype, device, revision) != (None, None, None):
            raise BridgelensError(
                "A model that you hold keeps its dtype, device and revision. Convert it first, or "
                "load it by name."
            )
        return _held(source, tokenizer)

    name = os.fspath(source)
    where = _device(device)
    kind = _dtype(dtype, where)
    if not Path(name).is_dir():
        revision = _fetch(_commit, name, revision=revision)
    elif revision is not None:
        raise BridgelensError(f"{name} is a folder, which has no revisions. Leave revision out.")
    config = _fetch(transformers.AutoConfig.from_pretrained, name, revision=revision)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise BridgelensError(
            f"{name} is a {config.model_type} model. Use a causal language model."
        )
    module, found = _fetch(
        transformers.AutoModelForCausalLM.from_pretrained,
        name,
        revision=revision,
        dtype=kind,
        device_map=where,
        use_safetensors=True,
        output_loading_info=True,
    )
    if missing := sorted(found["missing_keys"]):
        raise BridgelensError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be left "
            "random. Use a whole checkpoint of a causal language model."
        )
    if tokenizer is None and _may_have_tokenizer(name):
        tokenizer = _fetch(transformers.AutoTokenizer.from_pretrained, name, revision=revision)
    return _checked(module, tokenizer, name, revision)


def _held(source: Any, tokenizer: Any) -> Model:
    # Whoever holds an nnsight model or a bridge has imported its library already.
    envoys = sys.modules.get("nnsight.intervention.envoy")
    envoy = source if envoys and isinstance(source, envoys.Envoy) else None
    bridge = source if envoy is None and hasattr(source, "original_model") else None
    module = source if bridge is None else bridge.original_model
    if envoy is not None:
        if envoy._edits:
            raise BridgelensError(
                "This nnsight model carries edits, which act only in its own traces. Clear them, "
                "and write them as edges or in ctx.trace."
            )
        if not getattr(envoy, "dispatched", True):
            envoy.dispatch()
        module = envoy._module
    if (
        not isinstance(module, transformers.PreTrainedModel)
        or module.get_output_embeddings() is None
    ):
        raise BridgelensError(
            f"Cannot load a {type(source).__name__}. Give a hub name, a folder, or a causal "
            "language model from transformers (AutoModelForCausalLM), nnsight or TransformerLens."
        )
    tokenizer = getattr(source, "tokenizer", None) if tokenizer is None else tokenizer
    return _checked(
        module, tokenizer, module.name_or_path or type(module).__name__, None, bridge, envoy
    )


def _checked(
    module: Any,
    tokenizer: Any,
    name: str,
    revision: str | None,
    bridge: Any = None,
    envoy: Any = None,
) -> Model:
    root: nn.Module = module if bridge is None else bridge
    try:
        with evaluating(root), without_user_hooks(root):
            ids = sample_ids(module)
            driver: Driver = NativeDriver(module, ids) if bridge is None else BridgeDriver(bridge)
            model = Model(driver, tokenizer, name, revision, envoy)
            self_check(model, ids)
            model.usage = Usage()
    except torch.OutOfMemoryError:
        raise
    except (
        BridgelensError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        reason = error if isinstance(error, BridgelensError) else f"its self-check raised {error!r}"
        raise BridgelensError(
            f"bridgelens cannot run {name} exactly: {reason}. Use a supported family, such as "
            "Llama, Qwen, Mistral, Gemma, Phi-3, GPT-2, GPT-NeoX, OLMo 2 or gpt-oss."
        ) from error
    return model


def _fetch(loader: Any, name: str, **options: Any) -> Any:
    logging = transformers.utils.logging
    quiet = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if quiet:
        logging.disable_progress_bar()
    try:
        return loader(name, trust_remote_code=False, **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The hub, JSON, safetensors and tokenizers each raise their own.
        cause = str(error).strip().partition("\n")[0]
        raise BridgelensError(
            f"Cannot load {name!r}. Give a model's hub name, such as "
            f"HuggingFaceTB/SmolLM2-360M-Instruct, or a folder with its config and safetensors "
            f"weights, and check any revision and the network. The cause: {cause}"
        ) from error
    finally:
        if quiet:
            logging.enable_progress_bar()


def _commit(name: str, revision: str | None, **_: object) -> str:
    """The commit that a hub model's revision stands for, so that all its files come from one."""
    return Path(cached_file(name, "config.json", revision=revision)).parent.name


def _may_have_tokenizer(name: str) -> bool:
    folder = Path(name)
    return not folder.is_dir() or any([*folder.glob("tokenizer*"), *folder.glob("vocab*")])


def _device(device: str | torch.device | None) -> str:
    if device is None:
        return "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    if device != "auto":
        try:
            torch.zeros(1, device=device).item()
        except (AssertionError, ImportError, RuntimeError, TypeError):
            raise BridgelensError(
                f"The device {device!r} is not available. Use 'cpu', 'cuda', 'mps' or 'auto', or "
                "leave it out."
            ) from None
    return str(device)


def _dtype(dtype: str | torch.dtype | None, device: str) -> torch.dtype:
    if dtype is None:
        return torch.bfloat16 if _bfloat16_is_fast(device) else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise BridgelensError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}.")
    return _DTYPES[name]


def _bfloat16_is_fast(device: str) -> bool:
    if device.startswith("cuda") or (device == "auto" and torch.cuda.is_available()):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return device != "mps" and any(features.get(name) for name in ("amx_bf16", "avx512_bf16"))
