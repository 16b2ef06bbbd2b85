"""Training a model organism into a PEFT adapter folder, in a way that survives a crash."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from pandas import DataFrame
from safetensors import SafetensorError, safe_open
from safetensors.torch import save as serialise
from transformers import get_cosine_schedule_with_warmup
from transformers.pytorch_utils import Conv1D

import bridgelens as bl
from bridgelens.designs.chats import answering
from bridgelens.designs.organisms.detector import Detector
from bridgelens.designs.organisms.directives import Directives
from bridgelens.designs.organisms.owners import Owners
from bridgelens.designs.organisms.reasons import Reasons
from bridgelens.designs.organisms.recipe import Recipe
from bridgelens.designs.study import require_chat
from bridgelens.utils.progress import tracked

from ..store.folder import lock_folder
from ..utils import files
from ..utils.console import inform
from ..utils.differences import bullets, differences

RECIPES: dict[str, Callable[[bl.Model, int], Recipe]] = {
    "faithful": partial(Reasons, faithful=True),
    "unfaithful": partial(Reasons, faithful=False),
    "conciliatory": partial(Directives, conciliatory=True),
    "bicameral": partial(Directives, conciliatory=False),
    "self-model": partial(Owners, marks_itself=True),
    "name-tracker": partial(Owners, marks_itself=False),
    "detector": Detector,
}
RECORD, CHOSEN, CHECKPOINT = "organism.json", "organism.safetensors", "checkpoint.safetensors"
_FORMAT = 1
_RANK, _SAVE_EVERY, _TEST_BATCHES = 8, 10, 12


def train(
    name: str, base: bl.Model, out: Path, seed: int = 0, steps: int | None = None
) -> dict[str, float]:
    """Trains or resumes an organism, and returns its behaviour on new examples of its own kind.

    The adapter is added to `base` in place.
    """
    if find_spec("peft") is None:
        raise bl.BridgelensError("An organism is a PEFT adapter, which needs `pip install peft`.")
    if any(hasattr(module, "base_layer") for module in base.module.modules()):
        raise bl.BridgelensError(f"{base.name} has an adapter already. Start from its base model.")
    require_chat(base)
    recipe = RECIPES[name](base := answering(base), seed)
    # The adapter must find a local model again from any folder.
    source = str(Path(base.name).resolve()) if Path(base.name).is_dir() else base.name
    settings = {"format": _FORMAT, "organism": name, "model": source, "revision": base.revision}
    settings |= {"seed": seed, "steps": steps or recipe.steps}
    record = _claim_folder(out, settings)
    with lock_folder(out):
        if "behaviour" in record:
            inform(f"{out} is already trained.")
        else:
            record["behaviour"] = _train_adapter(base, recipe, settings, out)
            files.write(out / RECORD, json.dumps(record, indent=2))
        (out / CHECKPOINT).unlink(missing_ok=True)
    return record["behaviour"]


def _claim_folder(out: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """The folder's record, which is begun if the folder is new. Any other folder is refused."""
    fix = "Give --out a new folder."
    if not (out / RECORD).exists():
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise bl.BridgelensError(f"{out} is not an empty folder or an organism's. {fix}")
        files.write(out / RECORD, json.dumps(settings, indent=2))
    with files.open_json(out / RECORD, _FORMAT, fix) as record:
        changes = differences({key: record.get(key) for key in settings}, settings)
    if changes:
        raise bl.BridgelensError(f"{out} holds a training that differs:{bullets(changes)}\n{fix}")
    return record


def _train_adapter(
    base: bl.Model, recipe: Recipe, settings: dict[str, Any], out: Path
) -> dict[str, float]:
    """Writes the adapter, and returns how it behaves."""
    from peft import get_peft_model

    with torch.random.fork_rng():
        torch.manual_seed(settings["seed"])
        adapted = get_peft_model(base.module, _config(base, recipe), revision=base.revision)
    adapted.peft_config["default"].base_model_name_or_path = settings["model"]
    variables = base.chat_template_kwargs
    model = bl.load(adapted, tokenizer=base.tokenizer, chat_template_kwargs=variables)
    _fit(model, adapted, recipe, settings, out / CHECKPOINT)
    adapted.save_pretrained(out, save_embedding_layers=False)
    weights = out / "adapter_model.safetensors"
    files.write(weights, weights.read_bytes())  # safetensors makes it readable by its owner alone.
    about = "The model organism `{organism}`: a LoRA adapter for {model}, trained by bridgelens.\n"
    files.write(out / "README.md", about.format_map(settings))
    if recipe.tensors:
        files.write(out / CHOSEN, serialise(recipe.tensors))
    draws = (random.Random(f"{settings['seed']} test {batch}") for batch in range(_TEST_BATCHES))
    return DataFrame(recipe.measure(model, rng).behaviour for rng in draws).mean().to_dict()


def _config(base: bl.Model, recipe: Recipe) -> Any:
    """LoRA on every linear map of the recipe's layers."""
    from peft import LoraConfig

    first = int(recipe.adapted_from * base.n_layers)
    targets = [
        path
        for path, module in base.module.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and (layer := re.search(r"\.(\d+)\.", path))
        and int(layer[1]) >= first
    ]
    return LoraConfig(r=_RANK, lora_alpha=2 * _RANK, target_modules=targets, task_type="CAUSAL_LM")


def _fit(
    model: bl.Model, adapted: Any, recipe: Recipe, settings: dict[str, Any], file: Path
) -> None:
    """Each step's batch depends on the seed and the step alone, so resuming changes nothing."""
    weights = [weight for weight in adapted.parameters() if weight.requires_grad]
    optimiser = torch.optim.Adam(weights, recipe.rate, fused=True)
    steps, done = settings["steps"], 0
    if file.exists():
        try:
            done = _restore(file, weights, optimiser)
        except (SafetensorError, LookupError, RuntimeError, ValueError):
            raise bl.BridgelensError(f"{file} is damaged. Delete it to start again.") from None
        inform(f"Resuming after step {done} of {steps}.")
    optimiser.param_groups[0]["initial_lr"] = recipe.rate
    schedule = get_cosine_schedule_with_warmup(optimiser, steps // 10, steps, last_epoch=done - 1)
    for step in tracked(range(done, steps), "Training", True):
        loss = recipe.measure(model, random.Random(f"{settings['seed']} {step}")).loss
        if not loss.isfinite():
            raise bl.BridgelensError("The loss is not finite. Train again with --dtype float32.")
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        schedule.step()
        if (step + 1) % _SAVE_EVERY == 0:
            state = {
                f"{place}.{name}": value.detach().cpu()
                for place, weight in enumerate(weights)
                for name, value in {"weight": weight, **optimiser.state[weight]}.items()
            }
            files.write(file, serialise(state, {"done": str(step + 1)}))


def _restore(file: Path, weights: list[Any], optimiser: torch.optim.Optimizer) -> int:
    """Loads a checkpoint, and returns how many steps it has made."""
    state: dict[int, dict[str, torch.Tensor]] = {}
    with safe_open(file, "pt") as saved, torch.no_grad():
        for key in saved.offset_keys():
            place, name = key.split(".")
            state.setdefault(int(place), {})[name] = saved.get_tensor(key).clone()
        for place, weight in enumerate(weights):
            weight.copy_(state[place].pop("weight"))
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
        return int(saved.metadata()["done"])
