"""Tests all pairwise combinations of backbones, heads, losses and solvers."""

import itertools

import pytest

import cilcore
from support import CPU, TINY_RESNET, TINY_VIT, make_pattern_task

REGISTRY = cilcore.Registry()
TINY_OPTIONS = {
    **dict.fromkeys(["vit", "l2p", "dualprompt", "tuna"], TINY_VIT),
    **dict.fromkeys(["timm", "savc"], TINY_RESNET),
    "gfnet": {"gfnet_weights": "none"},
    "fusion": {"gfnet_weights": "none", "resnet_pretrained": False},
    "chipnet": {"channels": 2},
    "pixels": {"side": 4},
}
REQUIRED_PAIRS = {"tuna": "tuna", "savc": "savc"}
"""The backbones and heads that are compatible only with each other."""


def list_component_names(kind):
    return [entry.registration.name for entry in REGISTRY.list_entries(kind)]


SOLVERS = [
    {role: solver} for role in ("align", "classifier") for solver in list_component_names("solver")
]


def try_training(**components):
    """Return whether the components train. Any RecipeError must name two that conflict."""
    tables = {key: {"use": name} for key, name in components.items()}
    tables["backbone"] = {**TINY_OPTIONS[components["backbone"]], **tables["backbone"]}
    for role in ("align", "classifier"):
        if components.get(role) in ("rplda", "ranpac"):
            tables[role]["projection"] = 50
    is_frozen_later = "classifier" in components or components["head"] in ("cec", "fact", "savc")
    tables |= {"train.tasks": "base" if is_frozen_later else "all", "train.precision": "float32"}
    try:
        method = cilcore.load_recipe("minimal.toml", overrides=tables, registry=REGISTRY).method
    except cilcore.RecipeError as error:
        for problem in error.problems:
            present_count = sum(f"{key} {name!r}" in problem for key, name in components.items())
            absent_count = sum(f"[{key}]" in problem for key in ("head", "loss", "classifier"))
            assert present_count + absent_count >= 2, (components, problem)
        return False
    learner = cilcore.Learner(method, 0, CPU)
    for task in (make_pattern_task({"a": 2, "b": 2}), make_pattern_task({"c": 2})):
        learner.learn(task)
    scores = learner.model.scores(learner.model.embed(task.items))
    assert scores.shape == (2, 3), components
    assert scores.isfinite().all(), components
    return True


@pytest.fixture(autouse=True)
def _write_minimal_recipe(tmp_path, use_shallow_gfnet):
    text = 'data.use = "folders"\nview.size = 32\nbuffer.size = 4\ntrain.epochs = 1'
    (tmp_path / "minimal.toml").write_text(text)


@pytest.mark.parametrize("backbone", list_component_names("backbone"))
def test_backbone_pairings(backbone):
    head = REQUIRED_PAIRS.get(backbone, "cosine")
    pairs = [{"head": name} for name in list_component_names("head")] + [
        {"loss": name} for name in list_component_names("loss")
    ]
    pairs += [{"loss": "none", **solver} for solver in SOLVERS]
    defaults = {"backbone": backbone, "head": head, "loss": "cross-entropy"}
    assert sum(try_training(**defaults | pair) for pair in pairs) >= 5


@pytest.mark.parametrize("head", ["none", *list_component_names("head")])
def test_head_pairings(head):
    defaults = {"backbone": REQUIRED_PAIRS.get(head, "pixels"), "head": head}
    pairs = [{"loss": name} for name in ["none", *list_component_names("loss")]]
    pairs += [
        {"loss": loss, **solver} for loss, solver in itertools.product(["none", "focal"], SOLVERS)
    ]
    assert sum(try_training(**defaults | pair) for pair in pairs) >= 5
