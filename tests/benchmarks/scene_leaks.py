"""Counts the test images that show a training image's scene, by an independent search.

    python tests/benchmarks/scene_leaks.py DATA OUT [FOLD_COUNT] [COPIES]

Each test image is matched by RootSIFT against two candidate lists of training images: those with
the most consistent nearest descriptors, and the nearest by DINOv2. OUT caches the features.
COPIES is a value of `data.copies`; "duplicates" shows what the scene search prevents.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import cv2
import numpy as np
import timm
import torch

import cilcore
from cilcore.data.source import load_source
from cilcore.events import ignore
from cilcore.recipe.loader import load_data

SIDE_LENGTH, FEATURE_COUNT, RATIO = 384, 1536, 0.85
CELL_COUNT, CANDIDATE_COUNT, INLIER_THRESHOLDS = 1024, 6, (15, 25)


def extract_sift(path):
    """Return RootSIFT descriptors [K, 128], and positions and frames [K, 2] as complex numbers."""
    image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
    image = cv2.resize(image, (SIDE_LENGTH, SIDE_LENGTH), interpolation=cv2.INTER_AREA)
    sift = cv2.SIFT_create(FEATURE_COUNT, contrastThreshold=0.01)
    keypoints, raw = sift.detectAndCompute(image, None)
    descriptors = np.zeros((FEATURE_COUNT, 128), np.float32)
    geometry = np.ones((FEATURE_COUNT, 2), np.complex64)
    for index, keypoint in enumerate(keypoints[:FEATURE_COUNT]):
        descriptors[index] = np.sqrt(raw[index] / max(raw[index].sum(), 1))
        frame = keypoint.size * np.exp(1j * np.radians(keypoint.angle))
        geometry[index] = complex(*keypoint.pt), frame
    return descriptors, geometry


@torch.no_grad()
def embed_images(paths):
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=112)
    images = np.stack(
        [
            cv2.resize(cv2.imread(str(path)), (112, 112), interpolation=cv2.INTER_AREA)
            for path in paths
        ]
    )
    batches = torch.from_numpy(images).flip(3).permute(0, 3, 1, 2).split(32)
    features = torch.cat([model.eval()((batch / 255 - 0.45) / 0.225) for batch in batches])
    return torch.nn.functional.normalize(features).numpy()


def assign_cells(descriptors):
    """Return the k-means cell of each of [M, 128] descriptors."""
    sample = descriptors[np.random.default_rng(0).choice(len(descriptors), 50 * CELL_COUNT)]
    centroids = sample[:CELL_COUNT].copy()
    for _ in range(5):
        np.add.at(centroids, (sample @ centroids.T).argmax(axis=1), sample)
        centroids /= np.linalg.norm(centroids, axis=1, keepdims=True).clip(1e-6)
    return np.concatenate(
        [(block @ centroids.T).argmax(axis=1) for block in np.array_split(descriptors, 1000)]
    )


def load_features(paths, cache_file):
    if not cache_file.exists():
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            descriptors, geometry = map(np.stack, zip(*pool.map(extract_sift, paths), strict=True))
        cells = assign_cells(descriptors.reshape(-1, 128))
        np.savez(cache_file, descriptors, geometry, cells, embed_images(paths))
    return np.load(cache_file).values()


def find_nearest_rows(descriptors, cells, is_test, is_train):
    """Return [N, K]: for each test descriptor, the nearest training descriptor in its cell."""
    flat, nearest = descriptors.reshape(-1, 128), np.full(len(cells), -1)
    rows = np.flatnonzero(flat.any(axis=1))
    rows = rows[np.argsort(cells[rows])]
    for members in np.split(rows, np.flatnonzero(np.diff(cells[rows])) + 1):
        queries, train_rows = (
            members[flag[members // FEATURE_COUNT]] for flag in (is_test, is_train)
        )
        if len(train_rows):
            nearest[queries] = train_rows[(flat[queries] @ flat[train_rows].T).argmax(axis=1)]
    return nearest.reshape(-1, FEATURE_COUNT)


def count_support(source, target, image_indices):
    """Return for each match how many others in its image follow its rotation and scale."""
    first, second = np.nonzero(image_indices[:, None] == image_indices)
    transform = target[:, 1] / source[:, 1]
    expected = transform[first] * (source[second, 0] - source[first, 0])
    agrees = np.abs(target[second, 0] - target[first, 0] - expected) < 0.3 * np.abs(expected)
    agrees &= np.abs(transform[second] / transform[first] - 1) < 0.4
    return np.bincount(first[agrees], minlength=len(image_indices))


def find_candidates_by_descriptors(geometry, index, nearest):
    is_found = nearest >= 0
    rows = nearest[is_found]
    image_indices = rows // FEATURE_COUNT
    support = count_support(geometry[index][is_found], geometry.reshape(-1, 2)[rows], image_indices)
    return list(dict.fromkeys(image_indices[np.argsort(-support)]))[:CANDIDATE_COUNT]


def count_inliers(descriptors, geometry, first, second):
    """Return the number of distinct positions that are inliers of a homography."""
    similarities, rows = descriptors[first] @ descriptors[second].T, np.arange(FEATURE_COUNT)
    partners = similarities.argmax(axis=1)
    best = similarities[rows, partners]
    is_match = similarities.max(axis=0)[partners] == best
    similarities[rows, partners] = 0
    is_match &= 1 - best < RATIO**2 * (1 - similarities.max(axis=1))
    source, target = geometry[first][is_match], geometry[second][partners[is_match]]
    if (
        len(source) < min(INLIER_THRESHOLDS)
        or count_support(source, target, np.zeros(len(source))).max() < 4
    ):
        return 0
    points = [np.c_[end[:, 0].real, end[:, 0].imag] for end in (source, target)]
    is_inlier = cv2.findHomography(*points, cv2.RANSAC, 3.0)[1][:, 0] > 0
    return min(len(np.unique(xy[is_inlier].round(), axis=0)) for xy in points)


def main(data, output_directory, fold_count=5, copies="all"):
    spec = load_data(data, cilcore.Registry()).with_options(split_seed=0, copies=copies)
    source = load_source("", spec, None, ignore)
    names = sorted({sample.picture for sample in source.samples})
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    paths, cache_file = [Path(data, name) for name in names], Path(output_directory, "features.npz")
    descriptors, geometry, cells, embeddings = load_features(paths, cache_file)
    print(f"{len(names):,} images in {len({sample.group for sample in source.samples}):,} groups")
    inlier_counts = []
    for fold in range(int(fold_count)):
        splits = source.split(attrs.evolve(spec.options, fold=fold))
        is_train, is_test = (np.isin(names, [s.picture for s in split]) for split in splits)
        nearest = find_nearest_rows(descriptors, cells, is_test, is_train)
        for index in np.flatnonzero(is_test):
            similar = np.argsort(-(embeddings @ embeddings[index]) * is_train)[:CANDIDATE_COUNT]
            candidates = {
                *similar,
                *find_candidates_by_descriptors(geometry, index, nearest[index]),
            }
            count, other = max(
                (count_inliers(descriptors, geometry, index, o), o) for o in candidates
            )
            inlier_counts.append(count)
            if count >= min(INLIER_THRESHOLDS):
                print(f"{names[index]} ~ {names[other]}: {count} inliers", file=sys.stderr)
        counts = np.array(inlier_counts)
        rates = (f"{100 * np.mean(counts >= n):.1f}% at {n} inliers" for n in INLIER_THRESHOLDS)
        print(f"folds 0 to {fold}: of {len(counts):,} test images,", ", ".join(rates), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
