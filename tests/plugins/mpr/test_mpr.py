import numpy as np
import pytest
import torch

from cilcore import Batch, Outputs
from cilcore_mpr.loss import Mpr, mpr


def compute_loss_and_gradient(embeddings, prototypes, labels, from_memory, **options):
    embedding = torch.tensor(embeddings, requires_grad=True)
    batch = Batch(None, torch.tensor(labels), torch.tensor(from_memory))
    outputs = Outputs(None, None, embedding, torch.tensor(prototypes))
    value = Mpr(Mpr.Options(**options))(batch, outputs, None)
    value.backward()
    return value.item(), embedding.grad.numpy()


@pytest.mark.parametrize("from_memory", [[1, 0, 0, 1, 0], [0] * 5, [1] * 5])
def test_loss_and_gradient_match_equation_9(from_memory):
    rng, delta, gamma = np.random.default_rng(0), 0.15, 0.3
    embeddings = rng.normal(size=(5, 7))
    prototypes = rng.normal(size=(3, 7))
    labels = [0, 2, 1, 1, 2]
    prototypes /= np.linalg.norm(prototypes, axis=1, keepdims=True)

    expected_loss, expected_gradient = 0, np.zeros_like(embeddings)
    for row, is_exemplar in enumerate(from_memory):
        prototype, norm = prototypes[labels[row]], np.linalg.norm(embeddings[row])
        cosine = embeddings[row] @ prototype / norm
        weight = (gamma if is_exemplar else 1 - gamma) / from_memory.count(is_exemplar)
        error = cosine - (1 + delta if is_exemplar else 1)
        expected_loss += weight * error**2 / 2
        expected_gradient[row] = (
            weight * error * (prototype - cosine * embeddings[row] / norm) / norm
        )

    mask = [bool(is_exemplar) for is_exemplar in from_memory]
    loss, gradient = compute_loss_and_gradient(
        embeddings, prototypes, labels, mask, margin=delta, memory_weight=gamma
    )
    assert loss == pytest.approx(expected_loss)
    assert gradient == pytest.approx(expected_gradient)


def test_exemplar_gradient_at_prototype():
    """The gradient is -δ with respect to the cosine, and zero with respect to the embedding."""
    cosine = torch.ones(1, requires_grad=True)
    mpr(cosine, torch.tensor([True]), margin=0.1, memory_weight=1).backward()
    assert cosine.grad.item() == pytest.approx(-0.1)
    value, gradient = compute_loss_and_gradient(
        [[2.0, 0.0]], [[1.0, 0.0]], [0], [True], memory_weight=1
    )
    assert value == pytest.approx(0.1**2 / 2, rel=1e-5)
    assert gradient == pytest.approx(np.zeros((1, 2)), abs=1e-7)
