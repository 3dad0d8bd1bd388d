"""Measures docs/deploying.md's metrics: calibration, `unknown`, learning a class, and export.

    python tests/benchmarks/deployment.py MSTAR RDD2022 OUT

Models that OUT already holds are not trained again.
"""

import itertools
import random
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import onnx
import torch
from sklearn.metrics import roc_auc_score

import cilcore
import cilcore_onnx
from cilcore.evaluation.metrics import compute_calibration_error
from cilcore.names import make_alphanumeric_key
from cilcore.pictures import stack
from cilcore.runtime.allocator import tune_allocator
from cilcore_onnx.graph import Runtime
from cilcore_sar.mstar import VEHICLES

BASE_CLASSES, LATER_CLASSES = list(VEHICLES)[:4], list(VEHICLES)[4:]
DRAW_COUNT, UNKNOWN_THRESHOLD = 10, 0.05


def train_model(recipe, data, output_directory, overrides):
    return (
        cilcore.run(
            recipe, data=data, out=output_directory, overrides=overrides, resume=True
        ).folder
        / "model"
    )


def compute_metrics(model, pooled, labels):
    """Return calibration and open-set metrics. Classes that the model lacks count as unknown."""
    network, classes = model.learner.model, model.classes
    is_known = torch.tensor([label in classes for label in labels])
    familiarity = network.confidence.familiarity(pooled.double())
    confidences, class_indices = network.probabilities(pooled[is_known]).max(dim=1)
    known_labels = [label for label in labels if label in classes]
    is_correct = [
        classes[index] == label for index, label in zip(class_indices, known_labels, strict=True)
    ]
    metrics = {
        "accuracy": 100 * statistics.mean(is_correct),
        "confidence": 100 * confidences.mean().item(),
        "calibration error": compute_calibration_error(confidences.tolist(), is_correct),
        "known rejected": 100 * (familiarity[is_known] < UNKNOWN_THRESHOLD).double().mean().item(),
    }
    if not is_known.all():
        metrics["unknown rejected"] = (
            100 * (familiarity[~is_known] < UNKNOWN_THRESHOLD).double().mean().item()
        )
        metrics["AUROC (%)"] = 100 * roc_auc_score(is_known, familiarity)
    return metrics


def embed_test_split(model, data):
    examples = model.test_examples(data)
    return model.learner.model.embed(examples), [example.label for example in examples]


def learn_radar_classes(base, mstar):
    """Learn the later classes from five shots, print mean metrics, and return the last model.

    The backbone is frozen, so the test features are computed once.
    """
    model = cilcore.load(base)
    test, rows, seconds = embed_test_split(model, mstar), defaultdict(list), []
    rows[len(BASE_CLASSES)].append(compute_metrics(model, *test))
    chips = {
        make_alphanumeric_key(f.name): sorted(f.iterdir()) for f in Path(mstar, "train").iterdir()
    }
    for draw in range(DRAW_COUNT):
        model = cilcore.load(base)
        for name in LATER_CLASSES:
            shots = random.Random(f"{name} {draw}").sample(chips[make_alphanumeric_key(name)], 5)
            start = time.perf_counter()
            model.learn({name: shots})
            seconds.append(time.perf_counter() - start)
            rows[len(model.classes)].append(compute_metrics(model, *test))
    for classes, draws in rows.items():
        means = {key: round(statistics.mean(row[key] for row in draws), 1) for key in draws[0]}
        print(f"DILHyFS on MSTAR, {classes} classes:", means)
    print(f"learning a class: median {statistics.median(seconds):.2f} s, max {max(seconds):.2f} s")
    return model


def measure_throughput(predict, images):
    """Return images per second, from the median duration of the calls in three seconds."""
    timestamps = [time.perf_counter()]
    while timestamps[-1] - timestamps[0] < 3:
        predict(images)
        timestamps.append(time.perf_counter())
    return round(len(images) / statistics.median(b - a for a, b in itertools.pairwise(timestamps)))


def benchmark_export(model, data, file):
    network = model.learner.model
    examples = model.test_examples(data)
    images, labels = stack([e.image for e in examples], network.device), network.labels(examples)

    def print_measurements(variant, predict):
        rates = {batch: measure_throughput(predict, images[:batch]) for batch in (1, 32)}
        predictions = torch.cat([predict(batch).argmax(dim=1) for batch in images.split(32)])
        accuracy = 100 * (predictions == labels).double().mean()
        print(
            f"{file.stem}, {variant}: images per second by batch {rates}, accuracy {accuracy:.1f}"
        )

    print_measurements(
        "torch", torch.inference_mode()(lambda x: network.scores(network.backbone(x).pooled))
    )
    for variant, options in {"onnx": {}, "int8": {"int8": True, "data": data}}.items():
        cilcore_onnx.export(model, file, **options)
        print_measurements(
            f"{variant} ({file.stat().st_size / 1e6:.0f} MB)", Runtime(onnx.load(file))
        )


def main(mstar, rdd, output_directory):
    base_only = {"stream.class_order": BASE_CLASSES, "stream.tasks": [len(BASE_CLASSES)]}
    radar = train_model("dilhyfs", mstar, Path(output_directory, "dilhyfs"), base_only)
    roads = cilcore.load(train_model("aga", rdd, Path(output_directory, "aga"), {}))
    metrics = compute_metrics(roads, *embed_test_split(roads, rdd))
    print("AGA on RDD2022:", {key: round(value, 1) for key, value in metrics.items()})
    benchmark_export(
        learn_radar_classes(radar, mstar), mstar, Path(output_directory, "dilhyfs.onnx")
    )
    benchmark_export(roads, rdd, Path(output_directory, "aga.onnx"))


if __name__ == "__main__":
    tune_allocator()
    main(*sys.argv[1:])
