import struct
import zlib
from pathlib import Path

import pytest

from cilcore.limits import LARGE_FILE, MOST_CLASSES, SMALL_FILE
from support import (
    generate_noise,
    make_tiny_arguments,
    save_image,
    write_class_directories,
    write_voc,
)


def get_run_error(cli, data="data"):
    return cli("run", *make_tiny_arguments(), "--data", data, status=2).err


def extend_file(file, size):
    with open(file, "ab") as stream:
        stream.truncate(size + 1)


def test_oversized_image_is_rejected_from_header(cli):
    content = bytearray(
        Path(write_class_directories("data", {"a": 2, "b": 2}), "b/1.png").read_bytes()
    )
    content[16:24] = struct.pack(">II", 60_000, 60_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("data/b/1.png").write_bytes(content)
    message = get_run_error(cli)
    assert "b/1.png" in message
    assert "exceeds limit of 178956970 pixels" in message


@pytest.mark.parametrize(
    ("name", "start", "limit"),
    [
        ("a.xml", "<annotation>", SMALL_FILE),
        ("list.csv", "path,label\na.png,x\n", LARGE_FILE),
        ("coco.json", '{"images": [{"file_name": "a.png"', LARGE_FILE),
    ],
)
def test_oversized_file_is_rejected_before_reading(cli, name, start, limit):
    save_image("data/a.png", generate_noise(0, 8, 8))
    Path("data", name).write_text(start)
    extend_file(f"data/{name}", limit)
    assert f"{name} exceeds the size limit of" in get_run_error(cli)


def test_oversized_or_deeply_nested_recipe_is_rejected(cli):
    extend_file("huge.toml", SMALL_FILE)
    assert "exceeds the size limit" in cli("check", "huge.toml", status=2).err
    Path("deep.toml").write_text("a = " + "[" * 100_000)
    assert "deep.toml" in cli("check", "deep.toml", status=2).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<annotation>" + "<a>" * 500_000, "nested past the limit"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "secret.txt">]><annotation>&e;</annotation>', "Forbidden"),
        (
            '<!DOCTYPE a [<!ENTITY e "x"><!ENTITY f "&e;&e;">]><annotation>&f;</annotation>',
            "Forbidden",
        ),
    ],
    ids=["nesting", "external", "expanding"],
)
def test_xml_entities_and_deep_nesting_are_rejected(cli, text, message):
    write_voc("data/a.png", "data/a.xml", [])
    Path("data/a.xml").write_text(text)
    assert message in get_run_error(cli)


def test_deeply_nested_json_is_rejected(cli):
    save_image("data/a.png", generate_noise(0, 8, 8))
    Path("data/coco.json").write_text('{"categories": [], "info": ' + "[" * 1_000_000)
    assert "coco.json as COCO" in get_run_error(cli)


def test_class_limit_is_checked_before_decoding(cli):
    boxes = [(n, 0, 0, 4, 4) for n in range(MOST_CLASSES + 1)]
    write_voc("data/a.png", "data/a.xml", boxes)
    assert f"the limit is {MOST_CLASSES:,}" in get_run_error(cli)
