import tomllib
from pathlib import Path

import cilcore
from support import TINY, format_set_flags, read_results, write_class_directories, write_voc


def run_recipe(cli, recipe):
    return cli("run", recipe, *format_set_flags(TINY), "--out", "out")


def test_init_handles_bad_files_and_special_characters(cli):
    special_name = 'quote " and # hash'
    write_class_directories("my data", {"a": 25, special_name: 25, "c": 25, "oops": 1})
    Path("my data/a/broken.png").write_text("not an image")
    stdout = cli("init", "my data").out
    assert "Layout: folders" in stdout
    assert "76 samples of 4 classes, in 76 images and 76 groups" in stdout
    assert ["oops", "1", "excluded"] in [line.split() for line in stdout.splitlines()]
    assert "Next: cilcore run 'my data.toml'" in stdout
    text = Path("my data.toml").read_text()
    assert tomllib.loads(text)["data"]["path"] == "my data"
    run_recipe(cli, "my data.toml")
    assert read_results("out")["tasks"] == [["a", "c"], [special_name]]
    assert "already exists" in cli("init", "my data", status=2).err
    assert Path("my data.toml").read_text() == text


def test_final_recipe_trains_on_all_samples(cli):
    for first, split in enumerate(("train", "val", "test")):
        write_class_directories(f"data/{split}", dict.fromkeys("abc", 2), 2 * first)
    Path("recipes").mkdir()
    cli("init", "data", "--final", "--out", "recipes/deploy.toml")
    assert "no metrics" in run_recipe(cli, "recipes/deploy.toml").out
    results = read_results("out")
    assert [row["train_count"] for row in results["per_class"].values()] == [6, 6, 6]
    assert set(results["metrics"].values()) == {None}
    assert cilcore.load("out/model").predict("data/test/b/4.png")[0].label == "b"


def test_recognized_data_set_gets_default_method_and_tasks():
    for n, label in enumerate(["D40", "D10", "D00", "Repair", "D20"] * 2):
        write_voc(f"rdd/Japan_{n:06}.jpg", f"rdd/Japan_{n:06}.xml", [(label, 0, 0, 9, 9)])
    summary = cilcore.init("rdd")
    assert summary.tasks == [["D00", "D10", "D20"], ["D40"], ["Repair"]]
    assert tomllib.loads(summary.recipe.read_text())["extends"] == "pavement"


def test_invalid_data_writes_no_recipe(cli):
    assert (
        "at least 2 classes" in cli("init", write_class_directories("one", {"a": 3}), status=2).err
    )
    assert "does not exist" in cli("init", "absent", status=2).err
    assert not list(Path().glob("*.toml"))


def test_reader_options_apply_to_all_commands(cli):
    write_class_directories("data", {"a": 5, "b": 5})
    rows = "".join(f"{label}/{n}.png,{label * 2},4\n" for label in "ab" for n in range(5))
    Path("data/list.csv").write_text(f"path,finding,age\n{rows}")
    column = ["data/list.csv", "--set", "data.label_column=finding"]
    cli("init", *column, "--set", "data.folds=2")
    run_recipe(cli, "list.toml")
    assert read_results("out")["tasks"] == [["aa", "bb"]]
    assert "No problems found" in cli("audit", *column).out
    assert "Label / prediction" in cli("evaluate", "out/model", *column).out
    assert "Would learn" in cli("learn", "out/model", *column, "--dry-run").out
    output = cli("learn", "out/model", "data", "--set", "train.epochs=3", status=2)
    assert "only keys that start with data." in output.err
