// Gauss-Newton or Levenberg-Marquardt by a whole team. Sampled rows are reclassified in every iteration, so the
// truncated cost never increases, and the final state is the least-squares fit of its own inliers.
#include "solver/linearize.h"
#include "solver/step_control.h"

struct OptimizerResult {
  CostTotals first, last;
  int iterations = 0, rank = 0, first_rank = 0;
  bool has_converged = false;
};

FUNCTION int count_pivots(const double* inverse, int first, int last) {
  int rank = 0;
  SHORT_LOOP for (int k = first + Team::Subgroup::rank(); k <= last; k += Team::Subgroup::SIZE) rank += inverse[k] > 0;
  return Team::Subgroup::reduce_sum(rank);
}

// Sets x to `previous`, retracted by the scaled step.
FUNCTION void take_step(const SolverContext& context, double step_scale) {
  SharedMemory& memory = context.memory;
  context.for_each_state([&](auto group, int offset, int tangent_offset) INLINED {
    double step[group.DIMENSION];
    UNROLL for (int k = 0; k < group.DIMENSION; ++k) step[k] = step_scale * memory.step[tangent_offset + k];
    group.advance(memory.previous + offset, step, memory.x + offset);
  });
}

// Optimizes SharedMemory::x. Leaves the undamped system at the result eliminated, for its rank and covariance.
template <Selection SELECTION>
FUNCTION OptimizerResult optimize(SolverContext& context, int max_iterations, int sample_size = 0) {
  const Options& options = context.options;
  SharedMemory& memory = context.memory;
  auto& A = memory.system.A;
  const int D = context.get_dimension();
  OptimizerResult optimization;
  double damping = options.initial_lambda, predicted = 0, step_scale = 1;
  bool is_trial = false, is_finished = false;
  for (bool is_first = true;; is_first = false) {
    const CostTotals current = linearize<SELECTION>(context, sample_size);
    if (is_first) optimization.first = current;
    if (is_trial) {
      const CostTotals& accepted = optimization.last;
      const double gain_ratio = compute_gain_ratio(accepted.get_objective() - current.get_objective(), predicted,
                                                   accepted.get_cost(), current.skipped - accepted.skipped);
      if constexpr (IS_DAMPED)
        is_finished = damping >= options.lambda_max, damping = compute_next_damping(options, damping, gain_ratio);
      if (!(gain_ratio >= (IS_DAMPED ? options.step_accept_threshold : 0))) {
        // Gauss-Newton halves the step. Levenberg-Marquardt restores the state and solves with more damping.
        step_scale /= 2;
        is_finished |= !IS_DAMPED && step_scale < MIN_STEP_SCALE;
        optimization.has_converged = is_finished;
        // A hypothesis has a fixed iteration budget, which includes rejected steps.
        if constexpr (SELECTION == SAMPLE_ROWS) is_finished |= ++optimization.iterations >= max_iterations;
        is_trial = !IS_DAMPED && !is_finished;
        if (is_trial) take_step(context, step_scale);
        else copy(memory.x, memory.previous, context.get_ambient_size());
        continue;
      }
      is_finished = false;
    }
    optimization.last = current;
    if (SELECTION != SAMPLE_ROWS && Team::rank() == 0 && optimization.iterations < MAX_RECORDED_COSTS)
      memory.costs[optimization.iterations] = current.get_cost();
    is_finished |= optimization.iterations >= max_iterations;
    if (SELECTION == SAMPLE_ROWS && is_finished) break;
    if (IS_DAMPED && !is_finished) {
      SHORT_LOOP for (int k = 1 + Team::rank(); k <= D; k += Team::SIZE) A[entry(k, k)] *= 1 + damping;
      Team::sync();
    }
    eliminate<Team>(A, memory.inverse, memory.system.noise, D);
    if (SELECTION == SAMPLE_ROWS && is_first) optimization.first_rank = count_pivots(memory.inverse, 1, D);
    if (is_finished) break;

    predicted = -A[0];
    SHORT_LOOP for (int k = Team::rank(); k < context.get_ambient_size(); k += Team::SIZE) memory.previous[k] =
        memory.x[k];
    back_substitute<Team>(A, memory.inverse, memory.step, D);
    double step_norm_sq = 0;
    for (int k = 1; k <= D; ++k) step_norm_sq += memory.step[k] * memory.step[k];
    if (!is_finite(step_norm_sq)) break;
    take_step(context, step_scale = 1);
    ++optimization.iterations;
    // Heavy damping also makes a step small, far from the minimum.
    const double scale = IS_DAMPED ? 1 + damping : 1;
    is_finished = step_norm_sq * scale * scale <= options.state_tolerance ||
                  predicted * scale <= options.cost_tolerance * current.get_cost();
    optimization.has_converged = is_finished, is_trial = !is_finished;
    if (is_finished && !IS_DAMPED) {
      if (SELECTION != SAMPLE_ROWS && Team::rank() == 0 && optimization.iterations < MAX_RECORDED_COSTS)
        memory.costs[optimization.iterations] = maximum(current.get_cost() - predicted, 0.0);
      break;
    }
  }
  if (SELECTION != SAMPLE_ROWS) optimization.rank = count_pivots(memory.inverse, 1, D);
  Team::sync();
  return optimization;
}
