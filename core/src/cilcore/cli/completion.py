"""Shell completion of recipe names, component names and paths."""

from collections.abc import Iterable

import click
from click.shell_completion import CompletionItem

from cilcore.components.registry import Registry


class NameOrPath(click.types.StringParamType):
    """A string parameter that completes to `names`, or to a path if none of them matches."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = sorted(set(names))

    def shell_complete(
        self, ctx: click.Context, param: click.Parameter, incomplete: str
    ) -> list[CompletionItem]:
        matches = [CompletionItem(name) for name in self._names if name.startswith(incomplete)]
        return [CompletionItem(incomplete, type="file"), *matches]


def add_name_completion(command: click.Command, registry: Registry) -> None:
    """Add name and path completion to the string parameters of a core or plugin `command`."""
    component_names = [entry.registration.name for entry in registry.entries]
    for parameter in command.params:
        names = list(registry.recipes) if parameter.name in ("recipe", "recipes") else []
        if (command.name, parameter.name) == ("show", "name"):
            names = [*registry.recipes, *component_names]
        if parameter.type is click.STRING:
            parameter.type = NameOrPath(names)
