from cilcore.storage.task_record import TaskRecord

FORMAT_1_RECORD = {
    "epochs": [
        {"task": 1, "stage": 1, "epoch": 1, "loss": 0.5},
        {"task": 1, "stage": 1, "epoch": 2, "loss": 0.25, "accuracy_by_task": [50.0, None]},
    ],
    "shared": True,
    "memory": 1000,
    "seconds": [2.0, 0.5],
    "counts": [["a", "a", False, 3], ["a", "a", True, 1], ["b", "a", False, 2]],
    "features_shared": False,
}


def test_json_round_trip():
    assert TaskRecord.from_json(FORMAT_1_RECORD).to_json() == FORMAT_1_RECORD


def test_missing_keys_use_defaults():
    record = TaskRecord.from_json({"seconds": [2.0, 0]})
    assert (record.training_seconds, record.peak_memory_bytes) == (2.0, 0)
    assert not record.epochs
    assert not record.count_pairs()


def test_count_pairs_excludes_leaks():
    record = TaskRecord.from_json(FORMAT_1_RECORD)
    assert record.count_pairs() == {("a", "a"): 4, ("b", "a"): 2}
    assert record.count_pairs(with_leaks=False) == {("a", "a"): 3, ("b", "a"): 2}
