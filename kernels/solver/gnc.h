// Graduated non-convexity in one launch. The weights are not stored: in each pass, the generated GncLoss derives them
// from the residuals at SharedMemory::anchor, the previous weighted solution.
#include "solver/classify.h"
#include "solver/gnc_schedule.h"
#include "solver/pack.h"

struct Scratch {
  SharedMemory memory;
  RefinementStates states;
};

// The largest squared residual of a sampled row at SharedMemory::x, in units of its squared threshold.
FUNCTION double compute_max_error(SolverContext& context) {
  const Tiles tiles = Tiles::from_grid(context.grid);
  SimdReal max_error = {};
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    using BatchType = decltype(batch_type);
    const Real inverse_threshold_sq = 1 / rows.term.threshold_sq;
    Real shared[BatchType::SHARED + 1];
    rows.load_shared(shared);
    rows.for_each_segment(tiles, [&](int begin, int end, const Links<BatchType>& links) INLINED {
      Real x[BatchType::AMBIENT_SIZE + 1];
      links.gather(context.memory.x, x);
      rows.for_each_row(begin, end, tiles, [&](int, const SimdReal* row, auto is_in_range) INLINED {
        SimdReal square;
        BatchType::compute_square(x, row, shared, &square);
        max_error = maximum(
            max_error, select(logical_and(is_in_range, is_finite(square)), square * inverse_threshold_sq, Real(0)));
      });
    });
  });
  ArgMin result = {0, 0};
  for (int l = 0; l < LANES; ++l) result.update(-lane(max_error, l), 0);
  return -context.grid.argmin(Team::argmin(result).key);
}

FUNCTION void run(const Arguments& arguments, Scratch& scratch, int block, int blocks) {
  SharedMemory& memory = scratch.memory;
  SolverContext context(arguments, memory, block, blocks);
  const Options& options = context.options;
  pack(context);
  CostTotals initial;
  GncSchedule schedule;
  for (bool should_continue = true; should_continue;) {
    const bool is_first = schedule.step == 0;
    if (Team::rank() == 0) memory.mu = schedule.mu;
    copy(memory.anchor, memory.x, context.get_ambient_size());
    const OptimizerResult optimization = optimize<WEIGHTED_ROWS>(
        context, is_first ? maximum(options.final_iterations, options.inner_iterations) : options.inner_iterations);
    if (is_first) initial = optimization.first;
    const double max_error = is_first ? compute_max_error(context) : 0;
    should_continue = schedule.advance(options, optimization.last.inlier_cost, max_error);
  }
  // The final fit uses only the inliers, so that the state, the mask and the covariance are consistent.
  const Solution solution =
      refine_candidates<false>(context, scratch.states, 1, [](int, const Solution&) INLINED { return true; });
  if (context.grid.block == 0 && Team::rank() == 0) context.get_result()[NUM_ROUNDS] = schedule.step;
  const int termination = initial.skipped > 0 ? INVALID_ALWAYS_ON : solution.termination;
  report_inliers(
      context, termination == CONVERGED && !schedule.has_converged ? MAX_ITERATIONS : termination, solution.determinacy,
      HAS_ALWAYS_ON ? minimum(arguments.full_sample_size, 2) : arguments.full_sample_size, initial.always_on_cost, 0);
}
