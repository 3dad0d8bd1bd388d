import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
from playwright.sync_api import sync_playwright

from cilcore.pictures import stack
from cilcore_report.analysis import analyze_run
from cilcore_report.gradcam import compute_grad_cam
from support import (
    CPU,
    TINY,
    format_set_flags,
    make_pattern_task,
    make_tiny_learner,
    parametrize_methods,
    read_predictions,
    read_results,
    run_tiny_recipe,
    write_class_directories,
)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
SPECIAL_LABELS = ["<script>", "<img src=x onerror=alert(1)>", "_$x^$ & é"]


def write_special_label_data():
    write_class_directories("images", dict.fromkeys("abc", 10))
    rows = (
        f'{f}/{n}.png,"{name}"\n'
        for f, name in zip("abc", SPECIAL_LABELS, strict=True)
        for n in range(10)
    )
    Path("images/list.csv").write_text("path,label\n" + "".join(rows), "utf-8")
    return "images/list.csv"


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_page_is_offline_responsive_and_escaped(cli):
    arguments = [
        "--data",
        write_special_label_data(),
        "--score-epochs",
        "--seeds",
        "0-1",
        *format_set_flags(TINY),
    ]
    cli("sweep", "baselines/finetune", "aga", *arguments, "--out", "out")
    assert "Saved in out/report.html" in cli("report", "out").out
    errors = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(offline=True, viewport={"width": 360, "height": 700})
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda error: errors.append(error))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or errors.append(r))
        page.goto(Path("out/report.html").resolve().as_uri())
        assert page.locator("script").count() == 0
        assert set(SPECIAL_LABELS) <= set(page.locator("#section-1 tbody th").all_inner_texts())
        assert page.locator(".grid figure").count() == 1 + 2 * 5
        assert page.locator("#section-1 .misclassified figure").count() > 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        recipe = Path("out/aga/seed-0/recipe.toml").read_text("utf-8")
        assert page.locator("#section-2 pre").first.text_content() == recipe
        browser.close()
    assert not errors


def test_report_saves_figures_without_overwriting(cli):
    directory = run_tiny_recipe("er", write_special_label_data()).folder
    cli("report", directory, "--figures", "svg")
    kinds = ["1-1-er-" + kind for kind in ("confusion", "dynamics", "grad-cam", "tasks", "tsne")]
    assert sorted(file.stem for file in Path("svg").iterdir()) == [*kinds, "accuracy"]
    for kind in ("confusion", "tsne"):
        assert {SPECIAL_LABELS[0], SPECIAL_LABELS[2]} <= set(
            ElementTree.parse(f"svg/1-1-er-{kind}.svg").getroot().itertext()
        )
    cli("report", directory, "--figures", "pdf", "--format", "pdf")
    assert Path("pdf/accuracy.pdf").read_bytes().startswith(b"%PDF")

    Path("mine.html").write_text("my own page")
    assert "not an earlier report" in cli("report", directory, "--out", "mine.html", status=2).err
    assert "not an empty directory" in cli("report", directory, "--figures", "svg", status=2).err
    assert "holds no finished run" in cli("report", "images", status=2).err


def test_report_handles_moved_data_and_legacy_results(cli):
    directory = run_tiny_recipe(
        "er", write_class_directories("data", dict.fromkeys("abc", 5))
    ).folder
    legacy_results = {
        k: v for k, v in read_results(directory).items() if k not in ("epochs", "megabytes")
    }
    (directory / "results.json").write_text(json.dumps(legacy_results))
    Path("data").rename("moved")
    cli("report", directory)
    assert "is no longer at" in (directory / "report.html").read_text("utf-8")
    cli("report", directory, "--data", "moved")
    assert "t-SNE" in (directory / "report.html").read_text("utf-8")
    other = write_class_directories("other", dict.fromkeys("abc", 5), first=5)
    assert "the data has changed" in cli("report", directory, "--data", other, status=2).err


def test_run_keeps_test_split_after_groups_change():
    data, groups = write_class_directories("data", {"=a": 10, "b": 10, "c": 10}), Path("groups.csv")
    groups.write_text("path,group\nb/0.png,1")
    run = run_tiny_recipe("er", data, data__groups=str(groups))
    test_ids = {example.id for example in run.test_examples()}
    groups.write_text("\n".join(["path,group", *(f"b/{n}.png,{n // 2}" for n in range(10))]))
    assert {row["id"].lstrip("'") for row in read_predictions(run.folder)} == test_ids
    assert {example.id for example in run.test_examples()} == test_ids
    second_run = run_tiny_recipe("er", data, data__groups=str(groups))
    assert {example.id for example in second_run.test_examples()} != test_ids


@parametrize_methods
@pytest.mark.usefixtures("use_shallow_gfnet")
def test_analysis_matches_predictions_and_has_grad_cam(method):
    run = run_tiny_recipe(
        method, write_class_directories("data", dict.fromkeys("abc", 10)), view__size=64
    )
    analysis = analyze_run(run, None, "cpu", ())
    expected = {
        (r["id"], r["prediction"])
        for r in read_predictions(run.folder)
        if r["label"] != r["prediction"]
    }
    assert {(item.example.id, item.prediction) for item in analysis.misclassified} == expected
    assert analysis.prototypes.shape == (3, 2)
    assert max(heatmap.std() for _, heatmap in analysis.heatmaps) > 0.05


def test_grad_cam_equals_cam_for_linear_head():
    learner = make_tiny_learner("er", view__size=64)
    learner.add_task("abc")
    model, examples = learner.model, make_pattern_task({"a": 1, "b": 1}).items
    images = F.interpolate(stack([example.image for example in examples], CPU), 64)
    with torch.no_grad():
        maps = model.backbone.network.forward_features(model.backbone.normalize_images(images))
        weights = model.head.weight
        margin_weights = weights[model(images).logits.argmax(dim=1)] - weights.mean(dim=0)
    heatmap = F.interpolate(
        torch.einsum("bk,bkhw->bhw", margin_weights, maps)[:, None], 64, mode="bilinear"
    )
    expected = heatmap[:, 0].relu() / heatmap.amax(dim=(2, 3), keepdim=True)[:, 0].clamp(min=1e-30)
    assert expected.max() == 1
    torch.testing.assert_close(compute_grad_cam(model, images), expected)
