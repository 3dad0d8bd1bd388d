"""Implements the simplex ETF head. Equation numbers are those of the AGA paper."""

import math
from typing import Literal

import attrs
import torch
from torch import Tensor, nn

from cilcore import Features, Head, InputError, Outputs, option

MIN_VERTEX_COUNT = 3
"""Two vertices span only a line: after alignment every cosine is ±1, and the gradient is zero."""


def simplex_frame(vertex_count: int, feature_dim: int) -> Tensor:
    """Generate a random simplex equiangular tight frame (equation 1, transposed).

    Returns:
        [K, d] unit vectors, for K = `vertex_count` and d = `feature_dim`. Each pair has a cosine
        of -1 / (K - 1) (equation 2).
    """
    basis: Tensor = torch.linalg.qr(torch.randn(feature_dim, vertex_count, dtype=torch.float64)).Q
    centering = torch.eye(vertex_count, dtype=torch.float64) - 1 / vertex_count
    scale = math.sqrt(vertex_count / (vertex_count - 1))
    return (scale * basis @ centering).T.float().contiguous()


class Dga(nn.Module):
    """The decoupled geometric adapter: a residual MLP, initialized to the identity."""

    @attrs.frozen(kw_only=True)
    class Options:
        use: Literal["dga"] = option("dga", "The decoupled geometric adapter, h + MLP(h).")
        hidden: int | None = option(None, "The MLP's hidden dimension. Default: d.", minimum=1)

    def __init__(self, options: Options, feature_dim: int) -> None:
        super().__init__()
        hidden_dim = options.hidden or feature_dim
        output_layer = nn.Linear(hidden_dim, feature_dim)
        nn.init.zeros_(output_layer.weight)
        nn.init.zeros_(output_layer.bias)
        self.mlp = nn.Sequential(nn.Linear(feature_dim, hidden_dim), nn.GELU(), output_layer)

    def forward(self, pooled: Tensor) -> Tensor:
        """Return h + MLP(h) [B, d], for features h [B, d] (equation 5)."""
        residual: Tensor = self.mlp(pooled)
        return pooled + residual


class EtfHead(Head):
    """Scores z = P · adapter(h) against the fixed vertices of a simplex equiangular tight frame.

    With an [align] solver, P is refitted for every task and the frame grows as classes arrive.
    Without one, P is the identity, and the frame is fixed at `capacity` vertices.

    Attributes:
        frame: The vertices, [K, d].
        alignment: The projection P [d, d], or None without an [align] solver.
    """

    @attrs.frozen(kw_only=True)
    class Options(Head.Options):
        capacity: int = option(MIN_VERTEX_COUNT, "The initial number of vertices.", minimum=1)
        adapter: Dga.Options | None = option(None, "A trainable adapter, applied before P.")

    provides = frozenset({"prototypes", "alignment"})
    frame: Tensor
    alignment: Tensor | None

    def __init__(self, options: Options, width: int, aligned: bool) -> None:
        super().__init__(options, width, aligned)
        vertex_count = max(options.capacity, MIN_VERTEX_COUNT)
        if vertex_count > width:
            raise InputError(
                f"head.capacity: the vertex count must be at most the backbone's feature "
                f"dimension {width}, got {vertex_count}"
            )
        self.class_count = 0
        self.register_buffer("frame", simplex_frame(vertex_count, width))
        self.register_buffer("alignment", torch.eye(width) if aligned else None)
        self.adapter = Dga(options.adapter, width) if options.adapter else nn.Identity()

    @classmethod
    def has_parameters(cls, options: Options) -> bool:
        return options.adapter is not None

    def check_classes(self, classes: int) -> None:
        vertex_count, feature_dim = self.frame.shape
        if classes > feature_dim:
            raise InputError(
                f"the etf head supports at most {feature_dim} classes (the backbone's feature "
                f"dimension), got {classes}"
            )
        if self.alignment is None and classes > vertex_count:
            raise InputError(
                "head.capacity: without an [align] solver, the etf head supports at most "
                f"{vertex_count} classes, got {classes}; increase head.capacity"
            )
        if self.alignment is not None and classes < 2:
            raise InputError(
                "stream.tasks: an aligned etf head needs two or more classes in its base task, "
                f"got {classes}; alignment would map every feature to one vertex, where the "
                "gradient is zero"
            )

    def grow(self, classes: int) -> None:
        self.class_count = classes
        if classes > len(self.frame):
            self.frame = simplex_frame(classes, self.frame.shape[1]).to(self.frame.device)

    def adapt(self, pooled: Tensor) -> Tensor:
        adapted: Tensor = self.adapter(pooled)
        return adapted

    def align(self, linear_map: Tensor) -> None:
        """Set P [d, d] from a ridge regression to one-hot labels Y (equation 4).

        The equation's targets are W·Y, so P is the vertices W [d, C] times `linear_map` [C, d].
        """
        vertices = self.frame[: self.class_count].to(linear_map.device).double()
        self.alignment = (vertices.T @ linear_map).float().to(self.frame.device)

    def forward(self, features: Features) -> Outputs:
        """Return z = P · adapter(h) [B, d] (equation 6) and its logits [B, C] (section 2.3)."""
        adapted = self.adapt(features.pooled)
        embedding = adapted if self.alignment is None else adapted @ self.alignment.T
        prototypes = self.frame[: self.class_count]
        return Outputs(features, embedding @ prototypes.T, embedding, prototypes)
