// Graduated non-convexity by one team, around a global weighted solver. That solver needs only the rows' moments, so a
// step is one pass over the rows. The weights are not stored: GncLoss derives them from SharedMemory::x.
#include "solver/gnc_schedule.h"
#include "solver/score.h"

// The rows of one attempt: a bounded subset of each batch, or a table that replaces the only batch.
struct RowSubset {
  unsigned key;
  float fraction = 1;  // the probability that a row is included in the first solve
  Real* table = nullptr;
  int count = 0;
  Real center[3] = {}, radius_sq = INF;  // a ball that must contain the source points

  // Calls visit(values, shared values, mask of the lanes in the subset, squared residual in squared thresholds).
  template <class BatchType, class F>
  FUNCTION void for_each_row(const SolverContext& context, Rows<BatchType> rows, F visit) const {
    if (table) rows.tiles = table;
    const int end = table ? count : rows.term.count;
    const Real inverse_threshold_sq = 1 / rows.term.threshold_sq;
    Real x[BatchType::AMBIENT_SIZE], shared[BatchType::SHARED + 1];
    UNROLL for (int k = 0; k < BatchType::AMBIENT_SIZE; ++k) x[k] = context.memory.x[k];
    rows.load_shared(shared);
    const Tiles tiles = {Team::subgroup(), Team::SUBGROUP_COUNT, (end - 1) / MAX_SUBSET_SIZE + 1, key};
    if (end)
      rows.for_each_row(0, end, tiles, [&](int first, const SimdReal* row, auto is_in_range) INLINED {
        SimdReal error, random_value = {};
        BatchType::compute_square(x, row, shared, &error), error *= inverse_threshold_sq;
        if (fraction < 1)
          for (int l = 0; l < LANES; ++l)
            set_lane(random_value, l, Real(hash_bits(key, rows.term.first + first + l) >> 8) / (1 << 24));
        const SimdReal difference[3] = {row[0] - center[0], row[1] - center[1], row[2] - center[2]};
        const auto is_included =
            logical_and(random_value < Real(fraction), dot<3>(difference, difference) <= radius_sq);
        visit(row, shared, logical_and(logical_and(is_in_range, is_included), is_finite(error)), error);
      });
  }
};

struct WeightedProblem {
  double moments[Model::MOMENTS], form[Model::FORM + 1];  // the form is normalized; its last entry is the scale
  double linear[Model::LINEAR], cost;
};

// With mu = 0 every weight is 1.
OUT_OF_LINE void sum_moments(const SolverContext& context, const RowSubset& subset, Real mu, double* moments) {
  for (int k = Team::rank(); k < Model::MOMENTS; k += Team::SIZE) moments[k] = 0;
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    using BatchMoments = Moments<decltype(batch_type)>;
    if (rows.term.count == 0) return;
    SimdReal sums[BatchMoments::TERMS] = {};
    subset.for_each_row(context, rows,
                        [&](const SimdReal* row, const Real* shared, auto is_selected, SimdReal error) INLINED {
                          SimdReal terms[BatchMoments::TERMS], weight = broadcast<SimdReal>(Real(1));
                          if (mu > 0) GncLoss::compute_weight(&error, &mu, &weight);
                          BatchMoments::compute_terms(row, shared, terms);
                          UNROLL for (int k = 0; k < BatchMoments::TERMS; ++k) sums[k] +=
                              select(is_selected, weight * terms[k], Real(0));
                        });
    const double inverse_threshold_sq = 1 / rows.term.threshold_sq;
    Team::sum(sums, [&](int k, double value) INLINED { context.memory.buffer[k] = value * inverse_threshold_sq; });
    if (Team::rank() == 0) BatchMoments::add(moments, context.memory.buffer, moments);
    Team::sync();
  });
}

struct ResidualStats {
  double max_error;
  int inliers;
};

OUT_OF_LINE ResidualStats compute_residual_stats(const SolverContext& context, const RowSubset& subset) {
  SimdReal max_error = {}, inliers = {};
  for_each_term<SAMPLED>(context, [&](auto, auto rows) INLINED {
    subset.for_each_row(context, rows, [&](const SimdReal*, const Real*, auto is_selected, SimdReal error) INLINED {
      max_error = maximum(max_error, select(is_selected, error, Real(0)));
      inliers += select(logical_and(is_selected, error <= Real(1)), Real(1), Real(0));
    });
  });
  ArgMin result = {0, 0};
  for (int l = 0; l < LANES; ++l) result.update(-lane(max_error, l), 0);
  return {-Team::argmin(result).key, int(Team::reduce_sum(inliers))};
}

// Writes the model to SharedMemory::x and returns the step count. Solver::solve computes the linear part from the form.
template <class Solver>
FUNCTION int run_global_gnc(const SolverContext& context, RowSubset subset, WeightedProblem& weighted, Solver& solver) {
  for (GncSchedule schedule;; subset.fraction = 1) {
    sum_moments(context, subset, schedule.mu, weighted.moments);
    if (Team::rank() == 0) Model::eliminate_translation(weighted.moments, weighted.form);
    Team::sync();
    solver.solve(weighted);
    if (Team::rank() == 0)
      Model::recover_translation(weighted.moments, weighted.linear, context.memory.x, &weighted.cost);
    Team::sync();
    if (!is_finite(weighted.cost)) return schedule.step;  // no row is left
    const double cost = maximum(weighted.cost, 0.0);
    const double max_error = schedule.step == 0 ? compute_residual_stats(context, subset).max_error : 0;
    if (!schedule.advance(context.options, cost, max_error)) return schedule.step;
  }
}

// Whether two models differ by about ten degrees or more. Compares the first three columns of rows of length `stride`.
FUNCTION bool are_distant(const double* a, const double* b, int stride) {
  double difference = 0, size = 0;
  for (int row = 0; row < Model::LINEAR / 3; ++row)
    for (int k = row * stride; k < row * stride + 3; ++k)
      difference += (a[k] - b[k]) * (a[k] - b[k]), size += a[k] * a[k];
  return !(difference <= 0.02 * size);
}

// The result of an attempt, which is broadcast to the grid.
struct Proposal {
  double x[MAX_AMBIENT_SIZE];
  double steps;
  double is_ambiguous;  // a distant model fits the same rows equally well
  double is_exhausted;  // no later attempt can improve on the best so far
};
