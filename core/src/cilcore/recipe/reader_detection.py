"""Detects the reader when a layer of a recipe sets `data.path` without `data.use`."""

from pathlib import Path

import attrs

from cilcore.components.data_interfaces import DataSource
from cilcore.components.options import Table, resolve_recipe_path
from cilcore.components.registry import Registry


def resolve_reader(layer: Table, inherited: Table, registry: Registry) -> Table:
    """Return the inherited `[data]` table, with `use` updated for the paths that `layer` sets.

    If the reader changes, the previous reader's own options are dropped.

    Args:
        layer: The `[data]` table of the layer that is about to be merged.
        inherited: The merged `[data]` table of the earlier layers.
        registry: Provides the readers.
    """
    if isinstance(sources := layer.get("sources"), dict):
        inherited_sources = inherited.get("sources")
        resolved = dict(inherited_sources) if isinstance(inherited_sources, dict) else {}
        for name, source in sources.items():
            if isinstance(source, dict) and isinstance(resolved.setdefault(name, {}), dict):
                resolved[name] = resolve_reader(source, resolved[name], registry)
        return {**_select_shared_keys(inherited), "sources": resolved}
    if "use" in layer:
        return _select_shared_keys(inherited) if "sources" in inherited else inherited
    if isinstance(layer.get("path"), str):
        return _detect_reader(inherited, resolve_recipe_path(layer["path"]), registry)
    return inherited


def _detect_reader(inherited: Table, path: Path, registry: Registry) -> Table:
    """Select a reader for `path`, preferring the inherited one. If none matches, drop `use`."""
    readers = registry.readers() if path.exists() else {}
    current_reader = readers.get(str(inherited.get("use")))
    if current_reader and current_reader.recognises(path):
        return inherited
    for name, reader in readers.items():
        if reader.recognises(path):
            return {**_select_shared_keys(inherited), "use": name}
    return _select_shared_keys(inherited)


def _select_shared_keys(table: Table) -> Table:
    """Return the keys that do not depend on the reader: `DataSource.Options` and `view`."""
    shared_keys = {*attrs.fields_dict(DataSource.Options), "view"}
    return {key: value for key, value in table.items() if key in shared_keys}


def explain_missing_reader(path: Path, registry: Registry) -> str:
    """Return a message that explains why no reader was detected for `path`."""
    if not path.exists():
        return f"{path} does not exist"
    summaries = [registry.find("data", name).registration.summary for name in registry.readers()]
    return f"no installed reader recognises {path}. Supported formats: {'; '.join(summaries)}"
