// Measures whether the inliers determine the states as well as the normal equations predict. Noise or a few outliers
// can give a degenerate problem full rank. solver/determinacy.py makes the decisions.
//
// A step is given in whitened coordinates, in which the normal equations of the sampled states are the identity.
#include "solver/linearize.h"
#include "solver/row_pack.h"

struct Determinacy {
  float covariance_scale = 1;  // infinite where the problem is degenerate
  float critical_count = 0;    // high-leverage rows that constrain the direction which depends on them most
  bool needs_critical_rows = false, has_low_leverage_fit = false;
  bool is_solid = false;  // the rows' points are far from any plane
  bool was_probed = false;
};

// As Fit in solver/determinacy.py.
struct Fit {
  Real values[5];

  FUNCTION Fit(const SolverContext& context, const CostTotals& totals)
      : values{Real(totals.inliers), Real(totals.inlier_squares), Real(totals.saved_squares),
               Real(context.arguments.min_residual_count), Real(context.arguments.sampled_count)} {}
  FUNCTION Real operator[](int k) const { return values[k]; }
};

#if CHECKED_DIMENSION
// The fields of ProbeSums in solver/determinacy.py.
constexpr int PROBE_SUM_COUNT = SUM_INFORMATION + triangle(CHECKED_DIMENSION);

// Writes the sampled states of SharedMemory::x, retracted by the step.
FUNCTION void take_whitened_step(const SolverContext& context, const Real* whitening, const Real* step,
                                 double* retracted) {
  Team::sync();
  context.for_each_state([&](auto group, int offset, int tangent_offset) INLINED {
    if (tangent_offset > CHECKED_DIMENSION) return;
    Real tangent[CHECKED_DIMENSION];
    unwhiten_step(whitening, step, tangent);
    UNROLL for (int k = 0; k < CHECKED_DIMENSION;
                ++k) if (k + 1 >= tangent_offset && k + 1 < tangent_offset + group.DIMENSION)
        context.memory.step[k + 1] = tangent[k];
    group.advance(context.memory.x + offset, context.memory.step + tangent_offset, retracted + offset);
  });
}

// Sums over the inliers of these tiles, into SharedMemory::buffer. With `is_full` the sums are over the grid. With
// `is_screen` they include the gradient and the information.
FUNCTION void probe_step(SolverContext& context, const Tiles& tiles, bool is_full, bool is_screen,
                         const Real* whitening, const Real* step, Real max_leverage) {
  static constexpr int D = CHECKED_DIMENSION;
  SharedMemory& memory = context.memory;
  take_whitened_step(context, whitening, step, memory.previous);
  SHORT_LOOP for (int k = Team::rank(); k < PROBE_SUM_COUNT; k += Team::SIZE) memory.buffer[k] = 0;
  Real origin[3] = {};
  if constexpr (HAS_POINTS)
    visit_row(context, memory.inlier_sample[0], [&](auto batch_type, auto rows, int row) INLINED {
      UNROLL for (int k = 0; k < 3; ++k) origin[k] = rows.at(row, batch_type.POINT_OFFSET + k);
    });
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    using BatchType = decltype(batch_type);
    static constexpr int M = BatchType::RESIDUALS, K = BatchType::TANGENT_SIZE;
    const Real threshold_sq = rows.term.threshold_sq;
    Real shared[BatchType::SHARED + 1];
    rows.load_shared(shared);
    rows.for_each_segment(tiles, [&](int begin, int end, const Links<BatchType>& links) INLINED {
      Real x[BatchType::AMBIENT_SIZE + 1], retracted[BatchType::AMBIENT_SIZE + 1];
      links.gather(memory.x, x), links.gather(memory.previous, retracted);
      SimdReal sums[PROBE_SUM_COUNT] = {};
      rows.for_each_row(begin, end, tiles, [&](int, const SimdReal* row, auto is_in_range) INLINED {
        SimdReal columns[M * (K + 1)], whitened[D * M] = {}, change[M] = {}, retracted_square, loss, weight;
        BatchType::linearize(x, row, shared, columns),
            BatchType::compute_square(retracted, row, shared, &retracted_square);
        const SimdReal square = dot<M>(columns, columns);
        const auto is_selected =
            logical_and(is_in_range, is_usable(square, dot<M * K>(columns + M, columns + M), threshold_sq, true));
        apply_loss<BatchType>(square, rows.term.loss_scale, loss, weight);
        weight = select(is_selected, weight, Real(0));
        UNROLL for (int k = 0; k < M * (K + 1); ++k) columns[k] = select(is_selected, columns[k], Real(0));
        UNROLL for (int column = 1; column <= K; ++column) {
          const int tangent_offset = links.get_index(column) - 1;
          UNROLL for (int d = 0; d < (BatchType::IS_IN_LANES ? tangent_offset + 1 : D); ++d)
              UNROLL for (int m = 0; m < M; ++m) whitened[d * M + m] +=
              columns[column * M + m] * whitening[tangent_offset * D + d];
        }
        UNROLL for (int k = 0; k < D * M; ++k) change[k % M] += whitened[k] * step[k / M];
        const SimdReal linear = weight * dot<M>(change, change);
        retracted_square = select(is_finite(retracted_square), retracted_square, threshold_sq);
        SimdReal excess = weight * (retracted_square - square - 2 * dot<M>(columns, change)) - linear;
        excess = select(logical_and(is_selected, is_finite(excess)), excess, Real(0));
        // Clamped, so that one row near a singularity of its residual, such as a match at the epipole, cannot dominate.
        const SimdReal predicted = broadcast<SimdReal>(dot<D>(step, step));
        if constexpr (IS_STRICT) excess = maximum(minimum(excess, predicted), predicted * Real(-0.25));
        const auto is_high = weight * dot<D * M>(whitened, whitened) > max_leverage;
        const auto is_critical = logical_and(is_high, linear > Real(CRITICAL_PERCENT * 0.01) * dot<D>(step, step));
        sums[SUM_COUNT] += select(is_selected, Real(1), Real(0));
        sums[SUM_LINEAR] += linear, sums[SUM_EXCESS] += excess;
        sums[SUM_ABSOLUTE_EXCESS] += maximum(excess, -excess);
        sums[SUM_CRITICAL_COUNT] += select(is_critical, Real(1), Real(0));
        sums[SUM_LOW_EXCESS] += select(is_high, Real(0), excess);
        if constexpr (HAS_POINTS) {
          const auto is_low = logical_and(is_selected, !is_high);
          SimdReal point[3];
          UNROLL for (int k = 0; k < 3; ++k) point[k] =
              select(is_low, row[BatchType::POINT_OFFSET + k] - origin[k], Real(0));
          sums[SUM_POINT_COUNT] += select(is_low, Real(1), Real(0));
          sums[SUM_POINT_GAIN] += select(is_low, dot<3 * M>(columns + 4 * M, columns + 4 * M), Real(0));
          UNROLL for (int a = 0; a < 3; ++a) {
            sums[SUM_POINTS + a] += point[a];
            UNROLL for (int b = 0; b <= a; ++b) sums[SUM_POINT_PRODUCTS + entry(a, b)] += point[a] * point[b];
          }
        }
        if (!is_screen) return;
        // With always-on batches, the other rows' information is the identity minus that of the high-leverage rows.
        weight = HAS_ALWAYS_ON ? select(is_high, -weight, Real(0)) : select(is_high, Real(0), weight);
        if constexpr (IS_STRICT)
          UNROLL for (int d = 0; d < D; ++d) sums[SUM_GRADIENT + d] += weight * dot<M>(whitened + d * M, columns);
        UNROLL for (int a = 0; a < D; ++a) UNROLL for (int b = 0; b <= a; ++b) sums[SUM_INFORMATION + entry(a, b)] +=
            weight * dot<M>(whitened + a * M, whitened + b * M);
      });
      Team::sum(sums, [&](int k, double value) INLINED { memory.buffer[k] += value; });
    });
  });
  Team::sync();
  if (is_full) context.grid.sum(memory.buffer, PROBE_SUM_COUNT);
  if constexpr (HAS_ALWAYS_ON) {
    SHORT_LOOP for (int d = Team::rank(); d < D; d += Team::SIZE) memory.buffer[SUM_INFORMATION + entry(d, d)] += 1;
    Team::sync();
  }
}

// Requires the eliminated system at SharedMemory::x. Nearly every problem passes the first stage, which reads a few
// tiles.
// With IS_STRICT, `low_leverage_fit` may get the state that the rows with low leverage give.
FUNCTION Determinacy check_determinacy(SolverContext& context, const CostTotals& totals, double* low_leverage_fit) {
  constexpr int D = CHECKED_DIMENSION, SUBSET_STAGE = 0, FULL_STAGE = 1, PROBE_STAGE = 2, PROBE_COUNT = 2 * (D + 2);
  constexpr int SUBSET_SIZE = Team::SIZE > 1 ? 128 : 48;
  const SharedMemory& memory = context.memory;
  Real factors[triangle(D + 1)], inverse[D], whitening[D * D], sums[PROBE_SUM_COUNT], scales[3];
  UNROLL for (int k = 0; k < triangle(D + 1); ++k) factors[k] = memory.system.A[k];
  UNROLL for (int k = 0; k < D; ++k) inverse[k] = memory.inverse[k + 1];
  const Fit fit(context, totals);
  compute_whitening(factors, inverse, whitening), choose_scales(fit, inverse, scales);
  const Real screen_length = scales[0], probe_length = scales[1], max_leverage = scales[2];
  // Probes go both ways along each axis, the most uncertain direction, and the one that depends on high leverage.
  Real increases[PROBE_COUNT], directions[3 * D], is_collinear = 0;
  UNROLL for (int k = 0; k < PROBE_COUNT; ++k) increases[k] = 1;
  // Rows with one residual are often inliers by chance, so all of them are screened.
  const int first_stage = HAS_ALWAYS_ON || context.arguments.min_residual_count == 1 ? FULL_STAGE : SUBSET_STAGE;
  NO_UNROLL for (int stage = first_stage; stage < PROBE_STAGE + PROBE_COUNT; ++stage) {
    const int probe = stage - PROBE_STAGE, axis = probe / 2;
    Real step[D], passes[2] = {};
    UNROLL for (int d = 0; d < D; ++d) {
      const Real direction = axis == D ? directions[d] : axis > D ? directions[D + d] : axis == d;
      step[d] = probe < 0 ? screen_length : direction * (probe % 2 ? -probe_length : probe_length);
    }
    const Tiles subset = {Team::subgroup(), Team::SUBGROUP_COUNT, maximum(int(totals.inliers) / SUBSET_SIZE, 1)};
    probe_step(context, stage == SUBSET_STAGE ? subset : Tiles::from_grid(context.grid), stage != SUBSET_STAGE,
               probe < 0, whitening, step, HAS_POINTS && probe == 0 ? Real(INF) : max_leverage);
    UNROLL for (int k = 0; k < PROBE_SUM_COUNT; ++k) sums[k] = memory.buffer[k];
    if (stage == SUBSET_STAGE) screen_subset(fit, sums, passes);
    else if (stage == FULL_STAGE) screen_all_rows(fit, sums, passes);
    else if (probe == 0) test_collinearity(fit, sums, &is_collinear);
    if (probe < 0 && passes[0] > 0) return {1, 0, false, false, stage == SUBSET_STAGE && passes[1] > 0};
    if (stage == FULL_STAGE) {
      choose_directions(whitening, sums, directions);
      double* information = context.get_result() + context.arguments.result_stride - MAX_RECORDED_COSTS - triangle(D);
      if (context.grid.block == 0) copy(information, memory.buffer + SUM_INFORMATION, triangle(D));
      if constexpr (IS_STRICT) take_whitened_step(context, whitening, directions + 2 * D, low_leverage_fit);
      if (passes[1] > 0) stage += PROBE_COUNT - 2;
    }
    const Real excess = axis > D ? sums[SUM_LOW_EXCESS] : sums[SUM_EXCESS];
    if (probe >= 0) increases[probe] = 1 + excess / (probe_length * probe_length);
  }
  Real result[2];
  assess_probes(fit, sums, increases, whitening, directions, result);
  return {is_collinear > 0 ? float(INF) : float(result[0]),
          float(sums[SUM_CRITICAL_COUNT]),
          result[1] > 0,
          IS_STRICT && sums[SUM_CRITICAL_COUNT] > 0,
          false,
          true};
}
#else
FUNCTION Determinacy check_determinacy(SolverContext&, const CostTotals&, double*) { return {}; }
#endif
