"""Solves a system's normal equations, and finds their null space."""

from typing import Any

import numpy as np

from cunls_ros.solver.sparse.cholesky import Cholesky
from cunls_ros.solver.sparse.pattern import BlockPattern
from cunls_ros.solver.sparse.rows import Rows, Task
from cunls_ros.solver.sparse.system import System

_WORK_PER_COUPLING = 60  # times a state's dimension cubed: about ten iterations of conjugate gradients
_MAX_GRADIENT_STEPS = 30
_MIN_EIGENVALUE = 1e-13  # of a block with a unit diagonal
_MIN_NULL_COMPONENT = 1e-6  # of the largest


class NormalEquations:
    """An ordering is reused while it covers all rows with a nonzero weight.

    Outliers couple distant states, and a few hundred of them make the factors dense. So an approximate factorization
    includes only the sampled rows of highest weight that fit a work budget, and preconditions conjugate gradients.
    """

    cholesky: Cholesky

    def __init__(self, system: System) -> None:
        self._system = system
        self._budget = _WORK_PER_COUPLING * (len(system.row_of_pair) + len(system.sizes)) * system.sizes.mean() ** 3
        self._covered: Any = None
        self._max_covered_count = system.sampled_count  # the number of sampled rows that last fit the budget
        self._ordered_row_count = 0  # the number of rows with a nonzero weight at the last ordering

    def _update_pattern(self, weights: Any, is_approximate: bool) -> None:
        system, is_weighted = self._system, weights > 0
        count = int(is_weighted.sum())
        if self._covered is not None and not (is_weighted & ~self._covered)[system.row_of_pair].any():
            is_cheap = self.cholesky.work < self._budget / 10
            if is_cheap or count >= 0.9 * self._ordered_row_count:
                self._covered = self._covered | is_weighted
                return
        order = np.argsort(-weights[: system.sampled_count], kind="stable")
        candidate_count = int(is_weighted[: system.sampled_count].sum())
        covered_count = (
            min(candidate_count, self._max_covered_count * 5 // 4 + 8) if is_approximate else candidate_count
        )
        while True:
            covered = np.arange(len(weights)) >= system.sampled_count
            covered[order[:covered_count]] = True
            pattern = BlockPattern(system.sizes, system.pairs[:, covered[system.row_of_pair]])
            if not (is_approximate and covered_count) or pattern.work <= self._budget:
                break
            covered_count = covered_count * 3 // 4
        self._max_covered_count = covered_count if covered_count < candidate_count else system.sampled_count
        self.cholesky, self._covered, self._ordered_row_count = Cholesky(pattern), covered, count

    def factor(self, damping: float = 0.0, *, is_approximate: bool = False) -> bool:
        """Factors at the current state and weights. `is_approximate` needs always-on rows that determine the states."""
        system = self._system
        self._weights, self._damping = system.weights * np.maximum(system.loss_derivatives, 0), damping
        self._update_pattern(system.weights, is_approximate)
        self._is_exact = not self._weights[~self._covered].any()
        matrix = self.cholesky
        matrix.values.fill(0)
        pattern = {"starts": matrix.starts, "entries": matrix.entries}
        system.run(Task.ASSEMBLE, self._weights * self._covered, output=matrix.values, **pattern)
        return matrix.factor(damping)

    def compute_step(self) -> tuple[Any, float]:
        """Returns the step to the quadratic model's minimum, and the predicted cost decrease."""
        negative_gradient = -self._system.multiply(self._weights)
        step = (
            self.cholesky.solve(negative_gradient)
            if self._is_exact
            else self._run_conjugate_gradients(negative_gradient)
        )
        return step, float(step @ negative_gradient + self._damping * (step * step) @ self.cholesky.diagonal)

    def _run_conjugate_gradients(self, residual: Any) -> Any:
        """Conjugate gradients, preconditioned by the factors. They stop when the cost decrease stalls."""
        step, direction, inner_product, gain = np.zeros_like(residual), np.zeros_like(residual), 1.0, 0.0
        for count in range(1, _MAX_GRADIENT_STEPS + 1):
            preconditioned = self.cholesky.solve(residual)
            previous_inner_product, inner_product = inner_product, residual @ preconditioned
            direction = preconditioned + inner_product / previous_inner_product * direction
            product = (
                self._system.multiply(self._weights, direction) + self._damping * self.cholesky.diagonal * direction
            )
            if not (curvature := direction @ product) > 0:
                return step
            length = inner_product / curvature
            step, residual, gain = step + length * direction, residual - length * product, gain + length * inner_product
            if count * length * inner_product < 0.02 * gain:
                return step
        self._budget *= 2
        return step

    def is_determined(self, gauge_freedom: int) -> bool:
        """Whether the null space of the factored rows has at most `gauge_freedom` dimensions.

        Pivots are insufficient: those of a long chain are as small as rounding errors. Instead, vectors are projected
        on the null space and multiplied by J, which has twice the significant digits of J' J.
        """
        system, root = self._system, np.sqrt(self.cholesky.diagonal)
        if gauge_freedom >= system.is_referenced.sum():
            return True
        vectors = self._project_on_null_space(gauge_freedom + 1)
        curvature = max(vector @ system.multiply(self._weights, vector) for vector in vectors / root)
        return bool(curvature > (1e-14 if system.is_numeric else 1e-19))

    def find_unconstrained_states(self, gauge_freedom: int) -> Any:
        """After `is_determined` was false: a mask of the states that the null space moves.

        A gauge freedom moves all states. So with one, it holds those that are undetermined given all others, if any.
        """
        system = self._system
        firsts = np.cumsum(system.sizes) - system.sizes
        if gauge_freedom:
            blocks = system.compute_diagonal_blocks(self._weights, np.ones(len(firsts), bool))
            scales = np.maximum(np.sqrt(np.einsum("nii->ni", blocks)), 1e-150)
            ranks = (np.linalg.eigvalsh(blocks / scales[:, None] / scales[:, :, None]) > _MIN_EIGENVALUE).sum(axis=1)
            if (is_singular := (ranks < system.sizes) & system.is_referenced[firsts]).any():
                return is_singular
        magnitudes = np.maximum.reduceat(abs(self._project_on_null_space(gauge_freedom + 1)).max(axis=0), firsts)
        return magnitudes > _MIN_NULL_COMPONENT * magnitudes.max()

    def _project_on_null_space(self, count: int) -> Any:
        """Orthonormal vectors, scaled by the diagonal's root, that span up to `count` dimensions of the null space."""
        system, root = self._system, np.sqrt(self.cholesky.diagonal)
        vectors = np.sin(np.outer(np.arange(1.0, count + 1), np.arange(1.0, len(root) + 1) ** 1.5))
        vectors *= system.is_referenced
        for _ in range(4):
            for vector in vectors:
                vector -= root * self.cholesky.solve(system.multiply(self._weights, vector / root))
            vectors[:, system.is_referenced] = np.linalg.qr(vectors[:, system.is_referenced].T)[0].T
        return vectors

    def compute_residual_covariances(self, batch: Rows, mask: Any) -> Any:
        """For the rows of a batch in `mask`, the covariance J (J' W J)^-1 J' that the states' uncertainty causes."""
        factors, residuals = self.cholesky.get_factors(), batch.columns.shape[2]
        result = np.zeros((len(mask), residuals, residuals))
        workspace = np.zeros((self._system.layout.dimension, residuals))
        batch.run(Task.RESIDUAL_COVARIANCE, weights=mask.astype(float), input=workspace, output=result, **factors)
        return result[mask]

    def sample_residual_noise(self, batch: Rows, sample_count: int) -> Any:
        """Samples a batch's post-fit residuals for unit noise on all rows. The shape is (rows, samples, residuals)."""
        system, generator = self._system, np.random.default_rng(0)
        gradients = np.zeros((sample_count, system.layout.dimension + 1))  # constant states use the last entry
        for each in system.batches:
            rows, _, residuals = each.columns.shape
            noise = generator.standard_normal((rows, sample_count, residuals))
            row_gradients = (
                noise @ each.columns[:, 1:].swapaxes(1, 2) * np.sqrt(self._weights[each.span])[:, None, None]
            )
            indices = each.get_column_indices().ravel() % gradients.shape[1]
            for gradient, row_gradient in zip(gradients, row_gradients.swapaxes(0, 1), strict=True):
                gradient += np.bincount(indices, row_gradient.ravel(), len(gradient))
            if each is batch:
                batch_noise = noise
        steps = np.array([np.append(self.cholesky.solve(gradient[:-1]), 0) for gradient in gradients])
        return batch_noise - steps.T[batch.get_column_indices()].swapaxes(1, 2) @ batch.columns[:, 1:]
