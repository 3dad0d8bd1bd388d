"""Discovers the installed plugins, and imports a component when a recipe selects it."""

import importlib.metadata
import pkgutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click
import pluggy

from cilcore.components import hookspecs
from cilcore.components.hookspecs import Kind, Registration
from cilcore.errors import InputError, format_suggestion
from cilcore.events import Event, Note

if TYPE_CHECKING:
    from cilcore.components.data_interfaces import Reader


@attrs.frozen
class RegistryEntry:
    """A registration, and the plugin that provides it.

    Attributes:
        registration: The component's declaration.
        plugin: The name of the plugin's entry point.
        package: The distribution that installed the plugin, or "" for an `extra` plugin.
    """

    registration: Registration
    plugin: str
    package: str

    @property
    def origin(self) -> str:
        """The plugin and its distribution, formatted for a message."""
        return _format_origin(self.plugin, self.package)

    def load(self) -> type:
        """Import and return the component's class.

        Raises:
            InputError: The import fails.
        """
        target = self.registration.target
        try:
            loaded: type = pkgutil.resolve_name(target) if isinstance(target, str) else target
        except Exception as error:
            raise InputError(
                f"{self.origin} cannot load {self.registration.name!r}: {error!r}"
            ) from error
        return loaded


class Registry:
    """The components, recipes and commands of the installed plugins and of any `extra` ones.

    Plugins are discovered through the "cilcore" entry point group. An installed plugin that fails
    to load is recorded in `broken`, and does not affect the others.

    Args:
        extra: Additional plugins, each an object that implements hooks or a single Registration.

    Attributes:
        entries: The registered components.
        recipes: The files of the shipped recipes, by name.
        commands: The commands that plugins add, by name.
        plugins: The names of the plugins that loaded.
        broken: An error message for each plugin that failed to load, by plugin name.

    Raises:
        InputError: An `extra` plugin requires another interface version, or reuses the name of a
            recipe or command.
    """

    def __init__(self, extra: Iterable[object] = ()) -> None:
        self.entries: list[RegistryEntry] = []
        self.recipes: dict[str, Path] = {}
        self.commands: dict[str, click.Command] = {}
        self.plugins: set[str] = set()
        self.broken: dict[str, str] = {}
        self._manager = pluggy.PluginManager("cilcore")
        self._manager.add_hookspecs(hookspecs)
        # Plugins are loaded individually, since pluggy's loader stops at the first failed import.
        # A plugin installed both alone and in the all-in-one has a duplicate entry point.
        entry_points = importlib.metadata.entry_points(group="cilcore")
        packages = {
            (point.name, point.value): point.dist.name if point.dist else ""
            for point in entry_points
        }
        # The first plugin to register a recipe or command name keeps it, so cilcore's load first.
        for name, target in sorted(
            packages, key=lambda point: (packages[point] != "cilcore", point)
        ):
            package = packages[name, target]
            try:
                self._register_plugin(name, package, pkgutil.resolve_name(target))
            except InputError as error:
                self.broken[name] = str(error)
            except Exception as error:
                self.broken[name] = f"{_format_origin(name, package)} failed to load: {error!r}"
        for plugin in extra:
            if isinstance(plugin, Registration):
                self.entries.append(RegistryEntry(plugin, plugin.name, ""))
            else:
                self._register_plugin(
                    getattr(plugin, "__name__", type(plugin).__name__), "", plugin
                )

    def _register_plugin(self, name: str, package: str, plugin: object) -> None:
        """Register a plugin's components, recipes and commands: all of them or none."""
        origin, other_plugins = _format_origin(name, package), self._manager.get_plugins()
        required_version = getattr(plugin, "CILCORE_INTERFACES", hookspecs.INTERFACE_VERSION)
        if required_version != hookspecs.INTERFACE_VERSION:
            raise InputError(
                f"{origin} needs version {required_version} of the interfaces, and this cilcore "
                f"has version {hookspecs.INTERFACE_VERSION}; upgrade whichever is older"
            )

        def call_hook(hook_name: str) -> list[Any]:
            return list(self._manager.subset_hook_caller(f"cilcore_{hook_name}", other_plugins)())

        try:
            self._manager.register(plugin, f"{name}-{len(other_plugins)}")
            entries = [
                RegistryEntry(registration, name, package)
                for result in call_hook("components")
                for registration in result
            ]
            recipes = {key: file for result in call_hook("recipes") for key, file in result.items()}
            commands = {
                command.name: command for result in call_hook("commands") for command in result
            }
            _check_name_conflicts(origin, "recipe", recipes, self.recipes)
            _check_name_conflicts(origin, "command", commands, self.commands)
        except Exception:
            if self._manager.is_registered(plugin):
                self._manager.unregister(plugin)
            raise
        self.entries += entries
        self.recipes |= recipes
        self.commands |= commands
        self.plugins.add(name)

    def list_name_conflicts(self) -> list[str]:
        """Return a message for each name that several components of one kind register."""
        messages: dict[str, None] = {}
        for entry in self.entries:
            try:
                self.find(entry.registration.kind, entry.registration.name)
            except InputError as error:
                messages[str(error)] = None
        return list(messages)

    def list_entries(self, kind: Kind) -> list[RegistryEntry]:
        """Return the entries of `kind`, sorted by name."""
        entries = [entry for entry in self.entries if entry.registration.kind == kind]
        return sorted(entries, key=lambda entry: entry.registration.name)

    def find(self, kind: Kind, name: str) -> RegistryEntry:
        """Return the entry for the component of `kind` that is registered as `name`.

        Raises:
            InputError: No component matches, or more than one does.
        """
        entries = self.list_entries(kind)
        matches = [entry for entry in entries if entry.registration.name == name]
        if not matches:
            names = [entry.registration.name for entry in entries]
            raise InputError(
                f"no installed {kind} is named {name!r}; {format_suggestion(name, names)}"
            )
        if len(matches) > 1:
            origins = " and ".join(entry.origin for entry in matches)
            raise InputError(f"{origins} both register the {kind} {name!r}; uninstall one")
        return matches[0]

    def readers(self) -> "dict[str, type[Reader]]":
        """Import and return the Reader classes by name, in descending order of `specificity`.

        A data source that fails to import is skipped, with a Note.
        """
        from cilcore.components.data_interfaces import Reader

        readers = {}
        for entry in self.list_entries("data"):
            try:
                if issubclass(cls := entry.load(), Reader):
                    readers[entry.registration.name] = cls
            except InputError as error:
                self.emit(Note(str(error)))
        return dict(sorted(readers.items(), key=lambda item: -item[1].specificity))

    def emit(self, event: Event) -> None:
        """Send `event` to every plugin that implements `cilcore_event`."""
        self._manager.hook.cilcore_event(event=event)


def _format_origin(plugin: str, package: str) -> str:
    return f"the plugin {plugin!r}" + f" (of the package {package})" * bool(package)


def _check_name_conflicts(
    origin: str, category: str, new: Mapping[str, object], registered: Mapping[str, object]
) -> None:
    if conflicts := sorted(name for name in new if registered.get(name, new[name]) != new[name]):
        raise InputError(
            f"{origin} is skipped: the {category} name {conflicts[0]!r} is already registered"
        )


def format_install_hint(plugins: Iterable[str]) -> str:
    """Return the installation instructions for the missing `plugins`."""
    names = sorted(plugins)
    packages = ", ".join(f"cilcore-{name}" for name in names)
    directories = " ".join(f"./plugins/{name}" for name in names)
    return f"install {packages} (if part of cilcore, from its checkout: pip install {directories})"
