"""Locates a model's published files, downloading those that are not cached."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from timm.models import _hub as timm_hub

from cilcore import InputError


def fetch_weights(name: str, config: Mapping[str, Any], weights_key: str) -> Path:
    """Return the checkpoint that timm would load for a model.

    Args:
        name: The model's name, for error messages.
        config: Its `pretrained_cfg`.
        weights_key: The recipe key that names a local file instead.

    Raises:
        InputError: If there is no checkpoint, or it cannot be downloaded.
    """
    remedy = f"Or name a local file with --set {weights_key}=FILE"
    filename = config.get("hf_hub_filename") or timm_hub.HF_WEIGHTS_NAME
    filenames = [*timm_hub._get_safe_alternatives(filename), filename]
    if repository := config.get("hf_hub_id"):
        return fetch_repository_file(repository, filenames, remedy)
    if url := config.get("url"):
        return _fetch_url(url, remedy)
    directory = config.get("file")
    for file in (Path(directory, filename) for filename in filenames if directory):
        if file.is_file():
            return file
    raise InputError(
        f"timm has no weights for {name}. Name a local file with --set {weights_key}=FILE"
    )


def fetch_repository_file(repository: str, filenames: Sequence[str], remedy: str) -> Path:
    """Return the first of `filenames` that is cached, or else the first that the Hub has.

    Args:
        repository: OWNER/NAME on the Hugging Face Hub, with an optional @REVISION.
        filenames: Equivalent files, in order of preference.
        remedy: A sentence that ends the error message.

    Raises:
        InputError: With the cause and advice, if none of the files can be obtained.
    """
    repository_id, _, revision = repository.partition("@")
    arguments: dict[str, Any] = {"repo_id": repository_id, "revision": revision or None}
    try:
        for filename in filenames:
            cached = huggingface_hub.try_to_load_from_cache(filename=filename, **arguments)
            if isinstance(cached, str):
                return Path(cached)
        for filename in filenames[:-1]:
            try:
                return Path(huggingface_hub.hf_hub_download(filename=filename, **arguments))
            except errors.EntryNotFoundError as error:
                if isinstance(error, errors.LocalEntryNotFoundError):  # The Hub is unreachable.
                    raise
        return Path(huggingface_hub.hf_hub_download(filename=filenames[-1], **arguments))
    except Exception as error:  # huggingface_hub's errors share no base class.
        advice = _format_advice(error, f"https://huggingface.co/{repository_id}")
        raise InputError(
            f"cannot download {' or '.join(filenames)} from {repository}: {advice}. {remedy}"
        ) from error


def _format_advice(error: Exception, url: str) -> str:
    login = "log in with `hf auth login` or set HF_TOKEN"
    match error:
        case errors.GatedRepoError():
            return f"the repository is gated. Accept its terms at {url}, then {login}"
        case errors.RepositoryNotFoundError():
            return f"the repository does not exist or is private. Check {url}; if private, {login}"
        case errors.RevisionNotFoundError():
            return f"the repository has no such revision. Check {url}"
        case errors.RemoteEntryNotFoundError():
            return f"the repository has no such file. Check that {url} contains a timm model"
        case errors.HFValidationError():
            return "that is not a repository name of the form OWNER/NAME"
    if huggingface_hub.is_offline_mode():
        return (
            "it is not in the Hugging Face cache, and offline mode is on. Unset HF_HUB_OFFLINE "
            f"(and TRANSFORMERS_OFFLINE), or download it from {url} on another machine"
        )
    cause = error.__cause__ or error
    return (
        f"{type(cause).__name__}: {str(cause).strip().partition('\n')[0].rstrip('.')}. "
        f"Check the connection and HF_TOKEN, or download it from {url} on another machine"
    )


def _fetch_url(url: str, remedy: str) -> Path:
    if huggingface_hub.is_offline_mode() and not timm_hub.check_cached_file(url):
        raise InputError(
            f"cannot download {url}: offline mode is on. Unset HF_HUB_OFFLINE. {remedy}"
        )
    try:
        return Path(timm_hub.download_cached_file(url))
    except (OSError, RuntimeError) as error:  # RuntimeError reports a checksum mismatch.
        raise InputError(f"cannot download {url}: {error}. Try again. {remedy}") from error
