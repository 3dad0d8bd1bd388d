import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cilcore
from cilcore.builtin.folders import Folders
from cilcore.builtin.square import Square
from cilcore.data.dataset import Dataset
from cilcore.data.disk_cache import DiskCache, make_cache_key
from cilcore.events import ignore
from support import (
    are_tensors_equal,
    generate_pattern,
    read_saved_tensors,
    run_tiny_recipe,
    save_image,
    write_class_directories,
)


@pytest.fixture
def decoded_names(monkeypatch):
    write_class_directories("data", dict.fromkeys("abc", 6))
    names, read = [], Folders.read
    monkeypatch.setattr(Folders, "read", lambda self, name: names.append(name) or read(self, name))
    return names


def train_and_read_tensors(**overrides):
    return read_saved_tensors(run_tiny_recipe("aga", "data", calibrate=False, **overrides).folder)


def list_cache_entries():
    return [path for path in Path(os.environ["CILCORE_CACHE"]).rglob("*") if path.is_file()]


def test_cached_run_decodes_one_image(decoded_names):
    first = train_and_read_tensors()
    assert len(decoded_names) == 18
    assert are_tensors_equal(train_and_read_tensors(), first)
    assert len(decoded_names) == 19


def test_cache_keys_do_not_depend_on_request_order(decoded_names):
    overrides = {"data.copies": "off", "view.size": 32}
    recipe = cilcore.load_recipe("aga", data="data", overrides=overrides)
    for step in (1, -1):
        decoded_names.clear()
        dataset = Dataset(recipe.sources, ignore)
        for sample in dataset.sources[""].samples[::step]:
            dataset.load_examples([sample])
        assert len(decoded_names) == (18 if step == 1 else 1)


def test_unreadable_first_image_does_not_disable_cache(decoded_names):
    Path("data/a/0.png").write_text("not an image")
    train_and_read_tensors(data__skip_unreadable=True)
    assert len(list_cache_entries()) == 17


@pytest.mark.parametrize("change", ["image", "option", "code", "corruption"])
def test_stale_or_corrupt_entry_is_ignored(decoded_names, monkeypatch, change):
    before, view = train_and_read_tensors(), {}
    if change == "image":
        status = os.stat("data/b/3.png")
        save_image("data/b/3.png", generate_pattern("z", 0))
        os.utime("data/b/3.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "option":
        view = {"view__window": 20}
    elif change == "code":
        monkeypatch.setattr(Square, "prepare", lambda self, picture, box: 255 - picture)
    else:
        for file in list_cache_entries():
            file.write_bytes(file.read_bytes()[:-50] + bytes(50))
    cached = train_and_read_tensors(**view)
    assert are_tensors_equal(cached, before) == (change == "corruption")
    monkeypatch.setenv("CILCORE_CACHE_GB", "0")
    assert are_tensors_equal(cached, train_and_read_tensors(**view))


def test_spilling_and_cache_overflow_give_same_model(decoded_names, monkeypatch):
    in_memory = train_and_read_tensors()
    monkeypatch.setattr("cilcore.data.tensor_store.MAX_MEMORY_BYTES", 5000)
    monkeypatch.setenv("CILCORE_CACHE", "small")
    monkeypatch.setenv("CILCORE_CACHE_GB", "2e-5")
    for _ in range(2):
        assert are_tensors_equal(train_and_read_tensors(), in_memory)
    assert 0 < sum(file.stat().st_size for file in list_cache_entries()) <= 20_000


def test_unwritable_cache_is_disabled(decoded_names, monkeypatch):
    Path("a file").touch()
    monkeypatch.setenv("CILCORE_CACHE", "a file/cache")
    assert train_and_read_tensors()


def test_trim_evicts_least_recently_used(monkeypatch):
    monkeypatch.setenv("CILCORE_CACHE_GB", "4.5e-6")
    for age, name in enumerate("abc"):
        DiskCache().put(make_cache_key(name), bytes(1000))
        os.utime(
            next(file for file in list_cache_entries() if file.name == make_cache_key(name)),
            (age, age),
        )
    cache = DiskCache()
    cache.get(make_cache_key("a"))
    DiskCache().put(make_cache_key("d"), bytes(1000))
    DiskCache().put(make_cache_key("e"), bytes(1000))
    assert [name for name in "abcde" if cache.get(make_cache_key(name))] == list("acde")
    assert sum(file.stat().st_size for file in list_cache_entries()) <= 4500


def test_concurrent_caches_return_only_valid_entries(monkeypatch):
    monkeypatch.setenv("CILCORE_CACHE_GB", "2e-4")

    def count_hits(start):
        hits = 0
        for step in range(200):
            cache, number = DiskCache(), (start + step) % 30
            cache.put(make_cache_key(number), content := bytes([number]) * 10_000)
            cache.trim()
            actual = cache.get(make_cache_key(number))
            assert actual in (None, content)
            hits += actual is not None
        return hits

    with ThreadPoolExecutor(3) as pool:
        assert min(pool.map(count_hits, [0, 1, 15])) > 100
    assert sum(file.stat().st_size for file in list_cache_entries()) <= 200_000
