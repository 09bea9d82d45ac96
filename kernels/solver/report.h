// Writes a solution and its termination reason to the result record.
#include "solver/optimize.h"

// A solution in the result is its state, its factored system and its inverse pivots.
FUNCTION int get_solution_size(const SolverContext& context) {
  return context.get_ambient_size() + triangle(context.get_dimension() + 1) + context.get_dimension();
}

FUNCTION void write_solution(const SolverContext& context, double* state) {
  SharedMemory& memory = context.memory;
  const int D = context.get_dimension(), entries = triangle(D + 1);
  double *factors = state + context.get_ambient_size(), *inverse = factors + entries;
  SHORT_LOOP for (int k = Team::rank(); k < entries; k += Team::SIZE) factors[k] = memory.system.A[k];
  SHORT_LOOP for (int k = Team::rank(); k < D; k += Team::SIZE) inverse[k] = memory.inverse[k + 1];
  if (IS_CENTERED && Team::rank() == 0) to_world(memory.x, memory.origins, state);
  if constexpr (IS_CENTERED) Team::sync();
  else copy(state, memory.x, context.get_ambient_size());
}

// Writes the state and the factored system for its covariance. Only the grid's first team writes.
FUNCTION void report_state(const SolverContext& context, const OptimizerResult& optimization,
                           bool is_reverted = false) {
  SharedMemory& memory = context.memory;
  if (context.grid.block > 0) return;
  double *result = context.get_result(), *costs = result + context.arguments.result_stride - MAX_RECORDED_COSTS;
  const int recorded = minimum(optimization.iterations + 1, MAX_RECORDED_COSTS + 0);
  SHORT_LOOP for (int k = Team::rank(); k < recorded; k += Team::SIZE) costs[k] = memory.costs[k];
  if (Team::rank() == 0) {
    result[NUM_ITERATIONS] = optimization.iterations, result[RANK] = optimization.rank;
    result[ALWAYS_ON_COST] = optimization.last.always_on_cost,
    result[ALWAYS_ON_RESIDUALS] = optimization.last.always_on_residuals;
    result[NUM_SKIPPED] = optimization.last.skipped, result[REFINEMENT_REVERTED] = is_reverted;
    if constexpr (IS_CENTERED) UNROLL for (int k = 0; k < 3; ++k) result[ORIGIN_X + k] = memory.origins[k];
  }
  write_solution(context, result + HEADER);
}

// Reports a second, tied solution: the one reported so far if `is_better`, and otherwise SharedMemory::x.
FUNCTION void report_alternative(const SolverContext& context, bool is_better) {
  if (context.grid.block > 0) return;
  double *first = context.get_result() + HEADER, *second = first + get_solution_size(context);
  if (Team::rank() == 0) context.get_result()[HAS_ALTERNATIVE] = true;
  if (is_better) copy(second, first, get_solution_size(context));
  else write_solution(context, second);
}

// Whether a pose's inliers lie within the threshold of one point or, in 3-D, of one line. Their noise then gives full
// rank without information. A pivot of the rotation is the sum of their squared lever arms about an axis.
FUNCTION bool is_rotation_unobservable(const SolverContext& context, const OptimizerResult& optimization) {
  const double* inverse = context.memory.inverse;
  const double min_inverse_pivot = minimum(inverse[1], minimum(inverse[2], inverse[3])),
               max_inverse_pivot = maximum(inverse[1], maximum(inverse[2], inverse[3]));
  const bool is_point_to_point = BatchType0::RESIDUALS == 3;
  return (is_point_to_point ? max_inverse_pivot : min_inverse_pivot) * optimization.last.saved_squares > 4;
}

FUNCTION int get_termination(const SolverContext& context, const OptimizerResult& optimization) {
  if constexpr (IS_CENTERED) {
    if (context.arguments.gauge_freedom == 0 && is_rotation_unobservable(context, optimization)) return DEGENERATE;
  }
  if (optimization.rank + context.arguments.gauge_freedom < context.get_dimension()) return DEGENERATE;
  return optimization.has_converged ? CONVERGED : MAX_ITERATIONS;
}
