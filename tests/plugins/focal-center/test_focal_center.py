import numpy as np
import pytest
import torch

from cilcore import Batch, Features, Outputs
from cilcore_focal_center.head import CosineHead
from cilcore_focal_center.losses import Center, Focal


def compute_loss_and_gradient(loss, array, labels):
    """Evaluate `loss` with `array` as both the logits and the features."""
    tensor = torch.tensor(array, requires_grad=True)
    value = loss(
        Batch(None, torch.tensor(labels), None), Outputs(Features(tensor), tensor, None), None
    )
    value.backward()
    return value.item(), tensor.grad.numpy()


@pytest.mark.parametrize("focus", [0.0, 0.5, 2.0])
def test_focal_matches_equation_3_with_detached_weight(focus):
    logits, labels = np.random.default_rng(0).normal(size=(4, 3)), [0, 2, 1, 1]
    probabilities = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    true_class_probabilities = probabilities[range(4), labels]
    weights = (1 - true_class_probabilities) ** focus
    value, gradient = compute_loss_and_gradient(Focal(Focal.Options(focus=focus)), logits, labels)
    assert value == pytest.approx(np.mean(-weights * np.log(true_class_probabilities)))
    assert gradient == pytest.approx(weights[:, None] * (probabilities - np.eye(3)[labels]) / 4)


def test_focal_gradient_is_finite_at_probability_one():
    value, gradient = compute_loss_and_gradient(Focal(Focal.Options()), [[1e4, 0.0]], [0])
    assert (value, gradient.tolist()) == (0, [[0, 0]])


def test_center_loss_matches_reference_value():
    features = [[0.0, 0.0], [9.0, 9.0], [2.0, 4.0]]
    value, gradient = compute_loss_and_gradient(Center(Center.Options()), features, [5, 0, 5])
    assert value == pytest.approx((5 + 0 + 5) / 2 / 3)
    assert gradient == pytest.approx(np.array([[-1, -2], [0, 0], [1, 2]]) / 3)


def test_cosine_head_preserves_weights_on_grow():
    head = CosineHead(CosineHead.Options(scale=2), 2, aligned=True)
    head.grow(2)
    head.align(torch.tensor([[5.0, 0.0], [0.0, -0.1]]))
    head.grow(3)
    logits = head(Features(torch.tensor([[3.0, 4.0]]))).logits
    assert logits.shape == (1, 3)
    assert logits[0, :2].tolist() == pytest.approx([1.2, -1.6])
