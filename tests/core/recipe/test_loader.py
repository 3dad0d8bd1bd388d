import tomllib
from pathlib import Path

import pytest

import cilcore
from cilcore import RecipeError
from support import TINY, format_set_flags, read_results, write_class_directories


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    return path


def resolve_recipe(recipe, **options):
    return cilcore.load_recipe(recipe, **options).to_table()


def collect_problems(recipe="aga", **overrides):
    with pytest.raises(RecipeError) as error_info:
        cilcore.load_recipe(
            recipe, overrides={key.replace("__", "."): value for key, value in overrides.items()}
        )
    return error_info.value.problems


@pytest.mark.parametrize("command", ["check", "run"])
def test_invalid_recipe_reports_all_errors(cli, command):
    text = """
        extends = "aga"
        bufer = { size = 3 }
        backbone.model = "vit_tiny_patch16_244"
        head.adapter.hiden = 4
        align = { ridge = -1, inputs = "adaptd" }
        loss.use = "mrp"
        train = { epoch = 3, batch_size = "64", learning_rate = nan }
        stream.tasks = [3, 0]
    """
    output = cli(command, write_file("bad.toml", text), "--data", "nowhere", status=2)
    for expected in [
        "bufer: unknown key; did you mean 'buffer'?",
        "backbone.model: timm has no model 'vit_tiny_patch16_244'; "
        "did you mean 'vit_tiny_patch16_224'?",
        "head.adapter.hiden: unknown key; did you mean 'hidden'?",
        "align.ridge: must be at least 0, got -1.0",
        "align.inputs: 'adaptd' is not valid; did you mean 'adapted'?",
        "loss.use: no installed loss is named 'mrp'; did you mean 'mpr'?",
        "train.epoch: unknown key; did you mean 'epochs'?",
        "train.batch_size: expected an integer, got '64'",
        "train.learning_rate: expected a finite number",
        "stream.tasks: must be at least 1, got 0",
        "nowhere does not exist",
    ]:
        assert expected in output.err
    assert "11 problems" in output.err
    assert not output.out
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("train.epochs", 1.5),
        ("train.epochs", True),
        ("backbone.pretrained", "false"),
        ("stream.tasks", "33"),
        ("stream.class_order", ["a", "a"]),
        ("train.parameters", ["bakbone"]),
        ("train.stages", 3),
        ("train", 3),
        ("head", "etf"),
        ("head.adapter", 3),
        ("backbone.weights", ""),
        ("seed", -1),
        ("requires", "etf"),
    ],
)
def test_invalid_value_is_not_coerced(key, value):
    assert collect_problems(**{key: value})[0].startswith(f"{key}: ")


@pytest.mark.parametrize(
    ("overrides", "keywords"),
    [
        ({"head__use": "linear"}, ["loss 'mpr'", "head 'linear'", "prototypes"]),
        ({"head__use": "none"}, ["loss 'mpr'", "no [head]"]),
        ({"align__fit_on": "task"}, ["align 'sai'", "backbone 'vit'", "stale"]),
        ({"classifier": {"use": "sai", "fit_on": "task"}}, ["classifier 'sai'", "backbone 'vit'"]),
        ({"classifier": {"use": "sai", "fit_on": "exemplars"}, "buffer": None}, ["no [buffer]"]),
        ({"loss": None, "align": None}, ["nothing trains head 'etf'"]),
        ({"align": None, "train__tasks": "base"}, ["head 'etf' would never learn a later class"]),
        ({"backbone": None}, ["every recipe needs a backbone"]),
        ({"data__fold": 5}, ["less than folds (5), got 5"]),
    ],
)
def test_incompatible_components_are_reported(overrides, keywords):
    message = collect_problems(**overrides)[0]
    assert all(keyword in message for keyword in keywords), message


def test_use_override_resets_or_removes_component():
    text = """
        extends = "aga"
        loss.use = "cross-entropy"
        align.use = "none"
        head.adapter.use = "none"
        buffer.size = 7
    """
    table = resolve_recipe(write_file("variant.toml", text))
    assert table["loss"] == {"use": "cross-entropy", "weight": 1.0, "smoothing": 0.0}
    assert "align" not in table
    assert table["head"] == {"use": "etf", "capacity": 6}
    assert table["buffer"] == {"use": "random", "size": 7}


def test_extends_resolves_relative_paths_and_replaces_lists():
    write_file("a/groups.csv", "")
    write_file("weights.pth", "")
    write_file(
        "a/base.toml", 'extends = "aga"\ndata.groups = "groups.csv"\nstream.tasks = [2, 2, 2]'
    )
    write_file("b/child.toml", 'extends = "../a/base.toml"\nstream.tasks = [6]')
    table = resolve_recipe("b/child.toml", overrides={"backbone.weights": "weights.pth"})
    assert table["data"]["groups"] == str(Path("a/groups.csv").resolve())
    assert table["backbone"]["weights"] == str(Path("weights.pth").resolve())
    assert table["stream"]["tasks"] == [6]


def test_circular_extends_is_rejected():
    write_file("a.toml", 'extends = "b.toml"')
    write_file("b.toml", 'extends = "a.toml"')
    assert collect_problems("a.toml") == (
        "extends: circular inheritance: a.toml -> b.toml -> a.toml",
    )


def test_recipe_accepts_bom_and_crlf():
    Path("r.toml").write_bytes(b'\xef\xbb\xbfextends = "aga"\r\n[buffer]\r\nsize = 9\r\n')
    assert resolve_recipe("r.toml") == resolve_recipe("aga", overrides={"buffer.size": 9})


def test_toml_syntax_error_reports_line(cli):
    assert "line 2" in cli("check", write_file("r.toml", "\n[head\n"), status=2).err


def test_set_parses_unquoted_values_in_any_order(cli):
    assignments = ["loss.smoothing=.5", "loss.use=cross-entropy", "stream.class_order=[a b, 7]"]
    output = cli("show", "aga", *(word for text in assignments for word in ("--set", text)))
    table = tomllib.loads(output.out)
    assert table["loss"]["smoothing"] == 0.5
    assert table["stream"]["class_order"] == ["a b", "7"]


def test_stages_inherit_train_options_and_epoch_cap():
    text = """
        extends = "aga"
        loss = [{ use = "mpr" }, { use = "cross-entropy", weight = 0.1 }]
        [[train.stages]]
        epochs = 9
        [[train.stages]]
        epochs = 2
        parameters = ["head"]
        loss.use = "dot-regression"
    """
    table = resolve_recipe(write_file("stages.toml", text), overrides={"loss.1.weight": 0.25})
    first, second = table["train"]["stages"]
    assert (first["epochs"], second["epochs"], second["clip_norm"]) == (4, 2, 1.0)
    assert [(loss["use"], loss["weight"]) for loss in first["loss"]] == [
        ("mpr", 1),
        ("cross-entropy", 0.25),
    ]
    assert second["loss"]["use"] == "dot-regression"


def test_epochs_override_is_accepted_without_loss():
    text = 'data.use = "generated-pavement"\nbackbone.use = "pixels"\nclassifier.use = "sai"'
    assert "train" not in resolve_recipe(write_file("r.toml", text), overrides={"train.epochs": 3})


def test_reader_detection_keeps_split_options():
    write_class_directories("data", {"a": 1})
    write_file("base.toml", 'extends = "aga"\ndata = { samples = 50, folds = 3 }')
    from_file = resolve_recipe(write_file("own.toml", 'extends = "base.toml"\ndata.path = "data"'))
    assert from_file == resolve_recipe("base.toml", data="data")
    assert (from_file["data"]["use"], from_file["data"]["folds"]) == ("folders", 3)


def test_task_sizes_are_refitted_only_for_replaced_source(cli):
    write_class_directories("data", dict.fromkeys("abc", 2))
    flags = ["--data", "data", *format_set_flags(TINY)]
    write_file(
        "other.toml", 'extends = "aga"\ndata.use = "generated-pavement"\nstream.tasks = [3, 3]'
    )
    assert "so it is ignored" in cli("run", "other.toml", *flags).err
    assert read_results("runs/other")["tasks"] == [["a", "b"], ["c"]]

    message = "stream.tasks: [3, 3] adds up to 6 classes, not 3"
    write_file("own.toml", 'extends = "aga"\nstream.tasks = [3, 3]')
    assert message in cli("run", "own.toml", *flags, status=2).err
    assert message in cli("run", "other.toml", *flags, "--set", "stream.tasks=[3,3]", status=2).err


def test_missing_plugin_reports_install_hint():
    messages = collect_problems(requires=["etf", "magic"], loss__use="spell")
    assert "install cilcore-magic" in messages[-1]
    assert "pip install ./plugins/magic" in messages[-1]
