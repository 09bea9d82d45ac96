"""The pose graph and its validation."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cunls_ros.backend.arrays import to_host
from cunls_ros.geometry import SE2, SE3
from cunls_ros.geometry.poses import Rigid


def _validate_indices(values: Any, name: str) -> Any:
    array = np.asarray(values)
    if array.size and (array.dtype.kind not in "iu" or array.min() < 0):
        raise ValueError(f"{name} must contain pose indices, which are non-negative integers")
    return array.astype(np.int64)


@dataclass(frozen=True, eq=False)
class PoseGraph:
    """Relative pose measurements. Poses are numbered from 0 in recording order.

    Attributes:
        edges: (n, 2) indices of each edge's first and second pose.
        steps: (n, 3, 3) or (n, 4, 4), each first_T_second.
        information: of each step's tangent, rotation first: (n, m, m), or (m, m) for all.
        poses: optional world_T_pose for every pose.
        fixed: the poses that are held constant; by default the first. A pose without edges is also constant.
        trusted: a mask of the edges that are never rejected; by default, the first between each two consecutive poses.
        ids: each pose's identifier in files and messages; by default its index.
        lines: an array of each edge's line number in its file, for messages.
    """

    edges: Any
    steps: Any
    information: Any
    poses: Any = None
    fixed: Any = field(default=(), kw_only=True)
    trusted: Any = field(default=None, kw_only=True)
    ids: Any = field(default=None, kw_only=True)
    lines: Any = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        store = functools.partial(object.__setattr__, self)
        store("edges", _validate_indices(self.edges, "edges"))
        store("fixed", _validate_indices(self.fixed, "fixed").ravel())
        if self.edges.shape[1:] != (2,) or not len(self.edges):
            raise ValueError(f"edges must have the shape (n, 2) and at least one row, got {self.edges.shape}")
        count = len(self.edges)
        store("steps", to_host(self.steps, "steps").astype(float))
        if self.steps.shape not in ((count, 3, 3), (count, 4, 4)):
            raise ValueError(f"steps must have the shape ({count}, 3, 3) or ({count}, 4, 4), got {self.steps.shape}")
        information, square = to_host(self.information, "information").astype(float), (self.group.dimension,) * 2
        if information.shape not in (square, (count, *square)):
            raise ValueError(f"information must have the shape {square} or {(count, *square)}, got {information.shape}")
        store("information", np.broadcast_to(information, (count, *square)))
        if self.poses is not None:
            store("poses", to_host(self.poses, "poses").astype(float))
            if self.poses.shape[1:] != self.group.shape:
                raise ValueError(f"poses must be {self.group.shape} matrices like the steps, got {self.poses.shape}")
        size = self._count_poses()
        store("ids", np.arange(size) if self.ids is None else np.asarray(self.ids))
        store("trusted", self._find_odometry_edges() if self.trusted is None else np.asarray(self.trusted))
        if self.trusted.shape != (count,) or self.trusted.dtype != bool:
            raise ValueError(f"trusted must be a mask of the {count} edges")
        self._check_values()

    @property
    def group(self) -> Rigid:
        return SE2 if self.steps.shape[1] == 3 else SE3

    @property
    def is_isolated(self) -> Any:
        """A mask of the poses that have a given value and no edge. They take no part in the optimization."""
        return (np.bincount(self.edges.ravel(), minlength=len(self.ids)) == 0) & (self.poses is not None)

    @property
    def anchors(self) -> Any:
        """The fixed poses that are not isolated, or else the first pose that is not."""
        is_isolated = self.is_isolated
        fixed = self.fixed[~is_isolated[self.fixed]]
        return fixed if len(fixed) else np.array([is_isolated.argmin()])

    @property
    def constant_poses(self) -> Any:
        """The indices of the poses that the optimization leaves unchanged."""
        return np.append(self.anchors, np.flatnonzero(self.is_isolated))

    def format_edge(self, edge: int) -> str:
        first, second = self.ids[self.edges[edge]]
        return f"{first} -> {second}" + ("" if self.lines is None else f" (line {self.lines[edge]})")

    def only(self, edges: Any, poses: Any = None) -> "PoseGraph":
        """The subgraph of these edges, given as a mask or as indices. `poses` replaces the graph's poses."""
        names = ("edges", "steps", "information", "trusted", *["lines"] * (self.lines is not None))
        selected = {name: getattr(self, name)[edges] for name in names}
        return replace(self, poses=self.poses if poses is None else poses, **selected)

    def _count_poses(self) -> int:
        min_size = max(self.edges.max(), self.fixed.max(initial=0)) + 1
        sizes = {len(each) for each in (self.poses, self.ids) if each is not None}
        if len(sizes) > 1:
            raise ValueError(f"poses and ids must have the same length, got {len(self.poses)} and {len(self.ids)}")
        size = int(sizes.pop() if sizes else min(min_size, 2 * len(self.edges)))
        if min_size > size:
            raise ValueError(f"pose index {min_size - 1} is out of range for at most {size} poses: number them from 0")
        return size

    def _find_odometry_edges(self) -> Any:
        ranks = np.cumsum(~self.is_isolated)[self.edges]
        consecutive = np.flatnonzero(abs(ranks[:, 0] - ranks[:, 1]) == 1)
        first = np.full(len(self.ids), len(self.edges))
        np.minimum.at(first, self.edges[consecutive].min(axis=1), consecutive)
        return np.bincount(first, minlength=len(self.edges) + 1)[:-1] > 0

    def _raise_for_edges(self, is_invalid: Any, message: str) -> None:
        if is_invalid.any():
            raise ValueError(f"the edge {self.format_edge(is_invalid.argmax())} {message}")

    def _check_values(self) -> None:
        self._raise_for_edges(self.edges[:, 0] == self.edges[:, 1], "joins a pose to itself")
        for name in ("steps", "information"):
            self._raise_for_edges(
                ~np.isfinite(getattr(self, name)).all(axis=(1, 2)), f"has {name} entries that are not finite"
            )
        if self.poses is not None and not np.isfinite(self.poses).all():
            raise ValueError("poses must be finite")
        for name, values in (("steps", self.steps), ("poses", self.poses)):
            if values is not None and (error := self.group.get_error(values)):
                raise ValueError(f"one of the {name} is not on {self.group!r}: {error}")
        size = abs(self.information).max(axis=(1, 2))
        asymmetry = abs(self.information - self.information.swapaxes(1, 2)).max(axis=(1, 2))
        self._raise_for_edges(asymmetry > 1e-5 * size, "has an information matrix that is not symmetric")
        self._raise_for_edges(size == 0, "has an information matrix of zeros")
        self._raise_for_edges(
            self._eigendecomposition[0][:, 0] < -1e-6 * size,
            "has an information matrix with a negative eigenvalue (are its entries in the format's order?)",
        )

    @functools.cached_property
    def _eigendecomposition(self) -> Any:
        return np.linalg.eigh(self.information)

    @property
    def sqrt_information(self) -> Any:
        values, vectors = self._eigendecomposition
        return np.sqrt(np.maximum(values, 0))[:, :, None] * vectors.swapaxes(1, 2)
