import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import cilcore
from cilcore.storage.run_directory import claim_directory
from support import (
    make_tiny_arguments,
    read_predictions,
    read_results,
    run_cli_subprocess,
    write_class_directories,
)


@pytest.fixture
def tiny_run_arguments():
    return [
        *make_tiny_arguments(),
        "--data",
        write_class_directories("data", dict.fromkeys("abc", 10)),
    ]


def test_run_writes_outputs_and_prints_tables(cli):
    output = cli("run", *make_tiny_arguments(data__samples=100), "--out", "out")
    names = sorted(path.name for path in Path("out").iterdir())
    assert names == ["model", "predictions.csv", "recipe.toml", "results.json"]
    assert {path.suffix for path in Path("out/model").glob("[!.]*")} == {".json", ".safetensors"}

    results, rows = read_results("out"), read_predictions("out")
    correct_count = sum(row["label"] == row["prediction"] for row in rows)
    assert results["accuracy_after_task"][-1] == pytest.approx(100 * correct_count / len(rows))
    assert sum(map(sum, results["confusion_matrix"]["counts"])) == len(rows) == 20
    assert results["data"]["generated"]
    assert results["weights"] == [{"tag": "test_vit", "sha256": None}]
    assert {"cilcore", "torch", "timm", "python"} <= results["versions"].keys()
    for text in (
        "Oblique crack",
        f"{results['metrics']['acc']:.1f}",
        "generated data",
        "untrained",
    ):
        assert text in output.out
    assert "tasks (the data set's own split)" in output.err


def test_seeds_report_mean_and_sample_std(cli):
    cli("run", *make_tiny_arguments(data__samples=100), "--seeds", "0-1,5", "--out", "out")
    runs = [read_results(f"out/seed-{seed}") for seed in (0, 1, 5)]
    assert [run["seed"] for run in runs] == [0, 1, 5]
    assert len({run["data"]["split_fingerprint"] for run in runs}) == 3
    assert len({run["data"]["fingerprint"] for run in runs}) == 1
    summary = json.loads(Path("out/summary.json").read_text())
    accuracies = [run["metrics"]["acc"] for run in runs]
    assert len(set(accuracies)) > 1
    assert summary["n"] == 3
    assert summary["metrics"]["acc"] == pytest.approx(
        {"n": 3, "mean": statistics.mean(accuracies), "std": statistics.stdev(accuracies)}
    )


def test_run_does_not_overwrite_existing_run(cli, tiny_run_arguments):
    cli("run", *tiny_run_arguments)
    original = Path("runs/aga/results.json").read_bytes()
    cli("run", *tiny_run_arguments, "--seed", 1)
    assert "already exists" in cli("run", *tiny_run_arguments, "--out", "runs/aga", status=2).err
    assert (
        "already exists"
        in cli("run", *tiny_run_arguments, "--out", "runs/aga", "--seeds", 3, status=2).err
    )
    assert Path("runs/aga/results.json").read_bytes() == original
    assert read_results("runs/aga-2")["seed"] == 1


def test_claim_directory_is_exclusive():
    claim_directory(Path("out"), "aga", "recipe.toml")
    with pytest.raises(cilcore.InputError, match="another run"):
        claim_directory(Path("out"), "aga", "summary.json")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "agaa"], "did you mean 'aga'?"),
        (["run", "aga", "--data", "nowhere"], "nowhere does not exist"),
        (["run", "aga", "--data", "."], "no installed reader recognises"),
        (["run", "papers/aga-rdd2022"], "--data PATH"),
        (["run", "aga", "--set", "data.samples=12"], "cannot download model.safetensors"),
        (["run", "aga", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["run", "aga", "--seeds", "9-0"], "ascending range"),
        (["run", "aga", "--seeds", "0-" + "9" * 30], "at most 1000"),
        (["run", "aga", "--seed", "1", "--seeds", "0-2"], "not both"),
        (["run", "aga", "--folds", "1"], "data.folds: must be at least 2"),
        (["run", "aga", "--set", "epochs"], "KEY=VALUE"),
        (["run", "aga", "--set", "stream.class_order=[pothole]"], "did you mean 'Pothole'?"),
        (["show", "mrp"], "did you mean 'mpr'?"),
    ],
)
def test_input_error_prints_one_message_and_writes_nothing(cli, arguments, message):
    output = cli(*arguments, status=2)
    assert message in output.err
    assert output.err.count("error:") == 1
    assert not output.out
    assert not list(Path().iterdir())


def test_unreadable_image_error_includes_path(cli, tiny_run_arguments):
    content = Path("data/b/3.png").read_bytes()
    Path("data/b/3.png").write_bytes(content[: len(content) // 2])
    assert str(Path("data/b/3.png")) in cli("run", *tiny_run_arguments, status=2).err


def test_single_class_data_is_rejected(cli):
    data = write_class_directories("data", {"a": 5})
    assert "only one class" in cli("run", *make_tiny_arguments("er"), "--data", data, status=2).err


def test_class_names_are_escaped_in_csv_and_terminal(cli):
    names = ["=1+1", "-1", 'é, "b"', "\x1b[31m"]
    output = cli(
        "run",
        *make_tiny_arguments(),
        "--data",
        write_class_directories("data", dict.fromkeys(names, 5)),
    )
    assert {row["label"] for row in read_predictions("runs/aga")} == {"'=1+1", *names[1:]}
    assert set(read_results("runs/aga")["per_class"]) == set(names)
    assert "\\x1b[31m" in output.out


def test_show_prints_component_options(cli):
    assert "adapter.hidden" in cli("show", "etf").out
    lines = cli("show", "mpr").out.splitlines()
    assert any(line.split()[:2] == ["memory_weight", "0.5"] for line in lines)
    assert "Needs: prototypes, from [head]" in lines


def test_every_component_documents_its_options(cli):
    for entry in cilcore.Registry().entries:
        _, *tables = cli("show", entry.registration.name).out.split("OPTION")
        lines = [line for table in tables for line in table.split("\n\n")[0].splitlines()[1:]]
        assert tables
        assert all(line.endswith(".") for line in lines), entry


def test_list_filters_by_kind(cli):
    listing = cli("list", "head").out
    assert "etf" in listing
    assert "mpr" not in listing
    assert "papers/aga-rdd2022" in cli("list", "recipe").out


@pytest.mark.parametrize("argument", ["--help", "--version", "list"])
def test_lightweight_commands_do_not_import_torch(argument):
    command = [sys.executable, "-X", "importtime", "-m", "cilcore", argument]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "numpy", "timm"}


def test_list_reports_broken_plugins_without_failing():
    hook_template = "import cilcore\n@cilcore.hookimpl\ndef cilcore_{}():\n    return {}"
    plugins = {
        "bad": ("raise RuntimeError('oops')", "failed to load: RuntimeError('oops')"),
        "future": ("CILCORE_INTERFACES = 2", "needs version 2 of the interfaces"),
        "aaa": (
            hook_template.format("recipes", {"aga": "x"}),
            "is skipped: the recipe name 'aga' is already registered",
        ),
        "duplicate": (
            hook_template.format(
                "components", "[cilcore.Registration('loss', 'focal', 'x:Y', '')]"
            ),
            "both register the loss 'focal'",
        ),
    }
    for name, (code, _) in plugins.items():
        (metadata := Path(f"site/cilcore_{name}-1.dist-info")).mkdir(parents=True)
        (metadata / "METADATA").write_text(f"Name: cilcore-{name}\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[cilcore]\n{name} = cilcore_{name}\n")
        Path(f"site/cilcore_{name}.py").write_text(code)
    env = {**os.environ, "PYTHONPATH": str(Path("site").resolve())}
    listing = run_cli_subprocess("list", env=env)
    assert listing.returncode == 0
    assert "AGA scaled down for two CPU cores" in listing.stdout
    for name, (_, message) in plugins.items():
        assert f"the plugin {name!r} (of the package cilcore-{name}) {message}" in listing.stderr


@pytest.mark.parametrize(
    ("partial_command", "expected"),
    [
        ("pre", "predict"),
        ("run baselines/si", "baselines/simplecil"),
        ("sweep aga --set a=1 gen", "general"),
        ("show dot-", "dot-regression"),
        ("report --format p", "pdf"),
        ("predict mod", "(files)"),
    ],
)
def test_bash_completes_commands_recipes_and_paths(partial_command, expected):
    script = f"""
        compopt() {{ [ "$2" = default ] && files="(files)"; }}
        eval "$(_CILCORE_COMPLETE=bash_source "$0" 2>/dev/null)"
        COMP_WORDS=(cilcore {partial_command}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _cilcore_completion "$0"; echo "${{COMPREPLY[*]:-$files}}"
    """
    program = Path(sys.executable).with_name("cilcore")
    process = subprocess.run(["bash", "-c", script, program], capture_output=True, text=True)
    assert process.stdout.strip() == expected, process.stderr


def test_stderr_is_empty_after_timm_import():
    process = run_cli_subprocess("show", "aga")
    assert (process.returncode, process.stderr) == (0, "")
