"""Lists and validates the samples of a data source, without decoding any image."""

from collections import Counter
from collections.abc import Callable, Sequence

import attrs

from cilcore.components.data_interfaces import DataSource, Reader
from cilcore.data.decoder import SKIP_UNREADABLE_HINT
from cilcore.data.groups import find_declared_links
from cilcore.data.labels import merge_label_spellings
from cilcore.errors import InputError, format_truncated_list
from cilcore.events import Emit
from cilcore.structures import Catalog, Sample


@attrs.frozen
class SourceScan:
    """The metadata of a data source.

    Attributes:
        catalog: The result of `DataSource.scan`, unchanged.
        samples: The catalog's samples, sorted by id, with label spellings merged.
        declared_links: Sets of image names that the data or `data.groups` puts in one group.
    """

    catalog: Catalog
    samples: Sequence[Sample]
    declared_links: Sequence[Sequence[str]]


def scan_source(reader: DataSource, emit: Emit, emit_note: Callable[[str], None]) -> SourceScan:
    """List the samples of `reader`, normalize their labels, and read the declared groups.

    Args:
        reader: The data source.
        emit: Receives the notes about the `data.groups` file.
        emit_note: Receives the text of each note about the source.

    Raises:
        InputError: The source is empty, has duplicate ids or ambiguous labels, or has an
            unreadable file and `data.skip_unreadable` is false.
    """
    catalog, options = reader.scan(), reader.options
    if catalog.unreadable and not options.skip_unreadable:
        raise InputError(f"{next(iter(catalog.unreadable.values()))}. {SKIP_UNREADABLE_HINT}")
    if not catalog.samples and not catalog.unreadable:
        location = getattr(options, "path", "the data")
        raise InputError("; ".join([f"found no labelled sample in {location}", *catalog.notes]))
    for text in catalog.notes:
        emit_note(text)
    for label, ids in catalog.strays.items():
        listing = format_truncated_list(ids)
        emit_note(f"excluded samples with the stray label {label!r}: {len(ids)} ({listing})")
    id_counts = Counter(sample.id for sample in catalog.samples)
    if duplicate_ids := [id_ for id_, count in id_counts.items() if count > 1]:
        raise InputError(f"duplicate sample ids: {format_truncated_list(duplicate_ids)}")
    samples = sorted(catalog.samples, key=lambda sample: sample.id)
    samples = merge_label_spellings(samples, options.spellings, emit_note)
    root = reader.root if isinstance(reader, Reader) else None
    return SourceScan(catalog, samples, find_declared_links(samples, options.groups, root, emit))
