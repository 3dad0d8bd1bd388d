"""Saves and loads models. A model is a directory with a JSON manifest and a safetensors file."""

import contextlib
import json
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import attrs
import filelock
import safetensors.torch
import torch

from cilcore.components.options import Table
from cilcore.components.registry import Registry
from cilcore.data.intensity.scale import IntensityScale
from cilcore.engine.feature_extractor import FeatureExtractor
from cilcore.engine.learner import Learner
from cilcore.engine.state_dict import collect_state_dict, restore_state_dict, serialize_tensors
from cilcore.errors import InputError, RecipeError
from cilcore.events import Emit
from cilcore.files import refuse_unless_free, sha256_of, write_atomically, write_json
from cilcore.recipe.parser import RecipeParser
from cilcore.structures import Example

FORMAT = 1
MANIFEST_FILE = "model.json"
PREVIOUS_DIRECTORY = "previous"


@attrs.frozen
class ModelOrigin:
    """The metadata that a saved model records about the run that trained it."""

    recipe: Table
    boxes: Mapping[str, bool]
    """For each data source, whether its samples were boxes."""
    intensity: Mapping[str, IntensityScale] = {}
    """For each data source, its intensity scale. Empty if the manifest records none."""


@attrs.frozen
class SavedModel:
    """The verified content of a model directory."""

    directory: Path
    manifest: Mapping[str, Any] = attrs.field(repr=False)
    serialized_tensors: bytes = attrs.field(repr=False)


def save_learner(
    learner: Learner,
    origin: ModelOrigin,
    directory: Path,
    *,
    replaces: str | None,
    keep_previous: bool,
) -> str:
    """Save a model atomically, and return its checksum.

    Args:
        learner: The learner to save.
        origin: The metadata of its run.
        directory: Must be absent or empty, or contain the model whose checksum is `replaces`.
        replaces: The expected checksum of the existing model. Comparing it prevents lost updates:
            of two concurrent writers, the second fails.
        keep_previous: Keep the replaced model in the subdirectory `previous`.

    Raises:
        InputError: `directory` contains other files or another model.
    """
    components = learner.stateful_parts()
    images = {f"memory.{index}": example.image for index, example in enumerate(learner.memory)}
    content = serialize_tensors(
        {**collect_state_dict(components), **images, **_pack_signatures(learner.signatures)}
    )
    manifest: Table = {
        "format": FORMAT,
        "tasks": learner.model.tasks,
        "recipe": origin.recipe,
        "boxes": origin.boxes,
        "intensity": {
            name: scale.to_table()
            for name, scale in origin.intensity.items()
            if not scale.is_legacy
        },
        "starting_weights": dict(learner.starting_weights),
        "state_versions": {name: component.state_version for name, component in components.items()},
        "tensors_sha256": sha256_of(content),
        "memory": [
            {"id": e.id, "label": e.label, "group": e.group, "digest": e.digest}
            for e in learner.memory
        ],
        "learned": {label: sorted(digests) for label, digests in learner.learned.items()},
    }
    checksum = manifest["checksum"] = _compute_checksum(manifest)
    if not (directory / MANIFEST_FILE).exists():
        _create_model_directory(directory, manifest, content)
        return checksum
    with filelock.FileLock(directory / ".lock"):
        old_manifest = _read_manifest(directory)
        if replaces is None:
            raise InputError(f"{directory} already holds another model; choose another directory")
        if old_manifest["checksum"] != replaces:
            raise InputError(
                f"another process has changed {directory} since it was opened, so nothing was "
                "saved; open it again and repeat the step"
            )
        write_atomically(_get_tensors_path(directory, manifest), content)
        if keep_previous and old_manifest["checksum"] != checksum:
            (directory / PREVIOUS_DIRECTORY).mkdir(exist_ok=True)
            old_path = _get_tensors_path(directory, old_manifest)
            write_atomically(directory / PREVIOUS_DIRECTORY / old_path.name, old_path.read_bytes())
            _commit_manifest(directory / PREVIOUS_DIRECTORY, old_manifest)
        _commit_manifest(directory, manifest)
    return checksum


def _pack_signatures(signatures: Collection[bytes]) -> dict[str, torch.Tensor]:
    if not signatures:
        return {}
    rows = torch.frombuffer(bytearray().join(sorted(signatures)), dtype=torch.uint8)
    return {"signatures": rows.view(len(signatures), -1)}


def _create_model_directory(directory: Path, manifest: Table, content: bytes) -> None:
    """Write a new model to a temporary directory, and rename that to `directory`."""
    directory = directory.resolve()
    refuse_unless_free(directory, "choose another directory")
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f".{directory.name}-", dir=directory.parent
    ) as temporary_directory:
        staging_directory = Path(temporary_directory, "model")
        staging_directory.mkdir()
        write_atomically(_get_tensors_path(staging_directory, manifest), content)
        _commit_manifest(staging_directory, manifest)
        try:
            with contextlib.suppress(FileNotFoundError):
                directory.rmdir()
            staging_directory.rename(directory)
        except OSError:
            refuse_unless_free(directory, "another process has just written it")
            raise


def _commit_manifest(directory: Path, manifest: Table) -> None:
    """Replace the manifest, which atomically switches the model, and delete stale files."""
    write_json(directory / MANIFEST_FILE, manifest)
    for file in [*directory.glob("tensors-*.safetensors"), *directory.glob(".*.partial")]:
        if file != _get_tensors_path(directory, manifest):
            file.unlink()


def load_learner(
    directory: Path, device: torch.device, registry: Registry
) -> tuple[Learner, ModelOrigin, str]:
    """Return a saved learner, its origin and its checksum. No code in `directory` is executed."""
    return restore_learner(read_saved_model(directory), device, registry, registry.emit)


def restore_learner(
    saved_model: SavedModel,
    device: torch.device,
    registry: Registry,
    emit: Emit,
    feature_extractor: FeatureExtractor | None = None,
) -> tuple[Learner, ModelOrigin, str]:
    """Build the learner of `saved_model`, and return it with its origin and checksum."""
    directory, manifest = saved_model.directory, saved_model.manifest
    try:
        method = RecipeParser(manifest["recipe"], registry, files_must_exist=False).parse_method()
    except RecipeError as error:
        raise InputError(f"cannot open the model in {directory}: {error}") from error
    learner = Learner(method, manifest["recipe"]["seed"], device, emit, feature_extractor)
    for classes in manifest["tasks"]:
        learner.add_task(classes)
    versions = manifest["state_versions"]
    tensors = safetensors.torch.load(saved_model.serialized_tensors)
    # A component that had no state when the model was saved keeps its initial state.
    components = {
        name: component for name, component in learner.stateful_parts().items() if name in versions
    }
    for name, component in components.items():
        if (saved_version := versions[name]) != component.state_version:
            raise InputError(
                f"the {name} in {directory} has state version {saved_version}, "
                f"and the installed plugin reads version {component.state_version}"
            )
    try:
        restore_state_dict(components, tensors)
    except RuntimeError as error:
        raise InputError(
            f"the tensors in {directory} do not match the model that its recipe builds: {error}"
        ) from error
    learner.starting_weights = manifest["starting_weights"]
    learner.learned = {label: set(digests) for label, digests in manifest["learned"].items()}
    learner.signatures = {row.numpy().tobytes() for row in tensors.get("signatures", ())}
    learner.memory = tuple(
        Example(image=tensors[f"memory.{index}"], **row)
        for index, row in enumerate(manifest["memory"])
    )
    tables = manifest.get("intensity", {})
    scales = {name: IntensityScale.from_table(table) for name, table in tables.items()}
    return learner, ModelOrigin(manifest["recipe"], manifest["boxes"], scales), manifest["checksum"]


def read_learned_digests(directory: Path) -> dict[str, set[str]]:
    """Return the digests of a saved model's training samples by class, without loading it."""
    return {label: set(digests) for label, digests in _read_manifest(directory)["learned"].items()}


def read_saved_model(directory: Path) -> SavedModel:
    """Read a model's files, and verify their checksums."""
    manifest = _read_manifest(directory)
    file = _get_tensors_path(directory, manifest)
    with contextlib.suppress(FileNotFoundError):
        if sha256_of(content := file.read_bytes()) == manifest["tensors_sha256"]:
            return SavedModel(directory, manifest, content)
    if _read_manifest(directory) != manifest:  # A concurrent writer replaced the model.
        return read_saved_model(directory)
    raise InputError(f"{file} is missing, truncated or altered")


def _read_manifest(directory: Path) -> Any:
    file = directory / MANIFEST_FILE
    if not file.is_file():
        nested = directory / "model"
        hint = f"; did you mean {nested}?" if (nested / MANIFEST_FILE).is_file() else ""
        raise InputError(f"{directory} is not a saved model, as it has no {MANIFEST_FILE}{hint}")
    try:
        manifest = json.loads(file.read_bytes())
        version = manifest["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is truncated or altered: {error}") from error
    if version != FORMAT:
        raise InputError(f"{directory} has format {version}, expected {FORMAT}; upgrade cilcore")
    if manifest.get("checksum") != _compute_checksum(manifest):
        raise InputError(f"{file} has been altered: it does not match its checksum")
    return manifest


def _compute_checksum(manifest: Table) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return sha256_of(json.dumps(content, sort_keys=True).encode())


def _get_tensors_path(directory: Path, manifest: Table) -> Path:
    # Parsing the digest as an integer prevents path traversal.
    digest_prefix = int(manifest["tensors_sha256"][:12], 16)
    return directory / f"tensors-{digest_prefix:012x}.safetensors"
