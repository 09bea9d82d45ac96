// Fits one hypothesis per lane, in registers. The always-on batches enter as a quadratic prior on the lane states, from
// which their other states are eliminated.
#include "solver/optimize.h"
#include "solver/row_pack.h"
#include "solver/sample.h"

constexpr int LANE_SYSTEM_SIZE = triangle(LANE_DIMENSION + 1);

struct Candidate {
  Real x[LANE_AMBIENT_SIZE], tangent[LANE_DIMENSION], always_on_cost;
};

#if CLOSED_FORM
// Draws the same samples as fetch_samples, for the single batch of a minimal solver, in loops that vectorize.
FUNCTION void fetch_minimal_samples(const SolverContext& context, int first, SampledRows* sample) {
  const Rows<BatchType0> rows(context, 0);
  int sample_indices[MAX_SAMPLE][LANES], needs_redraw[LANES], has_redraw = 0;
  NO_UNROLL for (int l = 0; l < LANES; ++l) {
    needs_redraw[l] = context.arguments.ranking != nullptr;
    UNROLL for (int j = 0; j < MAX_SAMPLE; ++j) {
      sample_indices[j][l] = draw_row(context, first + l, j, context.arguments.sampled_count);
      UNROLL for (int k = 0; k < j; ++k) needs_redraw[l] |= sample_indices[k][l] == sample_indices[j][l];
    }
    has_redraw |= needs_redraw[l];
  }
  for (int l = 0; has_redraw && l < LANES; ++l) {
    if (!needs_redraw[l]) continue;
    int redrawn[MAX_SAMPLE];
    draw_sample(context, first + l, MAX_SAMPLE, redrawn);
    for (int j = 0; j < MAX_SAMPLE; ++j) sample_indices[j][l] = redrawn[j];
  }
  UNROLL for (int j = 0; j < MAX_SAMPLE; ++j) UNROLL for (int k = 0; k < BatchType0::WIDTH; ++k) sample[j].values[k] =
      generate_lanes<SimdReal>([&](int l) INLINED { return (&rows.at(sample_indices[j][l], 0))[k * TILE]; });
}
#endif

FUNCTION void fetch_samples(const SolverContext& context, const SampleSizes& sizes, int first, SampledRows* sample) {
#if CLOSED_FORM
  if constexpr (LANES > 1) return fetch_minimal_samples(context, first, sample);
#endif
  for (int l = 0; l < LANES; ++l) {
    int sample_indices[MAX_SAMPLE];
    const int size = sizes.get_size(first + l);
    draw_sample(context, first + l, size, sample_indices);
    for (int j = 0; j < sizes.full; ++j)
      fetch_row(context, sample_indices[minimum(j, size - 1)], j < size, l, sample[j]);
  }
}

// Builds the system of a sample and the prior. A[0] is the cost, and `usable_count` counts the usable rows.
FUNCTION void linearize_sample(const SolverContext& context, const SampledRows* sample, int size, const Real* prior,
                               const SimdReal* x, const SimdReal* tangent, SimdReal* A, SimdReal& usable_count) {
  UNROLL for (int k = 0; k < LANE_SYSTEM_SIZE; ++k) A[k] = broadcast<SimdReal>(HAS_ALWAYS_ON ? prior[k] : Real(0));
  if constexpr (HAS_ALWAYS_ON) {
    UNROLL for (int i = 1; i <= LANE_DIMENSION; ++i) {
      UNROLL for (int j = 1; j <= LANE_DIMENSION; ++j) A[entry(i, 0)] += prior[symmetric_entry(i, j)] * tangent[j - 1];
      A[0] += (A[entry(i, 0)] + prior[entry(i, 0)]) * tangent[i - 1];
    }
  }
  usable_count = SimdReal{};
  for (int j = 0; j < size; ++j) {
    for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
      using BatchType = decltype(batch_type);
      constexpr int M = BatchType::RESIDUALS, K = BatchType::TANGENT_SIZE;
      const Links<BatchType> links = rows.get_links(0);
      Real shared[BatchType::SHARED + 1];
      SimdReal local[BatchType::AMBIENT_SIZE + 1], columns[M * (K + 1)];
      rows.load_shared(shared), links.gather(x, local);
      BatchType::linearize(local, sample[j].values, shared, columns);
      const SimdReal square = dot<M>(columns, columns);
      const auto is_member = sample[j].term == Real(&rows.term - context.arguments.terms);
      const auto is_selected =
          logical_and(is_member, is_usable(square, dot<M * K>(columns + M, columns + M), INF, true));
      // The rows of a sample are assumed to be inliers, so a robust loss would only slow the fit.
      add_products<BatchType, false>(columns, is_selected, broadcast<SimdReal>(Real(1)), links, A);
      A[0] += select(is_selected, square, Real(0)), usable_count += select(is_selected, Real(1), Real(0));
    });
  }
}

FUNCTION SimdReal compute_prior_cost(const Real* prior, const SimdReal* tangent) {
  SimdReal cost = broadcast<SimdReal>(prior[0]);
  UNROLL for (int i = 1; i <= LANE_DIMENSION; ++i) {
    SimdReal derivative = prior[entry(i, i)] * tangent[i - 1] + 2 * prior[entry(i, 0)];
    UNROLL for (int j = 1; j < i; ++j) derivative += 2 * prior[entry(i, j)] * tangent[j - 1];
    cost += derivative * tangent[i - 1];
  }
  return cost;
}

// Fits each lane's sample from the initial state. Returns the mask of the lanes whose first solve succeeded.
FUNCTION auto fit_samples(const SolverContext& context, const SampledRows* sample, int size, const Real* prior,
                          SimdReal* x, SimdReal* tangent) {
  const Options& options = context.options;
  // Iteration stops when the decrease is small relative to the squared threshold or to the sample's cost.
  const Real absolute_tolerance =
      Real(1e-3) * Real(context.arguments.all_outlier_score) / context.arguments.sampled_count;
  // Levenberg-Marquardt restores these after a rejected step.
  SimdReal accepted_system[LANE_SYSTEM_SIZE] = {}, accepted_x[LANE_AMBIENT_SIZE] = {},
           accepted_tangent[LANE_DIMENSION] = {}, accepted_count = {}, predicted = {};
  SimdReal damping = broadcast<SimdReal>(Real(options.initial_lambda));
  auto is_valid = damping > Real(-1);
  for (int iteration = 0; iteration < options.hypothesis_iterations; ++iteration) {
    SimdReal A[LANE_SYSTEM_SIZE], noise[LANE_DIMENSION + 1], inverse[LANE_DIMENSION + 1], step[LANE_DIMENSION + 1],
        usable_count;
    linearize_sample(context, sample, size, prior, x, tangent, A, usable_count);
    if constexpr (IS_DAMPED) {
      // A hypothesis needs little precision, so the cost's rounding error is ignored.
      const SimdReal raw_ratio =
          compute_gain_ratio(accepted_system[0] - A[0], predicted, SimdReal{}, accepted_count - usable_count);
      const SimdReal gain_ratio = iteration ? raw_ratio : broadcast<SimdReal>(Real(1));
      const auto is_accepted = gain_ratio >= Real(options.step_accept_threshold);
      if (iteration) damping = compute_next_damping(options, damping, gain_ratio);
      accepted_count = select(is_accepted, usable_count, accepted_count);
      UNROLL for (int k = 0; k < LANE_SYSTEM_SIZE; ++k) A[k] = accepted_system[k] =
          select(is_accepted, A[k], accepted_system[k]);
      UNROLL for (int k = 0; k < LANE_AMBIENT_SIZE; ++k) x[k] = accepted_x[k] =
          select(is_accepted, x[k], accepted_x[k]);
      UNROLL for (int k = 0; k < LANE_DIMENSION; ++k) tangent[k] = accepted_tangent[k] =
          select(is_accepted, tangent[k], accepted_tangent[k]);
      UNROLL for (int k = 1; k <= LANE_DIMENSION; ++k) A[entry(k, k)] *= Real(1) + damping;
    }
    // A minimal sample is often nearly singular, and an inaccurate step is then better than none.
    UNROLL for (int k = 1; k <= LANE_DIMENSION; ++k) noise[k] = A[entry(k, k)] * Real(PIVOT_NOISE<Real> / 16);
    const SimdReal min_decrease =
        maximum(Real(1e-2) * (A[0] - (HAS_ALWAYS_ON ? prior[0] : Real(0))), broadcast<SimdReal>(absolute_tolerance));
    A[0] = SimdReal{};
    eliminate<SingleThread>(A, inverse, noise, LANE_DIMENSION);
    back_substitute<SingleThread>(A, inverse, step, LANE_DIMENSION);
    predicted = -A[0];
    if (iteration == 0) {
      is_valid = usable_count > Real(0);
      UNROLL for (int k = 1; k <= LANE_DIMENSION; ++k) is_valid =
          logical_and(is_valid, inverse[k] > Real(options.needs_full_rank ? 0 : -1));
    }
    advance_lane_states(x, step + 1, x);
    UNROLL for (int k = 0; k < LANE_DIMENSION; ++k) tangent[k] += step[k + 1];
    // Heavy damping also makes the predicted decrease small.
    if (!math::any(predicted * (IS_DAMPED ? Real(1) + damping : broadcast<SimdReal>(Real(1))) > min_decrease)) break;
  }
  return is_valid;
}

// Computes SOLUTIONS candidates for each of `count` hypotheses, ordered by solution. A missing one has a NaN cost.
FUNCTION void make_candidates(const SolverContext& context, const SampleSizes& sizes, const Real* prior, int first,
                              int count, Candidate* candidates) {
  for (int k = Team::rank() * LANES; k < count; k += Team::SIZE * LANES) {
    SampledRows sample[MAX_SAMPLE];
    fetch_samples(context, sizes, first + k, sample);
    SimdReal x[SOLUTIONS * LANE_AMBIENT_SIZE], tangent[LANE_DIMENSION] = {}, cost = {};
#if CLOSED_FORM
    constexpr int WIDTH = BatchType0::WIDTH;
    SimdReal rows[MAX_SAMPLE * WIDTH];
    Real shared[BatchType0::SHARED + 1];
    Rows<BatchType0>(context, 0).load_shared(shared);
    UNROLL for (int v = 0; v < MAX_SAMPLE * WIDTH; ++v) rows[v] = sample[v / WIDTH].values[v % WIDTH];
    solve_closed_form(rows, shared, x);
    // The initial state is a candidate too.
    if (first + k == 0)
      UNROLL for (int v = 0; v < LANE_AMBIENT_SIZE; ++v)
          set_lane(x[(SOLUTIONS - 1) * LANE_AMBIENT_SIZE + v], 0, Real(context.memory.start[v]));
#else
    UNROLL for (int v = 0; v < LANE_AMBIENT_SIZE; ++v) x[v] = broadcast<SimdReal>(Real(context.memory.start[v]));
    const auto is_valid = fit_samples(context, sample, sizes.full, prior, x, tangent);
    cost = select(is_valid, HAS_ALWAYS_ON ? compute_prior_cost(prior, tangent) : cost, Real(NOT_A_NUMBER));
#endif
    UNROLL for (int solution = 0; solution < SOLUTIONS; ++solution) {
      const SimdReal* state = x + solution * LANE_AMBIENT_SIZE;
      const SimdReal checked = select(is_finite(dot<LANE_AMBIENT_SIZE>(state, state)), cost, Real(NOT_A_NUMBER));
      for (int l = 0; l < LANES && k + l < count; ++l) {
        Candidate& candidate = candidates[solution * count + k + l];
        candidate.always_on_cost = lane(checked, l);
        if (!is_finite(candidate.always_on_cost)) continue;
        UNROLL for (int v = 0; v < LANE_AMBIENT_SIZE; ++v) candidate.x[v] = lane(state[v], l);
        UNROLL for (int v = 0; v < LANE_DIMENSION; ++v) candidate.tangent[v] = lane(tangent[v], l);
      }
    }
  }
  Team::sync();
}
