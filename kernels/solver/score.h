// Passes over the sampled rows that need no Jacobian.
#include "solver/linearize.h"

struct Score {
  double msac, inliers;  // as CostTotals::get_msac
};

// Lower is better. Ties of the inlier count are broken by the MSAC score, mapped to [0, 1).
FUNCTION double compute_ranking_key(const SolverContext& context, Score score, double always_on_cost) {
  const double cost = score.msac + (context.options.score_always_on ? always_on_cost : 0);
  if (!is_finite(cost)) return INF;
  if (!context.options.count_inliers) return cost;
  const double ceiling = context.arguments.all_outlier_score;
  return (cost + ceiling) / (cost + 2 * ceiling) - score.inliers;
}

// Adds this thread's part of the score. Returns whether any residual was exactly zero.
template <bool CHECKS_JACOBIAN, class Number>
FUNCTION bool accumulate_score(const SolverContext& context, const Number* state, const Tiles& tiles, SimdReal& msac,
                               SimdReal& inliers) {
  SimdReal min_square = broadcast<SimdReal>(Real(1));
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    using BatchType = decltype(batch_type);
    const Real threshold_sq = rows.term.threshold_sq;
    Real shared[BatchType::SHARED + 1];
    rows.load_shared(shared);
    rows.for_each_segment(tiles, [&](int begin, int end, const Links<BatchType>& links) INLINED {
      Real x[BatchType::AMBIENT_SIZE + 1];
      links.gather(state, x);
      SimdReal squares = {}, count = {};
      rows.template for_each_row<!CHECKS_JACOBIAN>(
          begin, end, tiles, [&](int, const SimdReal* row, auto is_in_range) INLINED {
            SimdReal values[2];
            if constexpr (CHECKS_JACOBIAN)
              BatchType::evaluate_with_jacobian_norm(x, row, shared, values),
                  is_in_range = logical_and(is_in_range, values[1] > Real(0));
            else BatchType::compute_square(x, row, shared, values), min_square = minimum(min_square, values[0]);
            const auto is_selected = logical_and(is_in_range, values[0] <= threshold_sq);
            squares += select(is_selected, values[0], Real(0)), count += select(is_selected, Real(1), Real(0));
          });
      msac += squares - count * threshold_sq, inliers += count;
    });
  });
  return Team::reduce_lanes(select(min_square == Real(0), Real(1), Real(0))) > 0;
}

// A factor that disables itself returns a zero residual, which must not count as an inlier. Distinguishing it from an
// exact fit needs a derivative, so that is computed only after a zero residual has occurred.
template <class Executor, class Number>
FUNCTION Score compute_score(const SolverContext& context, const Number* state, const Tiles& tiles) {
  SimdReal msac = {}, inliers = {};
  if (accumulate_score<false>(context, state, tiles, msac, inliers) && context.options.require_informative_inliers)
    accumulate_score<true>(context, state, tiles, msac = SimdReal{}, inliers = SimdReal{});
  return {Executor::reduce_sum(msac), Executor::reduce_sum(inliers)};
}

// Prefetches the tiles that will be scored into this multiprocessor's cache.
FUNCTION void warm_cache(const SolverContext& context, const Tiles& tiles) {
  SimdReal sum = {};
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    if (rows.term.count == 0) return;
    rows.template for_each_row<true>(0, rows.term.count, tiles, [&](int, const SimdReal* row, auto) INLINED {
      UNROLL for (int k = 0; k < batch_type.WIDTH; ++k) sum += row[k];
    });
  });
  context.memory.buffer[Team::rank()] = lane(sum, 0);  // prevents the elimination of the loads
}

FUNCTION Score score_all_rows(SolverContext& context) {
  const Score part = compute_score<Team>(context, context.memory.x, Tiles::from_grid(context.grid));
  double* sums = context.memory.buffer;
  Team::sync();
  if (Team::rank() == 0) sums[0] = part.msac, sums[1] = part.inliers;
  Team::sync();
  context.grid.sum(sums, 2);
  return {sums[0], sums[1]};
}

// Whether some inlier at SharedMemory::x is an outlier at the state `other`.
FUNCTION bool has_new_inliers(SolverContext& context, const double* other) {
  const Tiles tiles = Tiles::from_grid(context.grid);
  SimdReal count = {};
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    using BatchType = decltype(batch_type);
    const Real threshold_sq = rows.term.threshold_sq;
    Real shared[BatchType::SHARED + 1];
    rows.load_shared(shared);
    rows.for_each_segment(tiles, [&](int begin, int end, const Links<BatchType>& links) INLINED {
      Real x[BatchType::AMBIENT_SIZE + 1], other_x[BatchType::AMBIENT_SIZE + 1];
      links.gather(context.memory.x, x), links.gather(other, other_x);
      rows.for_each_row(begin, end, tiles, [&](int, const SimdReal* row, auto is_in_range) INLINED {
        SimdReal square, other_square;
        BatchType::compute_square(x, row, shared, &square),
            BatchType::compute_square(other_x, row, shared, &other_square);
        count += select(logical_and(is_in_range, logical_and(square <= threshold_sq, !(other_square <= threshold_sq))),
                        Real(1), Real(0));
      });
    });
  });
  return context.grid.argmin(-Team::reduce_sum(count)) < 0;
}
