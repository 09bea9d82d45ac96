// Refines candidate states on their inliers and keeps the best, with the alternative solution if the factor has one.
#include "solver/report.h"
#include "solver/determinacy.h"
#include "solver/row_pack.h"
#include "solver/score.h"

// For a strict ambiguity, tied minima within about 4 degrees share a covariance instead of being degenerate.
constexpr double MAX_TIED_SQUARED_DISTANCE = 0.005;
constexpr double MIN_SQUARED_DISTANCE = 1e-9;  // between different minima

struct RefinementStates {
  double best[MAX_AMBIENT_SIZE], candidate[MAX_AMBIENT_SIZE], low_leverage_fit[IS_STRICT ? MAX_AMBIENT_SIZE : 1];
  double ambiguous[AMBIGUOUS_STATE_COUNT * MAX_AMBIENT_SIZE + 1];
};

struct Solution {
  double key = INF;
  CostTotals totals = {};
  int termination = NO_CONSENSUS, candidate = -1;
  Determinacy determinacy;
  bool was_probed = false;  // the checks may have changed the state or its termination
};

FUNCTION double compute_ranking_key(const SolverContext& context, const CostTotals& totals) {
  return compute_ranking_key(context, {totals.get_msac(), totals.inliers}, totals.always_on_cost);
}

// Refines SharedMemory::x on its inliers. With CAN_REVERT, the initial state is restored if it scores better.
template <bool CAN_REVERT> FUNCTION OptimizerResult refine(SolverContext& context, double* start, bool& is_reverted) {
  if constexpr (CAN_REVERT) copy(start, context.memory.x, context.get_ambient_size());
  for (is_reverted = false;; is_reverted = true) {
    if (is_reverted) copy(context.memory.x, start, context.get_ambient_size());
    const OptimizerResult optimization =
        optimize<INLIER_ROWS>(context, is_reverted ? 0 : context.options.final_iterations);
    const double rounding = context.options.count_inliers ? 0.5 : 1e-4 * optimization.first.get_cost();
    if (!CAN_REVERT || is_reverted ||
        compute_ranking_key(context, optimization.last) <= compute_ranking_key(context, optimization.first) + rounding)
      return optimization;
  }
}

struct AmbiguityStarts {
  bool has_equivalent, has_alternative;  // whether each needs to be refined
};

// Applies the factor's Ambiguity to a solution, and writes its states.
FUNCTION AmbiguityStarts resolve_ambiguity(const SolverContext& context, const double* solution, double* states) {
#if HAS_AMBIGUITY
  const int *indices = context.memory.inlier_sample, count = context.memory.inlier_sample_size;
  if (Team::rank() == 0 && count > 0) {
    Real x[MAX_AMBIENT_SIZE], values[AMBIGUITY_SIZE * MAX_SAMPLED_WIDTH], shared[SHARED_CELLS + 1],
        result[AMBIGUOUS_STATE_COUNT * MAX_AMBIENT_SIZE];
    UNROLL for (int k = 0; k < MAX_AMBIENT_SIZE; ++k) x[k] = solution[k];
    int position = 0;
    UNROLL for (int j = 0; j < AMBIGUITY_SIZE; ++j, position = position + 1 < count ? position + 1 : 0)
        visit_row(context, indices[position], [&](auto batch_type, auto rows, int row) INLINED {
          if (j == 0) rows.load_shared(shared);
          UNROLL for (int k = 0; k < batch_type.WIDTH; ++k) values[j * batch_type.WIDTH + k] = rows.at(row, k);
        });
    solve_ambiguity(x, values, shared, result);
    UNROLL for (int k = 0; k < AMBIGUOUS_STATE_COUNT * MAX_AMBIENT_SIZE; ++k) states[k] = result[k];
  }
  if (count == 0) return {};
  Team::sync();
  SimdReal support = {};
  NO_UNROLL for (int first = Team::rank() * LANES; first < count; first += Team::SIZE * LANES) {
    SampledRows sampled_rows;
    fetch_rows(context, indices, first, count, sampled_rows);
    support +=
        select(compute_relative_errors(context, states + MAX_AMBIENT_SIZE, sampled_rows) <= Real(4), Real(1), Real(0));
  }
  bool has_changed = false;
  UNROLL for (int k = 0; k < MAX_AMBIENT_SIZE; ++k) has_changed |= Real(states[k]) != Real(solution[k]);
  return {has_changed, 2 * Team::reduce_sum(support) > count};
#else
  return {};
#endif
}

FUNCTION bool exceeds_distance(const SolverContext& context, const double* state, const double* other,
                               double squared_distance) {
  for (int k = 0; k < context.get_ambient_size(); ++k)
    squared_distance -= (state[k] - other[k]) * (state[k] - other[k]);
  return squared_distance < 0;
}

FUNCTION bool is_tied(const SolverContext& context, const CostTotals& totals, Real cost_difference) {
  Real result = 0;
#if HAS_AMBIGUITY
  assess_alternative(Fit(context, totals), &cost_difference, &result);
#endif
  return result > 0;
}

// The stages after the caller's candidates start from the best solution so far.
enum Stage { CANDIDATE, LOW_LEVERAGE, EQUIVALENT, ALTERNATIVE };
constexpr int LOW_LEVERAGE_STAGE_COUNT = HAS_AMBIGUITY && IS_STRICT ? 2 : 0;

// load_candidate(index, best so far) writes an initial state to SharedMemory::x and returns true, or returns false to
// skip the index. The best state is reported, and left in SharedMemory::x with a sample of its inliers.
template <bool CAN_REVERT, class F>
FUNCTION Solution refine_candidates(SolverContext& context, RefinementStates& states, int candidate_count,
                                    F load_candidate) {
  SharedMemory& memory = context.memory;
  Solution best;
  AmbiguityStarts starts = {};
  bool was_probed = false;
  if (Team::rank() == 0) memory.inlier_sample_size = 0;
  NO_UNROLL for (int index = -candidate_count; index < LOW_LEVERAGE_STAGE_COUNT + 2 * HAS_AMBIGUITY; ++index) {
    const Stage stage = !HAS_AMBIGUITY || index < 0        ? CANDIDATE
                        : index < LOW_LEVERAGE_STAGE_COUNT ? LOW_LEVERAGE
                                                           : Stage(EQUIVALENT + index - LOW_LEVERAGE_STAGE_COUNT);
    double margin = 0;
    if (stage == CANDIDATE) {
      if (!load_candidate(index + candidate_count, best)) continue;
    } else if (best.candidate < 0 || best.determinacy.is_solid || context.is_classifier) {
      break;
    } else {
      const double* start = states.ambiguous + (stage == ALTERNATIVE) * MAX_AMBIENT_SIZE;
      if (stage == LOW_LEVERAGE) {
        // A high-leverage outlier attracts the fit and becomes an inlier, so the margin discounts a few inliers.
        const double outlier_count = context.arguments.sampled_count - best.totals.inliers;
        if (!best.determinacy.has_low_leverage_fit || outlier_count == 0) continue;
        margin = minimum(1.5 + 0.005 * outlier_count, 5.0) * best.totals.saved_squares / best.totals.inliers;
        start = states.low_leverage_fit, best.determinacy.has_low_leverage_fit = false;
      }
      if (stage == EQUIVALENT) starts = resolve_ambiguity(context, states.best, states.ambiguous);
      if (stage == ALTERNATIVE && AMBIGUOUS_STATE_COUNT > 2 && !HAS_ALWAYS_ON && memory.inlier_sample_size) {
        copy(memory.x, states.ambiguous + 2 * MAX_AMBIENT_SIZE, MAX_AMBIENT_SIZE);
        // This state is not refined, so it gets twice the margin.
        if (is_tied(context, best.totals, (score_all_rows(context).msac - best.totals.get_msac()) / 2)) {
          best.termination = DEGENERATE;
          break;
        }
      }
      if (stage == EQUIVALENT ? !starts.has_equivalent : stage == ALTERNATIVE && !starts.has_alternative) continue;
      was_probed = true;
      context.for_each_state([&](auto group, int offset, int)
                                 INLINED { group.normalize(start + offset, memory.x + offset); });
    }
    bool is_reverted;
    const OptimizerResult optimization = refine<CAN_REVERT>(context, states.candidate, is_reverted);
    if (stage != CANDIDATE && !exceeds_distance(context, memory.x, states.best, MIN_SQUARED_DISTANCE)) continue;
    const double key = compute_ranking_key(context, optimization.last);
    const bool is_better = key < best.key + margin || stage == EQUIVALENT || (!CAN_REVERT && stage == CANDIDATE);
    if (stage == ALTERNATIVE &&
        is_tied(context, is_better ? optimization.last : best.totals, maximum(best.key - key, key - best.key))) {
      report_alternative(context, is_better);
      if (IS_STRICT && exceeds_distance(context, memory.x, states.best, MAX_TIED_SQUARED_DISTANCE)) {
        best.termination = DEGENERATE;
        break;
      }
    }
    if (!is_better) continue;
    best = {key, optimization.last, get_termination(context, optimization),
            stage == CANDIDATE ? index + candidate_count : best.candidate};
    if (!context.is_classifier) report_state(context, optimization, is_reverted);
    copy(states.best, memory.x, context.get_ambient_size());
    sample_inliers(context);
    if (!context.is_classifier && best.termination != DEGENERATE && memory.inlier_sample_size &&
        context.arguments.gauge_freedom == 0)
      best.determinacy = check_determinacy(context, optimization.last, states.low_leverage_fit);
  }
  copy(memory.x, best.candidate < 0 ? memory.start : states.best, context.get_ambient_size());
  best.was_probed = was_probed || best.determinacy.was_probed;
  return best;
}
