// Plain least squares: every batch is always on.
#include "solver/report.h"
#include "solver/pack.h"

using Scratch = SharedMemory;

FUNCTION void run(const Arguments& arguments, Scratch& scratch, int block, int blocks) {
  SolverContext context(arguments, scratch, block, blocks);
  pack(context);
  const OptimizerResult optimization = optimize<INLIER_ROWS>(context, context.options.final_iterations);
  report_state(context, optimization);
  if (context.grid.block == 0 && Team::rank() == 0) {
    context.get_result()[TERMINATION] = get_termination(context, optimization);
    context.get_result()[INITIAL_COST] = optimization.first.get_cost();
  }
}
