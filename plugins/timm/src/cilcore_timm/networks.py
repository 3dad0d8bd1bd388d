"""Resolves a model name to an architecture and its config, and builds the network."""

import json
from pathlib import Path
from typing import Any

import timm
import timm.models

from cilcore import InputError
from cilcore.errors import format_suggestion
from cilcore_timm.hub import fetch_repository_file


def check_model_name(name: str) -> None:
    """Raise ValueError unless `name` is in timm's registry or has a source, such as `hf-hub:`."""
    if timm.models.parse_model_name(name)[0]:
        return
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        raise ValueError(
            f"timm has no model {architecture!r}; {format_suggestion(name, timm.list_models())}"
        )
    tagged_names = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in tagged_names:
        raise ValueError(
            f"{architecture} has no weights tagged {tag!r}; {format_suggestion(name, tagged_names)}"
        )


def resolve_model_config(name: str, stored: str | None) -> str | None:
    """Return the JSON that rebuilds an `hf-hub:` or `local-dir:` model without its repository.

    Args:
        name: The model's name. A name in timm's registry needs no config, and gives None.
        stored: An earlier result. It is returned if it belongs to `name`.

    Raises:
        InputError: If the repository's config.json is unavailable or is not timm's.
    """
    source, location = timm.models.parse_model_name(name)
    if not source:
        return None
    try:
        if not stored or json.loads(stored)["name"] != name:
            stored = json.dumps({"name": name, **_read_model_config(source, location)})
        architecture = json.loads(stored)["architecture"]
        if architecture not in timm.list_models():
            raise InputError(f"{name} needs {architecture!r}, which timm {timm.__version__} lacks")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{name} has no config.json that timm {timm.__version__} can read "
            f"({type(error).__name__}: {error})"
        ) from error
    return stored


def _read_model_config(source: str, location: str) -> dict[str, Any]:
    file = Path(location, "config.json")
    origin: dict[str, Any] = {"file": location}
    if source == "hf-hub":
        remedy = "For a downloaded repository, set backbone.model to local-dir:DIRECTORY"
        file = fetch_repository_file(location, [file.name], remedy)
        filename = json.loads(file.read_bytes()).get("pretrained_cfg", {}).get("hf_hub_filename")
        origin = {"hf_hub_id": location, "hf_hub_filename": filename}
    arguments = timm.models.resolve_model_input_args(f"local-dir:{file.parent}")
    omitted_keys = ("file", "source", "label_names", "label_descriptions")
    config = {
        key: value for key, value in arguments["pretrained_cfg"].items() if key not in omitted_keys
    }
    return {
        "architecture": arguments["model_name"],
        "model_args": arguments.get("pretrained_model_args", {}),
        "pretrained_cfg": config | origin,
    }


def get_architecture(name: str, model_config: str | None) -> str:
    """Return the name under which timm registers the model's architecture."""
    return str(json.loads(model_config)["architecture"]) if model_config else name.partition(".")[0]


def create_network(name: str, model_config: str | None, image_size: int, **overrides: Any) -> Any:
    """Build the network without its classifier, for RGB images. Nothing is downloaded.

    Args:
        name: The model's name.
        model_config: The result of `resolve_model_config`.
        image_size: The side length of the inputs.
        **overrides: Further arguments of `timm.create_model`.
    """
    arguments: dict[str, Any] = {}
    if model_config:
        stored = json.loads(model_config)
        name, config = stored["architecture"], stored["pretrained_cfg"]
        arguments = {**stored["model_args"], "in_chans": 3, "pretrained_cfg": config}
        arguments["pretrained_model_args"] = stored["model_args"]
    else:
        config = (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
    if config.get("fixed_input_size") or "img_size" in arguments:
        arguments["img_size"] = image_size
    # These come last, so that a stored config cannot make timm read a file or a URL.
    arguments |= {"num_classes": 0, "pretrained": False, "checkpoint_path": None}
    return timm.create_model(name, **arguments | overrides)
