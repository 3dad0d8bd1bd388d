"""Implements the training loop of the field's usual libraries, as the baseline for speed.py.

    python tests/benchmarks/plain.py JOB.json

A DataLoader decodes and augments with Pillow in every epoch, the network runs eagerly in float32,
features are recomputed for each use, and solves are dense. The job supplies the split, and nothing
is saved or calibrated. The output is each run's accuracy, and the seconds per phase.
"""

import json
import math
import os
import random
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset

WORKERS = min(8, os.cpu_count())
phase_seconds = Counter()


@contextmanager
def time_phase(phase):
    start = time.perf_counter()
    yield
    phase_seconds[phase] += time.perf_counter() - start


class ImageDataset(Dataset):
    """Rows are (file, box, label, whether it is an exemplar)."""

    def __init__(self, rows, view, augment):
        self.rows, self.view, self.augment = rows, view, augment

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        file, box, label, is_exemplar = self.rows[index]
        image, output_size = Image.open(file).convert("RGB"), (self.view["size"],) * 2
        if window := self.view.get("window"):
            left, top = ((length - window) // 2 for length in image.size)
            image = image.crop((left, top, left + window, top + window))
        fit = ImageOps.pad if box else Image.Image.resize
        image = fit(image.crop(box) if box else image, output_size, Image.Resampling.BILINEAR)
        for direction, flip in (("horizontal", ImageOps.mirror), ("vertical", ImageOps.flip)):
            if self.augment and self.view["flip"] in (direction, "both") and random.random() < 0.5:
                image = flip(image)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, label, is_exemplar


class SimpleCil:
    """Implements SimpleCIL, and is the base class of the other two methods."""

    def __init__(self, recipe, device):
        self.recipe, self.device, self.means = recipe, device, []
        self.backbone = self.build_network().to(device).eval()

    def build_network(self):
        options, size = self.recipe["backbone"], self.recipe["view"]["size"]
        vit = timm.create_model(
            options["model"], options["pretrained"], num_classes=0, img_size=size
        )
        mean, std = (torch.tensor(vit.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
        mean, std = mean.to(self.device), std.to(self.device)
        vit.register_forward_pre_hook(lambda _, inputs: (inputs[0] - mean) / std)
        return vit

    def iterate_batches(self, rows, training):
        size = self.recipe["train"]["batch_size"] if training else 64
        dataset, pin = ImageDataset(rows, self.recipe["view"], training), self.device.type == "cuda"
        for batch in DataLoader(dataset, size, training, num_workers=WORKERS, pin_memory=pin):
            yield [tensor.to(self.device, non_blocking=True) for tensor in batch]

    @time_phase("features")
    @torch.no_grad()
    def extract_features(self, rows):
        self.backbone.eval()
        pooled = torch.cat(
            [self.backbone(images) for images, _, _ in self.iterate_batches(rows, False)]
        )
        return pooled, torch.tensor([row[2] for row in rows], device=self.device)

    @time_phase("training")
    def train(self, rows, parameters, loss):
        options = self.recipe["train"]
        parameters = [p for p in (*self.backbone.parameters(), *parameters) if p.requires_grad]
        rate, momentum, decay = (options[k] for k in ("learning_rate", "momentum", "weight_decay"))
        optimizer = torch.optim.SGD(parameters, rate, momentum, weight_decay=decay)
        steps = options["epochs"] * math.ceil(len(rows) / options["batch_size"])
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        self.backbone.train()
        for _ in range(options["epochs"]):
            for images, labels, is_exemplar in self.iterate_batches(rows, True):
                optimizer.zero_grad()
                loss(self.backbone(images), labels, is_exemplar).backward()
                if options["clip_norm"]:
                    nn.utils.clip_grad_norm_(parameters, options["clip_norm"])
                optimizer.step()
                schedule.step()

    def learn(self, rows, class_count):
        pooled, labels = self.extract_features(rows)
        self.means += [pooled[labels == c].mean(dim=0) for c in range(len(self.means), class_count)]

    def compute_scores(self, pooled):
        return pooled @ F.normalize(torch.stack(self.means), dim=1).T


class Aga(SimpleCil):
    def __init__(self, recipe, device):
        super().__init__(recipe, device)
        feature_dim, vertices = self.backbone.num_features, recipe["head"]["capacity"]
        basis = torch.linalg.qr(torch.randn(feature_dim, vertices)).Q
        self.frame = F.normalize(basis @ (torch.eye(vertices) - 1 / vertices), dim=0).T.to(device)
        self.dga = nn.Sequential(
            nn.Linear(feature_dim, feature_dim), nn.GELU(), nn.Linear(feature_dim, feature_dim)
        )
        for parameter in self.dga.to(device)[2].parameters():
            nn.init.zeros_(parameter)
        self.memory = []

    def learn(self, rows, class_count):
        rows, self.vertices = rows + self.memory, self.frame[:class_count]
        pooled, labels = self.extract_features(rows)
        with time_phase("solving"):
            pooled = pooled.double()
            gram = pooled.T @ pooled
            gram.diagonal().add_(self.recipe["align"]["ridge"])
            self.map = torch.linalg.solve(gram, pooled.T @ self.vertices[labels].double()).float()
        self.train(rows, self.dga.parameters(), self.compute_mpr_loss)
        quota, shuffled = (
            self.recipe["buffer"]["size"] // class_count,
            random.sample(rows, len(rows)),
        )
        by_class = ([row for row in shuffled if row[2] == c][:quota] for c in range(class_count))
        self.memory = [(*row[:3], True) for selected in by_class for row in selected]

    def compute_mpr_loss(self, pooled, labels, is_exemplar):
        margin, memory_weight = self.recipe["loss"]["margin"], self.recipe["loss"]["memory_weight"]
        cosines = self.compute_scores(pooled).gather(1, labels[:, None])[:, 0]
        errors = (cosines - 1 - margin * is_exemplar).square() / 2
        subsets = ((memory_weight, is_exemplar), (1 - memory_weight, ~is_exemplar))
        return sum(weight * (errors * mask).sum() / mask.sum().clamp(1) for weight, mask in subsets)

    def compute_scores(self, pooled):
        return F.normalize((pooled + self.dga(pooled)) @ self.map, dim=1) @ self.vertices.T


class DenseRidge:
    """Ridge regression on a random projection, as RanPAC's and DILHyFS's authors compute it."""

    def __init__(self, projection):
        self.projection, self.gram, self.sums = projection, 0, 0

    def project_features(self, pooled):
        return (pooled @ self.projection).relu()

    def accumulate_statistics(self, rows, targets):
        self.gram, self.sums = self.gram + rows.T @ rows, self.sums + rows.T @ targets

    @staticmethod
    def solve(gram, sums, ridge):
        return torch.linalg.solve(gram + ridge * torch.eye(len(gram), device=gram.device), sums)

    def select_ridge(self, rows, targets, ridges):
        train_count = int(0.8 * len(rows))
        gram, sums = (
            rows[:train_count].T @ rows[:train_count],
            rows[:train_count].T @ targets[:train_count],
        )
        errors = [
            F.mse_loss(rows[train_count:] @ self.solve(gram, sums, r), targets[train_count:])
            for r in ridges
        ]
        return ridges[int(torch.stack(errors).argmin())]


class DilHyFs(SimpleCil):
    def build_network(self):
        """Build cilcore's network, which no library has, in torch's default memory format."""
        from cilcore_fusion.backbones import Fusion

        is_pretrained = self.recipe["backbone"]["resnet_pretrained"]
        options = Fusion.Options(gfnet_weights=None, resnet_pretrained=is_pretrained)
        fusion = Fusion(options, self.recipe["view"]["size"])
        fusion.load_pretrained()
        fusion.resnet.layout = torch.contiguous_format
        fusion.register_forward_hook(lambda _module, _inputs, features: features.pooled)
        return fusion.to(memory_format=torch.contiguous_format)

    def learn(self, rows, class_count):
        options, is_base = self.recipe["classifier"], not hasattr(self, "solver")
        if is_base:
            self.head = nn.Linear(512, class_count, bias=False, device=self.device)
            self.scale = nn.Parameter(torch.ones((), device=self.device))
            self.train(rows, [self.head.weight, self.scale], self.compute_focal_center_loss)
            self.solver = DenseRidge(torch.randn(512, options["projection"], device=self.device))
        pooled, labels = self.extract_features(random.sample(rows, len(rows)))
        with time_phase("solving"):
            solver, targets = self.solver, F.one_hot(labels, self.total_class_count).float()
            solver.accumulate_statistics(projected := solver.project_features(pooled), targets)
            if is_base:
                self.ridge = solver.select_ridge(projected, targets, options["ridges"])
            solution = solver.solve(solver.gram, solver.sums[:, :class_count], self.ridge)
            self.prototypes = F.normalize(solution, dim=0)

    def compute_focal_center_loss(self, pooled, labels, _is_exemplar):
        focal, center = self.recipe["loss"]
        logits = self.scale * F.normalize(pooled, dim=1) @ F.normalize(self.head.weight, dim=1).T
        cross_entropy = F.cross_entropy(logits, labels, reduction="none")
        focal_weight = (1 - (-cross_entropy.detach()).exp()) ** focal["focus"]
        same_class = (labels[:, None] == labels).float()
        squared_distances = (
            (pooled - same_class @ pooled / same_class.sum(dim=1, keepdim=True)).square().sum(dim=1)
        )
        return (focal_weight * cross_entropy).mean() + center[
            "weight"
        ] * squared_distances.mean() / 2

    def compute_scores(self, pooled):
        return self.solver.project_features(pooled) @ self.prototypes


def run_baseline(recipe, device, seed, ends, tasks, test):
    """Run one seed, and return its metrics. `ends` is the class count after each task."""
    torch.manual_seed(seed)
    random.seed(seed)
    is_fusion = recipe["backbone"]["use"] == "fusion"
    method = (DilHyFs if is_fusion else Aga if "align" in recipe else SimpleCil)(recipe, device)
    method.total_class_count, after_task = ends[-1], []
    for rows, class_count in zip(tasks, ends, strict=True):
        method.learn(rows, class_count)
        pooled, labels = method.extract_features([row for row in test if row[2] < class_count])
        with torch.no_grad():
            is_correct = (method.compute_scores(pooled).argmax(dim=1) == labels).float()
        after_task.append(100 * is_correct.mean().item())
    spans = zip([0, *ends], ends, strict=False)
    by_task = [100 * is_correct[(labels >= a) & (labels < b)].mean().item() for a, b in spans]
    return {"acc": np.mean(by_task), "average_accuracy": np.mean(after_task)}


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    runs = [
        run_baseline(job["recipe"], torch.device(job["device"]), **arguments)
        for arguments in job["runs"]
    ]
    print(json.dumps({"runs": runs, "seconds": phase_seconds}))
