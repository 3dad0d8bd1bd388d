import enum
import tomllib
from pathlib import Path
from typing import Literal

import attrs
import pytest

import cilcore
from cilcore.cli.describe import list_option_rows
from cilcore.components.options import OptionStructurer, to_table
from support import TINY, format_set_flags, read_results, write_class_directories


def resolve_recipe(recipe, **overrides):
    return cilcore.load_recipe(recipe, overrides=overrides, files_must_exist=False)


def list_stage_values(recipe, key):
    return [getattr(stage.options, key) for stage in recipe.method.stages]


def list_losses(recipe):
    return [loss for stage in recipe.method.stages for loss in stage.losses]


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        ("sai-mstar", "epochs", 100),
        ("sai-mstar", "epochs", 10),
        ("baselines/nc-fscil", "epochs", 50),
        ("baselines/nc-fscil", "clip_norm", 3.0),
        ("baselines/cec", "learning_rate", 0.5),
    ],
)
def test_train_key_applies_to_every_inherited_stage(cli, recipe, key, value):
    Path("saved.toml").write_text(cli("show", recipe).out, encoding="utf-8")
    Path("child.toml").write_text(f'extends = "{recipe}"\ntrain.{key} = {value}')
    overrides = {f"train.{key}": value}
    assert resolve_recipe("saved.toml").to_table() == resolve_recipe(recipe).to_table()
    for loaded in (resolve_recipe(recipe, **overrides), resolve_recipe("saved.toml", **overrides)):
        assert list_stage_values(loaded, key) == [value, value]
    assert list_stage_values(resolve_recipe("child.toml"), key) == [value, value]


def test_epochs_override_changes_trained_epochs(cli):
    data = write_class_directories("data", dict.fromkeys("abc", 6))
    overrides = {**TINY, "backbone": {"use": "pixels"}, "train.epochs": 5, "calibrate": False}
    cli("run", "sai-mstar", "--data", data, "--out", "out", *format_set_flags(overrides))
    assert [epoch["task"] for epoch in read_results("out")["epochs"]] == [1] * 5 + [2] * 5


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, [4, 20]),
        ({"train.stages.0.epochs": 70}, [70, 20]),
        ({"train.stages.1.epochs": 70, "train.epochs": 6}, [6, 70]),
        ({"train.stages": [{"epochs": 70}, {}]}, [70, 20]),
        ({"train.stages": [{"epochs": 70}, {"epochs": 2}], "train.epochs": 6}, [6, 2]),
    ],
)
def test_stage_epochs_override_exceeds_inherited_cap(overrides, expected):
    assert (
        list_stage_values(resolve_recipe("baselines/nc-fscil", **overrides), "epochs") == expected
    )


@pytest.mark.parametrize(
    ("tasks", "expected"),
    [("base", [("base", 30)]), ("later", [("later", 4)]), ("all", [("base", 30), ("later", 4)])],
)
def test_tasks_override_restricts_stages(tasks, expected):
    stages = resolve_recipe("sai-mstar", **{"train.tasks": tasks}).method.stages
    assert [(stage.options.tasks, stage.options.epochs) for stage in stages] == expected


def test_loss_option_applies_to_stage_losses_that_have_it(cli):
    Path("saved.toml").write_text(cli("show", "baselines/cec").out, encoding="utf-8")
    for recipe in ("baselines/cec", "saved.toml"):
        losses = list_losses(resolve_recipe(recipe, **{"loss.weight": 3, "loss.smoothing": 0.2}))
        assert [(loss.name, loss.options.weight) for loss in losses] == [
            ("cross-entropy", 3),
            ("cec", 3),
        ]
        assert losses[0].options.smoothing == 0.2
        with pytest.raises(cilcore.RecipeError, match="did you mean 'smoothing'"):
            resolve_recipe(recipe, **{"loss.smothing": 0.2})


def test_loss_override_selects_all_stages_or_one():
    def list_names_and_weights(**overrides):
        losses = list_losses(resolve_recipe("baselines/nc-fscil", **overrides))
        return [(loss.name, loss.options.weight) for loss in losses]

    assert list_names_and_weights(**{"loss.use": "mpr"}) == [("mpr", 1), ("mpr", 1)]
    assert list_names_and_weights(**{"train.stages.0.loss.weight": 2}) == [
        ("dot-regression", 2),
        ("mean-replay", 10),
    ]


def test_data_and_view_overrides_apply_to_named_sources(cli):
    Path("saved.toml").write_text(cli("show", "papers/dilhyfs-cross-domain").out, encoding="utf-8")
    sources = resolve_recipe("saved.toml", **{"data.folds": 3, "view.size": 48}).sources.values()
    assert [(source.data.options.folds, source.view.options.size) for source in sources] == [
        (3, 48)
    ] * 3


def test_option_of_removed_component_takes_effect():
    Path("r.toml").write_text('extends = "aga"\nbuffer.use = "none"')
    assert resolve_recipe("r.toml", **{"buffer.size": 9}).method.buffer.options.size == 9


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run aga --seed 1 --set seed=2", "seed=2 would have no effect"),
        ("run aga --seeds 0-1 --set seed=2", "as --seeds sets seed"),
        ("run aga --folds 3 --set data.fold=1", "as --folds sets data.fold"),
        ("run aga --folds 3 --set data.folds=4", "as --folds sets data.folds"),
        ("run sar --draws 2 --set stream.shots_seed=1", "as --draws sets"),
        ("run aga --data a --set data.path=b", "as --data sets data.path"),
        ("run aga --set extends=sar", "extends cannot be overridden"),
        ("sweep aga --seeds 0-1 --grid seed=3,4", "as --seeds sets seed"),
        ("sweep baselines/simplecil --grid train.epochs=1,2", "train.epochs has no effect"),
        ("show mpr --set loss.margin=1", "apply to a recipe"),
    ],
)
def test_ineffective_override_is_rejected(cli, command, message):
    assert message in cli(*command.split(), status=2).err
    assert not Path("runs").exists()


def test_train_override_without_loss_is_reported(cli):
    output = cli("show", "baselines/simplecil", "--set", "train.epochs=3")
    assert "ignores train.epochs" in output.err
    assert "train" not in tomllib.loads(output.out)


class Mode(enum.Enum):
    FAST = "fast"


@attrs.frozen(kw_only=True)
class TypedOptions:
    stride: Literal[1, 2] = cilcore.option(1, "A.")
    scale: Literal[0.5, 1.0] = cilcore.option(0.5, "B.")
    flag: Literal[True, "auto"] = cilcore.option("auto", "C.")
    depths: tuple[Literal[1, 2], ...] = cilcore.option((), "D.")
    rank: None | Literal[4, 8] = cilcore.option(4, "E.")  # noqa: RUF036
    width: int | Literal["auto"] = cilcore.option("auto", "F.", minimum=1)
    pair: tuple[float, int] = cilcore.option((0.5, 1), "G.")
    mode: Mode = cilcore.option(Mode.FAST, "H.")


def structure_options(table):
    return OptionStructurer(files_must_exist=False)(table, TypedOptions, "view")


@pytest.mark.parametrize(
    ("key", "toml_value", "expected"),
    [
        ("stride", 2, 2),
        ("scale", 1, 1.0),
        ("flag", True, True),
        ("depths", [2, 1], (2, 1)),
        ("rank", 8, 8),
        ("rank", "none", None),
        ("width", 3, 3),
        ("pair", [1, 2], (1.0, 2)),
        ("mode", "fast", Mode.FAST),
    ],
)
def test_option_keeps_declared_type(key, toml_value, expected):
    options = structure_options({key: toml_value})
    assert repr(getattr(options, key)) == repr(expected)
    assert repr(structure_options(to_table(options))) == repr(options)


@pytest.mark.parametrize(
    "table",
    [{"stride": 3}, {"stride": True}, {"stride": "2"}, {"flag": 1}, {"width": 1.5}, {"pair": [1]}],
)
def test_option_of_wrong_type_is_rejected(table):
    with pytest.raises(cilcore.RecipeError, match=f"view.{next(iter(table))}: "):
        structure_options(table)


def test_show_lists_literal_choices():
    rows = {name: cells for name, *cells in list_option_rows(TypedOptions)}
    assert rows["stride"] == ["1", "A. One of: 1, 2."]
    assert rows["flag"] == ['"auto"', "C. One of: true, auto."]
    assert rows["mode"] == ['"fast"', "H."]
