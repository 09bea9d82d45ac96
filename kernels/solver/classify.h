// The final classification of the rows, and the significance test of the inliers.
#include "solver/refinement.h"
#include "solver/support.h"

// The rows in a shell outside the threshold estimate the number of chance inliers. The outer shell extends to four
// thresholds. The inner shell extends to two, for thresholds whose outer shell exceeds the data's extent. Volumes are
// relative to the inlier region.
template <class BatchType> FUNCTION constexpr int get_shell_volume(int radius) {
  return (BatchType::RESIDUALS == 1   ? radius
          : BatchType::RESIDUALS == 2 ? radius * radius
                                      : radius * radius * radius) -
         1;
}

struct InlierStats {
  double inliers, inlier_cost, initial_cost, outer_count, saved, inner_count, residuals, outer_density, inner_density;
  double relative_saved;  // in squared thresholds
  double copies;          // of the first REFERENCE_COUNT rows of SharedMemory::inlier_sample, including those rows
};

constexpr int REFERENCE_COUNT = 4;

// Writes the masks at SharedMemory::x.
FUNCTION InlierStats classify(SolverContext& context) {
  InlierStats& stats = *reinterpret_cast<InlierStats*>(context.memory.buffer);
  Team::sync();
  if (Team::rank() == 0) stats = {};
  const Tiles tiles = Tiles::from_grid(context.grid);
  const bool requires_jacobian = context.options.require_informative_inliers;
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    using BatchType = decltype(batch_type);
    const Term& term = rows.term;
    const Real threshold_sq = term.threshold_sq;
    const double scale = term.loss_scale;
    const int* order = static_cast<const int*>(term.order);
    unsigned char* mask = static_cast<unsigned char*>(term.mask) + 1LL * context.problem * term.count;
    Real shared[BatchType::SHARED + 1];
    rows.load_shared(shared);
    Real references[REFERENCE_COUNT][BatchType::DATA_WIDTH + 1];
    UNROLL for (int p = 0; p < REFERENCE_COUNT; ++p) {
      const int row = p < context.memory.inlier_sample_size ? context.memory.inlier_sample[p] - term.first : -1;
      UNROLL for (int k = 0; k < BatchType::DATA_WIDTH; ++k) references[p][k] =
          row >= 0 && row < term.count ? rows.at(row, k) : Real(NOT_A_NUMBER);
    }
    rows.for_each_segment(tiles, [&](int begin, int end, const Links<BatchType>& links) INLINED {
      Real x[BatchType::AMBIENT_SIZE + 1], start[BatchType::AMBIENT_SIZE + 1];
      links.gather(context.memory.x, x), links.gather(context.memory.start, start);
      SimdReal sums[7] = {};
      rows.for_each_row(begin, end, tiles, [&](int first, const SimdReal* row, auto is_in_range) INLINED {
        SimdReal values[2], initial, loss, initial_loss, weight;
        BatchType::evaluate_with_jacobian_norm(x, row, shared, values),
            BatchType::compute_square(start, row, shared, &initial);
        apply_loss<BatchType>(values[0], scale, loss, weight),
            apply_loss<BatchType>(initial, scale, initial_loss, weight);
        const auto is_selected =
            logical_and(is_in_range, is_usable(values[0], values[1], threshold_sq, requires_jacobian));
        sums[0] += select(is_selected, Real(1), Real(0)), sums[1] += select(is_selected, loss, Real(0));
        sums[2] += select(logical_and(is_in_range, is_finite(initial)), initial_loss, Real(0));
        const auto is_outside = logical_and(is_in_range, values[0] > threshold_sq);
        sums[3] += select(logical_and(is_outside, values[0] <= 16 * threshold_sq), Real(1), Real(0));
        sums[5] += select(logical_and(is_outside, values[0] <= 4 * threshold_sq), Real(1), Real(0));
        sums[4] += select(is_selected, threshold_sq - values[0], Real(0));
        UNROLL for (int p = 0; p < REFERENCE_COUNT && !BatchType::IS_LINKED; ++p) {
          auto is_copy = is_selected;
          UNROLL for (int k = 0; k < BatchType::DATA_WIDTH;
                      ++k) if (k < BatchType::MATCH_WIDTH || k >= BatchType::MATCH_END) is_copy =
              logical_and(is_copy, row[k] == references[p][k]);
          sums[6] += select(is_copy, Real(1), Real(0));
        }
        if (!BatchType::IS_LINKED && first + LANES <= end) return store_flags(mask + first, is_selected);
        for (int l = 0; l < LANES; ++l)
          if (lane(is_in_range, l))
            mask[BatchType::IS_LINKED ? order[first + l] : first + l] = lane(is_selected, l) != 0;
      });
      Team::sum(sums, [&](int k, double value) INLINED {
        (k == 6 ? stats.copies : reinterpret_cast<double*>(&stats)[k]) += value;
        if (k == 0) stats.residuals += value * BatchType::RESIDUALS;
        if (k == 3) stats.outer_density += value / get_shell_volume<BatchType>(4);
        if (k == 4) stats.relative_saved += value / term.threshold_sq;
        if (k == 5) stats.inner_density += value / get_shell_volume<BatchType>(2);
      });
    });
  });
  Team::sync();
  context.grid.sum(context.memory.buffer, sizeof(InlierStats) / 8);
  return stats;
}

struct Significance {
  bool has_consensus, has_critical_support;
};

// Whether the independent inliers at SharedMemory::x exceed what the best possible sample would get from unrelated
// rows. The whole team must call this.
FUNCTION Significance test_significance(const SolverContext& context, const InlierStats& stats, int fitted_count,
                                        float critical_count = 0) {
  int volume = 64, max_residuals = 1;
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto) INLINED {
    volume = minimum(volume, get_shell_volume<decltype(batch_type)>(4)),
    max_residuals = maximum(max_residuals, batch_type.RESIDUALS + 0);
  });
  float support[SUPPORT_FIELD_COUNT] = {}, result[2];
  support[SUPPORT_ROW_COUNT] = context.arguments.sampled_count, support[SUPPORT_INLIER_COUNT] = stats.inliers;
  support[SUPPORT_SAMPLE_SIZE] = fitted_count, support[SUPPORT_SHELL_VOLUME] = volume;
  support[SUPPORT_OUTER_COUNT] = stats.outer_count, support[SUPPORT_OUTER_DENSITY] = stats.outer_density;
  support[SUPPORT_INNER_COUNT] = stats.inner_count, support[SUPPORT_INNER_DENSITY] = stats.inner_density;
  support[SUPPORT_CRITICAL_COUNT] = critical_count, support[SUPPORT_RESIDUAL_COUNT] = max_residuals;
  // The shells suffice if many rows are outliers, and few of those are in the outer shell.
  if (HAS_MATCHES && 20 * (stats.outer_count + 1) > context.arguments.sampled_count - stats.inliers) {
    // A threshold far above the inliers' errors overstates their spread, so the errors set the bound.
    const Real mean_error = 1 - Real(stats.relative_saved) / Real(stats.inliers);
    support[SUPPORT_MISMATCH_COUNT] = count_mismatched_inliers(context, minimum(Real(1), 9 * mean_error + Real(1e-5)));
  }
  int *indices = context.memory.inlier_sample, count = context.memory.inlier_sample_size;
  // A small sample decides all clear cases.
  NO_UNROLL for (int stage = 0; stage < 3 - ONLY_MATCHES; ++stage) {
    if (stage == 1)
      count = sample_rows(context, 0, 1, LARGE_SAMPLE_SIZE, indices = reinterpret_cast<int*>(context.memory.buffer));
    if constexpr (!ONLY_MATCHES)
      if (stage == 2 && !has_repeated_measurements(context, indices, count, indices + LARGE_SAMPLE_SIZE)) break;
    support[SUPPORT_COMPARED_COUNT] = count;
    support[SUPPORT_DUPLICATE_COUNT] = count_duplicate_pairs(context, indices, count, stage == 2);
    assess_support(support, result);
    if (result[0] > 0 && result[1] > 0) break;
  }
  return {result[0] > 0, result[1] > 0};
}

// Classifies at SharedMemory::x and completes the report that `report_state` began.
FUNCTION void report_inliers(SolverContext& context, int termination, const Determinacy& determinacy, int fitted_count,
                             double initial_always_on_cost, double always_on_cost, bool has_consensus = false) {
  const InlierStats stats = classify(context);
  if (context.grid.block > 0) return;
  const Significance significance = test_significance(context, stats, fitted_count, determinacy.critical_count);
  if (Team::rank() > 0) return;
  double* result = context.get_result();
  const bool is_determined = is_finite(determinacy.covariance_scale) &&
                             (significance.has_critical_support || !determinacy.needs_critical_rows);
  result[TERMINATION] = termination == INVALID_ALWAYS_ON                 ? termination
                        : !(has_consensus || significance.has_consensus) ? NO_CONSENSUS
                        : is_determined                                  ? termination
                                                                         : DEGENERATE;
  const float multiplicity = float(stats.copies) / minimum(context.memory.inlier_sample_size, REFERENCE_COUNT + 0);
  result[COPY_COUNT] = multiplicity > 1 ? multiplicity - 1 : 0,
  result[EXTRA_COVARIANCE] = determinacy.covariance_scale - 1;
  result[HAS_UNSUPPORTED_ROWS] = !significance.has_critical_support;
  result[INITIAL_COST] = stats.initial_cost + initial_always_on_cost;
  result[NUM_INLIERS] = stats.inliers, result[INLIER_COST] = stats.inlier_cost,
  result[INLIER_RESIDUALS] = stats.residuals;
  const double msac =
      context.arguments.all_outlier_score - stats.saved + (context.options.score_always_on ? always_on_cost : 0);
  result[BEST_SCORE] = context.options.count_inliers ? stats.inliers : msac;
}
