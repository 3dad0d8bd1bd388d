import shutil
from pathlib import Path

import pytest

import cilcore
from support import (
    PIXEL_CLASSIFIER,
    are_tensors_equal,
    generate_pattern,
    parametrize_methods,
    read_files,
    read_predictions,
    read_saved_tensors,
    run_cli_subprocess,
    run_tiny_recipe,
    train_tiny_model,
    write_class_directories,
)


@parametrize_methods
def test_deferred_last_task_matches_full_run(method):
    write_class_directories("data/train", dict.fromkeys("abcd", 5))
    write_class_directories("data/test", dict.fromkeys("abcd", 4), first=5)
    overrides = {"buffer__size": 6, "train__batch_size": 4}
    full_run = run_tiny_recipe(method, "data", stream__tasks=[2, 1, 1], **overrides)
    earlier = {"stream__class_order": list("abc"), "stream__tasks": [2, 1]}
    partial_run = run_tiny_recipe(method, "data", **earlier, **overrides)
    shutil.rmtree("data/train")

    process = run_cli_subprocess(
        "learn",
        partial_run.folder / "model",
        write_class_directories("later", {"d": 5}),
        "--device",
        "cpu",
    )
    assert process.returncode == 0, process.stderr
    assert are_tensors_equal(
        read_saved_tensors(partial_run.folder), read_saved_tensors(full_run.folder)
    )
    predictions = cilcore.load(partial_run.folder / "model", device="cpu").predict("data")
    expected = [(row["id"], row["prediction"]) for row in read_predictions(full_run.folder)]
    assert [(p.id, p.label) for p in predictions] == expected


@pytest.fixture
def model():
    return train_tiny_model("dilhyfs", stream__tasks=[3], **PIXEL_CLASSIFIER)


def read_class_counts(model_directory):
    learner = cilcore.load(model_directory).learner
    return dict(zip(learner.model.classes, learner.model.classifier.counts.tolist(), strict=True))


def test_in_place_learn_keeps_previous_model(cli, model):
    output = cli("learn", model, write_class_directories("new", {"d": 5, "a": 2}, first=20))
    assert read_class_counts(model) == {"a": 10, "b": 8, "c": 8, "d": 5}
    assert read_class_counts(model / "previous") == dict.fromkeys("abc", 8)
    assert "previous" in output.out
    cli("learn", model, write_class_directories("newer", {"e": 1}))
    assert list(read_class_counts(model / "previous")) == list("abcd")
    assert len(list(model.rglob("*.safetensors"))) == 2


def test_out_and_dry_run_leave_model_unchanged(cli, model):
    before, new = read_files(model), write_class_directories("new", {"d": 5, "e": 3, "f": 2})
    assert "Would learn" in cli("learn", model, new, "--dry-run", "--out", "dry").out
    cli("learn", model, new, "--classes", "f,d", "--out", "taught")
    assert read_files(model) == before
    assert not Path("dry").exists()
    assert list(read_class_counts("taught").items())[3:] == [("f", 2), ("d", 5)]
    assert "already exists" in cli("learn", model, new, "--out", "taught", status=2).err
    assert "no class 'g'" in cli("learn", model, new, "--classes", "g", status=2).err


def test_learned_samples_are_skipped_even_if_renamed(cli, model):
    before = read_files(model)
    assert "nothing new" in cli("learn", model, "known").out
    assert read_files(model) == before
    write_class_directories("new", {"a": 3}, first=6)
    Path("new/a/7.png").rename("new/a/another name.png")
    assert "Left out 2 samples" in cli("learn", model, "new").out
    assert read_class_counts(model)["a"] == 9


def test_relabeled_learned_samples_are_rejected(cli, model):
    shutil.copytree("known/train/a", "new/z")
    assert "already learned as 'a'" in cli("learn", model, "new", status=2).err
    assert (
        "as another class" in cli("learn", model, write_class_directories("new", {"z": 1}, 50)).err
    )
    assert read_class_counts(model) == {"a": 8, "b": 8, "c": 8, "z": 1}


@pytest.mark.parametrize("spelling", ["deep crack", "Deep_Crack", "DEEP-CRACK", "DeepCrack"])
def test_class_spelling_variant_is_rejected(cli, spelling):
    model_directory = train_tiny_model("dilhyfs", {"Deep Crack": 3, "Hole": 3}, **PIXEL_CLASSIFIER)
    output = cli("learn", model_directory, write_class_directories("new", {spelling: 2}), status=2)
    assert "If it means 'Deep Crack'" in output.err


def test_learn_uses_train_split_and_reports_accuracy_change(cli, model):
    write_class_directories("new/train", {"d": 5})
    write_class_directories("new/test", {"a": 3, "d": 1}, first=50)
    lines = cli("learn", model, "new", "--test", "new").out.splitlines()
    assert read_class_counts(model) == {"a": 8, "b": 8, "c": 8, "d": 5}
    assert ["d", "0.0", "100.0"] in [line.split() for line in lines]
    assert ["(all", "samples)", "75.0", "100.0"] in [line.split() for line in lines]


def test_learn_from_arrays_and_save(model):
    loaded = cilcore.load(model)
    summary = loaded.learn(
        {"d": [generate_pattern("d", n) for n in range(5)], "a": "known/train/a"}
    )
    assert summary == cilcore.Lesson(new_classes={"d": 5}, known_classes={}, already_learned=8)
    assert cilcore.load(model).classes == list("abc")
    assert cilcore.load(loaded.save("taught")).predict(generate_pattern("d", 9))[0].label == "d"


@parametrize_methods
def test_learn_existing_class_then_one_shot(method):
    loaded = cilcore.load(train_tiny_model(method), device="cpu")
    loaded.learn(write_class_directories("more", {"a": 2}, first=20))
    loaded.learn({"d": generate_pattern("d", 0)})
    reloaded = cilcore.load(loaded.save(), device="cpu")
    assert reloaded.classes == list("abcd")
    assert reloaded.predict("known/test") == loaded.predict("known/test")


def test_class_beyond_head_capacity_is_rejected(cli):
    model_directory = train_tiny_model("aga", align=None, head__capacity=3)
    output = cli(
        "learn", model_directory, write_class_directories("new", {"d": 3}), "--dry-run", status=2
    )
    assert "at most 3 classes" in output.err


def test_concurrent_save_conflict_is_rejected(model):
    first, second = cilcore.load(model), cilcore.load(model)
    first.learn({"d": generate_pattern("d", 0)})
    second.learn({"e": generate_pattern("e", 0)})
    first.save()
    with pytest.raises(cilcore.InputError, match="another process has changed"):
        second.save()
    assert cilcore.load(model).classes == list("abcd")
    assert cilcore.load(second.save("other")).classes == list("abce")
    with pytest.raises(cilcore.InputError, match="already holds another model"):
        first.save("other")


def test_mapping_class_names_are_normalized():
    model = cilcore.load(train_tiny_model("dilhyfs", **PIXEL_CLASSIFIER))
    summary = model.learn(
        {" e\u0301 ": [generate_pattern("x", 0)], "\xe9": [generate_pattern("x", 1)]}
    )
    assert summary.new_classes == {"\xe9": 2}
