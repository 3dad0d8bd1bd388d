import tomllib

import pytest

import cilcore
from support import BASELINES, REPOSITORY, TINY, TINY_RESNET, write_class_directories

SHIPPED_RECIPES = cilcore.Registry().recipes
RADAR_RECIPES = [
    name for name in SHIPPED_RECIPES if "dilhyfs" in name or "mstar" in name or name == "sar"
]


def test_every_recipe_file_is_registered():
    files = {path for path in (REPOSITORY / "recipes").rglob("*.toml") if "build" not in path.parts}
    assert {path.name for path in files} - {"pyproject.toml"} == {
        path.name for path in SHIPPED_RECIPES.values()
    }


@pytest.mark.parametrize("name", SHIPPED_RECIPES)
def test_recipe_has_description_and_round_trips(cli, tmp_path, name):
    assert "is valid" in cli("check", name).out
    resolved_toml = cli("show", name).out
    (tmp_path / "resolved.toml").write_text(resolved_toml, encoding="utf-8")
    assert cli("show", "resolved.toml").out == resolved_toml
    assert tomllib.loads(SHIPPED_RECIPES[name].read_text(encoding="utf-8"))["description"]


@pytest.mark.parametrize(
    "name", [name for name in SHIPPED_RECIPES if name not in RADAR_RECIPES + BASELINES]
)
def test_recipe_runs_on_class_directories(name):
    data = write_class_directories("data", dict.fromkeys("abcde", 5))
    run = cilcore.run(name, data=data, overrides=TINY)
    assert run.results["tasks"] == [["a", "b", "c"], ["d"], ["e"]]


@pytest.mark.parametrize("name", RADAR_RECIPES)
def test_radar_recipe_runs(name):
    classes = cilcore.load_recipe(name).stream.options.class_order or "abcde"
    sources = {"mstar": classes[:10], "ships": classes[10:13], "aircraft": classes[13:]}
    data = {
        source: write_class_directories(source, dict.fromkeys(source_classes, 8))
        for source, source_classes in sources.items()
    }
    overrides = {**TINY, "backbone": TINY_RESNET}
    run = cilcore.run(name, data=data if "cross" in name else data["mstar"], overrides=overrides)
    assert [name for task in run.results["tasks"] for name in task] == list(classes)
    assert run.results["per_class"][run.results["tasks"][1][0]]["train_count"] == 5


def test_cli_accepts_named_sources(cli):
    for name, classes in {"x": "ab", "y": "c"}.items():
        write_class_directories(name, dict.fromkeys(classes, 5))
    source_flags = ["--set", "data.sources.x.use=folders", "--set", "data.sources.y.use=folders"]
    assert "is valid" in cli("check", "sar", *source_flags, "--data", "x=x", "--data", "y=y").out


def test_dilhyfs_matches_paper_except_size():
    published = cilcore.load_recipe("papers/dilhyfs-setup2", overrides={"view.size": 96})
    assert cilcore.load_recipe("dilhyfs").method == published.method


def test_aga_table3_rows_add_one_component_each():
    def summarize_components(row):
        table = cilcore.load_recipe(f"papers/aga-table3/{row}").to_table()
        return (
            table["head"]["use"],
            "align" in table,
            "adapter" in table["head"],
            table["loss"]["use"],
        )

    assert [summarize_components(row) for row in ("1-er", "2-etf", "3-sai", "4-dga", "5-mpr")] == [
        ("linear", False, False, "cross-entropy"),
        ("etf", False, False, "cross-entropy"),
        ("etf", True, False, "cross-entropy"),
        ("etf", True, True, "cross-entropy"),
        ("etf", True, True, "mpr"),
    ]


def test_aga_matches_paper_except_size():
    overrides = {
        "backbone.model": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "view.size": 96,
        "train.epochs": 4,
    }
    published = cilcore.load_recipe("papers/aga-uav-pdd2023", overrides=overrides)
    assert cilcore.load_recipe("aga").method == published.method
