"""The pluggy hooks that a plugin may implement.

This module does not import torch, so that listing plugins stays fast.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, get_args

import attrs
import click
import pluggy

from cilcore.events import Event

Kind = Literal["backbone", "head", "loss", "buffer", "solver", "stream", "data", "view"]
"""The kind of a component, which determines the interface that it implements."""
KINDS: tuple[Kind, ...] = get_args(Kind)

INTERFACE_VERSION = 1
"""The version of the plugin interfaces, incremented on a breaking change. A plugin may declare the
version that it requires as `CILCORE_INTERFACES`, in the module that implements its hooks."""

hookimpl = pluggy.HookimplMarker("cilcore")
"""The decorator that marks a function or method as the implementation of a hook."""
_hookspec = pluggy.HookspecMarker("cilcore")


@attrs.frozen
class Registration:
    """The declaration of a component, as `cilcore_components` returns it.

    Attributes:
        kind: The interface that the component implements.
        name: The value of `use` that selects it in a recipe, unique within its kind.
        target: The class, or "module:Class" to defer the import until the class is needed.
        summary: The one-line description that `cilcore list` prints.
    """

    kind: Kind
    name: str
    target: str | type
    summary: str


@_hookspec
def cilcore_components() -> Iterable[Registration]:
    """Return a Registration for each component that this plugin provides."""
    raise NotImplementedError


@_hookspec
def cilcore_recipes() -> Mapping[str, Path]:
    """Return the recipe files that this plugin ships, by the name that `cilcore run` takes."""
    raise NotImplementedError


@_hookspec
def cilcore_commands() -> Iterable[click.Command]:
    """Return the click commands that this plugin adds to the command line.

    This hook runs whenever plugins are loaded, so defer slow imports to the command's body.
    """
    raise NotImplementedError


@_hookspec
def cilcore_event(event: Event) -> None:
    """Handle an event, such as a note, a progress update or the end of a task.

    Args:
        event: An instance of one of the immutable classes in `cilcore.events`.
    """
