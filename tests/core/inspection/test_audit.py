import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from cilcore_pavement.generated import GeneratedPavement
from cilcore_sar.generated import GeneratedSar
from support import (
    PIXEL_CLASSIFIER,
    REAL_DATA,
    generate_noise,
    generate_texture,
    make_plan_for_data,
    make_tiny_arguments,
    needs_real_data,
    read_results,
    save_image,
    write_class_directories,
    write_voc,
)


def run_audit(cli, data, *arguments):
    findings = json.loads(cli("audit", data, "--format", "json", *arguments).out)["findings"]
    return {finding["kind"]: finding for finding in findings}


@pytest.mark.parametrize("generator", [GeneratedPavement, GeneratedSar])
def test_clean_data_has_no_findings(cli, generator):
    source = generator(generator.Options(samples=300))
    for sample in source.scan().samples:
        save_image(
            f"data/{sample.picture}.png",
            source.read(sample.picture).permute(1, 2, 0).squeeze().numpy(),
        )
    assert run_audit(cli, "data") == {}
    assert cli("audit", "data").out == "No problems found.\n"


def test_injected_problems_are_reported_with_files(cli):
    write_class_directories("data", {"a": 40, "b": 40, "bb": 1})
    Image.open("data/a/1.png").rotate(90).save("data/a/turned.png")
    shutil.copy("data/a/2.png", "data/b/copied.png")
    scene = generate_texture("scene", 128, 200)
    save_image("data/a/left.png", scene[:, :128])
    save_image("data/a/right.png", scene[:, 50:178])
    Path("data/b/5.png").write_bytes(Path("data/b/5.png").read_bytes()[:300])
    Path("data/b/empty.jpg").touch()
    findings = {kind: (f["count"], f["examples"]) for kind, f in run_audit(cli, "data").items()}
    assert findings == {
        "duplicate": (4, ["a/1.png", "a/turned.png", "a/2.png", "b/copied.png"]),
        "overlap": (2, ["a/left.png", "a/right.png"]),
        "conflicting-label": (2, ["a/2.png", "b/copied.png"]),
        "unreadable": (2, ["b/5.png", "b/empty.jpg"]),
        "stray-class": (1, ["bb/0.png"]),
    }
    assert "skip_unreadable" in cli("audit", "data").out


def test_unreadable_file_requires_skip_unreadable(cli):
    Path(write_class_directories("data", {"a": 5, "b": 5}), "b/empty.jpg").touch()
    assert "b/empty.jpg" in cli("run", *make_tiny_arguments(), "--data", "data", status=2).err
    skipping = cli("run", *make_tiny_arguments(data__skip_unreadable=True), "--data", "data")
    assert "cannot be read: b/empty.jpg" in skipping.err


def test_size_shortcut_is_reported_unless_windowed(cli):
    for label, lengths in {"a": [40] * 40, "b": [50] * 30 + [40] * 10}.items():
        for n, length in enumerate(lengths):
            save_image(
                f"data/{'test' if n % 2 else 'train'}/{label}/{n}.png",
                generate_noise([label, n], length, length),
            )
    finding = run_audit(cli, "data")["size-shortcut"]
    assert finding["accuracy"] == 87.5
    assert "view.window = 40" in finding["advice"]
    output = cli(
        "run",
        *make_tiny_arguments("dilhyfs", **PIXEL_CLASSIFIER),
        "--data",
        "data",
        "--out",
        "whole",
    )
    assert "size alone gives 87.5%" in output.out
    cli(
        "run",
        *make_tiny_arguments("dilhyfs", view__window=40, **PIXEL_CLASSIFIER),
        "--data",
        "data",
        "--out",
        "cut",
    )
    assert read_results("cut")["size_shortcut"] is None
    assert (
        "which removes this"
        in run_audit(cli, "data", "--recipe", "cut/recipe.toml")["size-shortcut"]["advice"]
    )


def test_box_audit_ignores_shape_and_flags_stray_label(cli):
    for n in range(30):
        boxes = [("D00", 0, 0, 5, 25), ("D10", 0, 0, 25, 5), *[("D0w0", 0, 0, 9, 9)] * (n == 7)]
        write_voc(f"data/{n}.png", f"data/{n}.xml", boxes)
    Path("data/8.xml").write_text("<annotation><object>")
    findings = run_audit(cli, "data")
    assert {kind: f["examples"] for kind, f in findings.items()} == {
        "unreadable": ["8.xml"],
        "stray-class": ["7.png#2"],
    }
    Path("data/8.xml").unlink()
    assert make_plan_for_data("data").classes == ["D00", "D10"]
    assert "D0w0" in make_plan_for_data("data", **{"stream.class_order": ["D00", "D0w0"]}).classes


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        pytest.param(name, kinds, marks=needs_real_data(name))
        for name, kinds in {
            "mstar": {"size-shortcut"},
            "sar-acd": {"duplicate", "conflicting-label"},
            "rdd2022": {"overlap", "stray-class"},
        }.items()
    ],
)
def test_public_data_set_findings(cli, name, kinds):
    assert kinds <= run_audit(cli, REAL_DATA / name).keys()


def test_audit_handles_entirely_unreadable_data(cli):
    write_voc("data/1.png", "data/1.xml", [("a", 0, 0, 5, 5)])
    Path("data/1.png").write_text("")
    assert run_audit(cli, "data")["unreadable"]["examples"] == ["1.png"]
    skipping = make_tiny_arguments(data__skip_unreadable=True)
    assert "can be read" in cli("run", *skipping, "--data", "data", status=2).err
