"""Reads images and labels that are listed in CSV, JSON or text files."""

import posixpath
from collections.abc import Mapping, Sequence
from pathlib import Path

import attrs

from cilcore import Catalog, InputError, Reader, option
from cilcore.builtin.lists.class_names import find_class_names, is_class_names_file
from cilcore.builtin.lists.discovery import LIST_SUFFIXES, ListDirectory
from cilcore.builtin.lists.entries import Entry, ImageList, NotAListError
from cilcore.builtin.lists.merging import make_samples, merge_entries
from cilcore.builtin.lists.records import CSV_SUFFIXES
from cilcore.errors import format_truncated_list
from cilcore.layouts import report_unused_files


class CsvList(Reader):
    """Lists with the columns `path` and `label`, and optionally `split` and `group`.

    Give one file, or a directory to read all the lists in it. Also reads `path label` text files,
    Hugging Face's metadata, Roboflow's one-hot CSV, Label Studio's exports and CUB-200's files.
    """

    @attrs.frozen(kw_only=True)
    class Options(Reader.Options):
        path_column: str | None = option(None, "The name of the path column. Default: detected.")
        label_column: str | None = option(None, "The name of the label column. Default: detected.")

    specificity = 5
    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._file = self.root if self.root.is_file() else None
        self.root = self.root.parent if self._file else self.root

    @classmethod
    def recognises(cls, path: Path) -> bool:
        if not path.is_dir():
            suffix = path.suffix.lower()
            return suffix in CSV_SUFFIXES or (suffix in LIST_SUFFIXES and _is_list(path))
        directory = ListDirectory(path)
        if directory.has_lists():
            return True
        # If the directories give no labels, a table must, and reading it will say why it cannot.
        return bool(directory.errors and directory.images) and not directory.directory_samples

    def scan(self) -> Catalog:
        directory = ListDirectory(self.root, self.options.path_column, self.options.label_column)
        lists = [directory.read_list(self._file)] if self._file else list(directory.find_lists())
        if not lists:
            raise next(
                iter(directory.errors), InputError(f"no file in {self.root} lists its images")
            )
        scan_log = directory.scan_log
        used = {
            file for image_list in lists for file in (image_list.file, *image_list.companion_files)
        }
        others = [file for name in directory.other_files if (file := self.root / name) not in used]
        entries = merge_entries(lists, directory)
        entries, name_files = _apply_class_names(entries, lists, others)
        samples = make_samples(entries, directory, use_unlisted=not self._file)

        handled_names = entries.keys() | {sample.id for sample in samples}
        for name in sorted(set(directory.images) - handled_names):
            scan_log.add("images left out, as no row labels them", name)
        unused = [f.relative_to(self.root).as_posix() for f in others if f not in name_files]
        report_unused_files([name for name in unused if name not in handled_names], scan_log)
        notes = [
            *dict.fromkeys(note for image_list in lists for note in image_list.notes),
            *scan_log.notes(),
        ]
        if columns := list(
            dict.fromkeys(c for image_list in lists for c in image_list.unused_columns)
        ):
            notes.append(
                "columns left out, as they are not the path, label, split or a group: "
                f"{len(columns)} ({format_truncated_list(columns, 40)})"
            )
        return Catalog(samples, (), notes, scan_log.unreadable)


def _is_list(file: Path) -> bool:
    try:
        ListDirectory(file.parent).read_list(file)
    except InputError as error:
        return not isinstance(error, NotAListError)
    return True


def _apply_class_names(
    entries: dict[str, Entry], lists: Sequence[ImageList], other_files: Sequence[Path]
) -> tuple[dict[str, Entry], list[Path]]:
    """Replace numeric labels with class names. Also return the files that gave the names."""
    labels = {label for entry in entries.values() for label in entry.labels}
    if not labels or not all(label.isdecimal() for label in labels):
        return entries, []
    # The labels of missing images also tell whether the numbering starts at 0.
    listed = {
        label for image_list in lists for entry in image_list.entries for label in entry.labels
    }
    indices = {int(label) for label in listed if label.isdecimal()}
    directories = {parent for image_list in lists for parent in image_list.file.parents}
    candidates = list(filter(is_class_names_file, other_files))
    nearby = [file for file in candidates if file.parent in directories]
    names, files = find_class_names(nearby or candidates, indices)
    if not names and not any(image_list.is_table for image_list in lists):
        names = _find_directory_names(entries)
    if names:
        entries = {
            image: attrs.evolve(entry, labels=[names[int(label)] for label in entry.labels])
            for image, entry in entries.items()
        }
    return entries, files


def _find_directory_names(entries: Mapping[str, Entry]) -> dict[int, str]:
    """Name each label after its images' directory, if labels and directories are one-to-one."""
    pairs = {
        (int(label), posixpath.basename(posixpath.dirname(image)))
        for image, entry in entries.items()
        for label in entry.labels
    }
    names = dict(pairs)
    return names if len(pairs) == len(names) == len(set(names.values()) - {""}) > 1 else {}
