"""Provides the linear algebra that heads, losses and solvers share.

Shapes use N for the sample count, B for the batch size, C for the class count and d for
feature_dim. H is an [N, d] feature matrix, G = HᵀH is its Gram matrix, and λ is the ridge.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cilcore.runtime import distributed
from cilcore.structures import Outputs

BLOCK = 1024
"""The number of rows that `add_gram` converts to float64 at a time."""


def gram_of(rows: Tensor) -> Tensor:
    """Compute the Gram matrix HᵀH in float64.

    Under torchrun this is a collective: every rank passes the same rows, and sums one shard.

    Args:
        rows: H [N, d], in any floating-point dtype.

    Returns:
        G [d, d].
    """
    return add_gram(rows.new_zeros(rows.shape[1], rows.shape[1], dtype=torch.float64), rows)


def add_gram(gram: Tensor, rows: Tensor) -> Tensor:
    """Add `gram_of(rows)` to `gram` in place. Under torchrun this is a collective too.

    Args:
        gram: A symmetric float64 matrix [d, d].
        rows: H [N, d].

    Returns:
        `gram`.
    """
    if distributed.get_process_group().rank:
        gram.zero_()  # Only rank 0 contributes the existing matrix to the all-reduce.
    # Only the blocks up to the diagonal are computed, which is half the work.
    starts = range(0, len(gram), BLOCK // 2)
    for block in distributed.get_rank_shard(rows.split(BLOCK)):
        float64_block = block.double()
        for start in starts:
            stop = start + starts.step
            gram[start:stop, :stop].addmm_(float64_block[:, start:stop].T, float64_block[:, :stop])
    for start in starts:
        gram[:start, start : start + starts.step] = gram[start : start + starts.step, :start].T
    return distributed.all_reduce_sum(gram)


def solve_ridge(gram: Tensor, right_side: Tensor, ridge: float) -> Tensor:
    """Solve a ridge regression by Cholesky factorization, or else by the pseudoinverse.

    Args:
        gram: G [d, d], in float64. It is not modified.
        right_side: The right-hand side R [d, C], such as HᵀY.
        ridge: λ. With 0, the result is the minimum-norm least-squares solution.

    Returns:
        (G + λI)⁻¹ R [d, C].
    """
    if ridge > 0:
        # Factorize in place, in column-major order: at d = 10,000, copies would double the time.
        factor, error_code = _add_ridge(gram, ridge).mT, gram.new_zeros((), dtype=torch.int32)
        torch.linalg.cholesky_ex(factor, out=(factor, error_code))
        # The factorization fails if G is singular and λ is below its rounding error.
        if not error_code:
            intermediate = torch.linalg.solve_triangular(factor, right_side, upper=False)
            solution: Tensor = torch.linalg.solve_triangular(factor.mT, intermediate, upper=True)
            return solution
    inverse: Tensor = torch.linalg.pinv(_add_ridge(gram, ridge), hermitian=True)
    return inverse @ right_side


def _add_ridge(gram: Tensor, ridge: float) -> Tensor:
    """Return G + λI as a new contiguous matrix."""
    shifted = gram.clone(memory_format=torch.contiguous_format)
    shifted.diagonal().add_(ridge)
    return shifted


def class_sums(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Sum the features of each class.

    Args:
        features: [N, d].
        labels: [N] class indices.
        classes: The class count C.

    Returns:
        [C, d] sums, which are zero for a class with no sample.
    """
    return F.one_hot(labels, classes).to(features.dtype).T @ features


def with_rows(matrix: Tensor, rows: int) -> Tensor:
    """Zero-pad a tensor along its first dimension, typically to add rows for new classes.

    Args:
        matrix: [n, ...].
        rows: The row count of the result, at least n.

    Returns:
        A new tensor [rows, ...].
    """
    return torch.cat([matrix, matrix.new_zeros(rows - len(matrix), *matrix.shape[1:])])


def update_running_means(
    means: Tensor, counts: Tensor, batch_means: Tensor, batch_counts: Tensor | int
) -> tuple[Tensor, Tensor, Tensor]:
    """Merge a batch into running means, by the pairwise update of Chan et al.

    Args:
        means: [..., d] running means.
        counts: [...] numbers of samples in them.
        batch_means: [..., d] means of the batch.
        batch_counts: [...] numbers of samples in those, or one int. torch divides an int by a
            tensor through its reciprocal, so the two types can round differently.

    Returns:
        The updated means [..., d], the shifts `batch_means - means` [..., d], and the batch's
        fractions of the updated counts [...]. The scatter matrix of each mean grows by that of
        the batch, plus count * fraction * shift shiftᵀ.
    """
    shifts = batch_means - means
    fractions = batch_counts / (counts + batch_counts).clamp(min=1)
    return means + fractions[..., None] * shifts, shifts, fractions


class ClassMoments(nn.Module):
    """Accumulates each class's sample count, mean and, optionally, covariance."""

    counts: Tensor
    """[C] sample counts."""
    means: Tensor
    """[C, d] class means."""
    scatters: Tensor
    """[C, d, d] centered scatter matrices, or [C, 0, 0] without covariances."""

    def __init__(self, width: int, dtype: torch.dtype, with_covariances: bool = False) -> None:
        """Create the moments of zero classes. Call `grow` before `add`.

        Args:
            width: The feature dimension d (feature_dim).
            dtype: The floating-point dtype of the module buffers.
            with_covariances: Whether to accumulate `scatters`, which `covariances` requires.
        """
        super().__init__()
        scatter_dim = width if with_covariances else 0
        for name, shape in {
            "counts": [],
            "means": [width],
            "scatters": [scatter_dim, scatter_dim],
        }.items():
            self.register_buffer(name, torch.zeros(0, *shape, dtype=dtype))

    def grow(self, classes: int) -> None:
        """Resize the buffers. Added classes have no samples.

        Args:
            classes: The total class count. 0 resets all statistics.
        """
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, with_rows(buffer[:classes], classes))

    def add(self, features: Tensor, labels: Tensor) -> None:
        """Update the moments with a batch of samples.

        Args:
            features: [N, d].
            labels: [N] class indices, below the count passed to `grow`.
        """
        for label in labels.unique().tolist():
            rows = features[labels.to(features.device) == label].to(self.means)
            self.means[label], shift, fraction = update_running_means(
                self.means[label], self.counts[label], rows.mean(dim=0), len(rows)
            )
            if self.scatters.shape[1]:
                centered = rows - rows.mean(dim=0)
                between_scatter = self.counts[label] * fraction * shift.outer(shift)
                self.scatters[label] += centered.T @ centered + between_scatter
            self.counts[label] += len(rows)

    def covariances(self) -> Tensor:
        """Return [C, d, d] unbiased covariances (divisor N - 1), zero for a single sample."""
        return self.scatters / (self.counts - 1).clamp(min=1)[:, None, None]


def cosines(rows: Tensor, prototypes: Tensor) -> Tensor:
    """Compute pairwise cosine similarities.

    Args:
        rows: [B, d] features.
        prototypes: [C, d] class prototypes. Neither input needs to be normalized.

    Returns:
        [B, C] similarities.
    """
    return F.normalize(rows, dim=-1) @ F.normalize(prototypes, dim=-1).mT


def grown(weight: Tensor, fresh: Tensor) -> nn.Parameter:
    """Extend a weight with rows for new classes, and preserve its trained rows.

    Args:
        weight: The current weight [n, ...].
        fresh: Initial values [m, ...], with m >= n. Only the rows from index n on are used.

    Returns:
        A new parameter [m, ...] on the device of `weight`.
    """
    return nn.Parameter(torch.cat([weight.detach(), fresh[len(weight) :].to(weight.device)]))


def cosine_to_prototype(outputs: Outputs, labels: Tensor) -> Tensor:
    """Compute the cosine similarity between each embedding and its class's prototype.

    Args:
        outputs: The outputs of a head that provides "prototypes", which have unit length.
        labels: [B] class indices.

    Returns:
        [B] similarities.
    """
    assert outputs.prototypes is not None, 'the caller must declare that it needs "prototypes"'
    return (F.normalize(outputs.embedding, dim=1) * outputs.prototypes[labels]).sum(dim=1)


def left_out_ridge_scores(scores: Tensor, labels: Tensor, leverages: Tensor) -> Tensor:
    """Compute the leave-one-out scores of a ridge regression to one-hot classes, in closed form.

    Args:
        scores: [N, C] scores of fitted samples.
        labels: [N] class indices.
        leverages: [N] values of hᵀ (G + λI)⁻¹ h, for each sample's features h.

    Returns:
        [N, C] scores, each as if its sample had not been fitted.
    """
    leverages = leverages.clamp(max=1 - 1e-12)[:, None]
    return (scores - leverages * F.one_hot(labels, scores.shape[1])) / (1 - leverages)


def batch_groups(groups: Tensor) -> Iterator[Tensor]:
    """Yield the row indices of [N] group keys, as a [G, n] tensor for each group size n."""
    _, inverse, sizes = groups.unique(return_inverse=True, return_counts=True)
    order = inverse.argsort(stable=True)
    for size in sizes.unique().tolist():
        yield order[sizes[inverse[order]] == size].view(-1, size)


def factor_downdate(rows: Tensor) -> Tensor:
    """Return F [..., k, r] with (I - ZᵀZ)⁻¹ = I + F Fᵀ, for Z = `rows` [..., n, k].

    This is the Woodbury identity for removing n whitened rows from a scatter matrix. Pass Zᵀ to
    invert I - Z Zᵀ. The rank r is min(n, k).
    """
    _, singular_values, axes = torch.linalg.svd(rows, full_matrices=False)
    leverages = singular_values.square().clamp(max=1 - 1e-12)
    factor: Tensor = axes.mT * (leverages / (1 - leverages)).sqrt()[..., None, :]
    return factor


def score_held_out_ridge_groups(
    gram: Tensor, sums: Tensor, ridge: float, rows: Tensor, labels: Tensor, groups: Tensor
) -> Tensor:
    """Return the [N, C] leave-group-out scores of a ridge regression to one-hot classes.

    Args:
        gram: HᵀH [d, d], over all fitted samples.
        sums: Their class sums YᵀH [C, d].
        ridge: λ.
        rows: [N, d] fitted samples, with every member of each group.
        labels: [N] class indices.
        groups: [N] group keys.
    """
    whitened, whitened_sums = _whiten(gram, ridge, torch.cat([rows, sums])).split(
        [len(rows), len(sums)]
    )
    scores: Tensor = whitened @ whitened_sums.T
    residuals = F.one_hot(labels, len(sums)) - scores
    for indices in batch_groups(groups):
        factor = factor_downdate(whitened[indices].mT)
        scores[indices] -= factor @ (factor.mT @ residuals[indices])
    return scores


def _whiten(gram: Tensor, ridge: float, rows: Tensor) -> Tensor:
    """Return Z with Z Zᵀ = H (G + λI)⁻¹ Hᵀ for H = `rows`, by the inverse of `solve_ridge`."""
    factor, error_code = torch.linalg.cholesky_ex(_add_ridge(gram, ridge), upper=True)
    if ridge > 0 and not error_code:
        whitened: Tensor = torch.linalg.solve_triangular(factor, rows, upper=True, left=False)
        return whitened
    eigenvalues, eigenvectors = torch.linalg.eigh(_add_ridge(gram, ridge))
    is_significant = (
        eigenvalues > len(eigenvalues) * torch.finfo(eigenvalues.dtype).eps * eigenvalues[-1]
    )
    inverse_root: Tensor = eigenvectors * torch.where(is_significant, eigenvalues.rsqrt(), 0)
    return rows @ inverse_root
