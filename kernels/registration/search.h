// Registration without a guess, in one launch: the grid's first team proposes models, and the whole grid scores them on
// all rows and refines the best. The generated code includes a Strategy first.
#include "solver/classify.h"
#include "solver/pack.h"

constexpr int MINIMAL_SAMPLE = 3;
constexpr int FIRST_ATTEMPT = Strategy::USES_GUESS ? -1 : 0;  // attempt -1 evaluates the guess

struct Scratch {
  SharedMemory memory;
  Strategy strategy;
  RefinementStates states;
  Proposal proposal, best;
};

OUT_OF_LINE InlierStats classify_rows(SolverContext& context) { return classify(context); }

OUT_OF_LINE bool is_significant(const SolverContext& context, const InlierStats& stats, int fitted_count) {
  return test_significance(context, stats, fitted_count).has_consensus;
}

// Planes have many chance inliers, which hide the significance of a mesh's points and lines. This tests those alone.
FUNCTION bool is_significant_without_planes(SolverContext& context) {
  bool has_consensus = false;
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    using BatchType = decltype(batch_type);
    if constexpr (BatchType::RESIDUALS == 1) {
      Arguments reduced = context.arguments;
      reduced.sampled_count -= rows.term.count, reduced.terms[BatchType::FIRST_TERM].count = 0;
      if (reduced.sampled_count <= MINIMAL_SAMPLE) return;
      SolverContext other(reduced, context.memory, context.problem, 1);
      other.grid = context.grid;
      sample_inliers(other);
      has_consensus = is_significant(other, classify_rows(other), MINIMAL_SAMPLE);
      context.grid = other.grid;
    }
  });
  return has_consensus;
}

FUNCTION void run(const Arguments& arguments, Scratch& scratch, int block, int blocks) {
  constexpr int PROPOSAL_SIZE = sizeof(Proposal) / 8;
  SolverContext context(arguments, scratch.memory, block, blocks);
  SharedMemory& memory = context.memory;
  Proposal &proposal = scratch.proposal, &best = scratch.best;
  pack(context);
  int fitted_count = MINIMAL_SAMPLE;  // the maximum number of rows that any model can fit
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    if (rows.term.count) fitted_count = maximum(fitted_count, MAX_D / batch_type.RESIDUALS);
  });
  InlierStats best_stats = {};
  int steps = 0;
  bool has_consensus = false;
  for (int attempt = FIRST_ATTEMPT; attempt < context.options.max_rounds; ++attempt) {
    Team::sync();
    if (Team::rank() == 0) proposal = {};
    copy(memory.x, memory.start, MAX_AMBIENT_SIZE);
    if (attempt < 0) {
      copy(proposal.x, memory.start, MAX_AMBIENT_SIZE);
    } else {
      if (context.grid.block == 0) scratch.strategy.propose(context, attempt, proposal);
      Team::sync();
      context.grid.sum(reinterpret_cast<double*>(&proposal), PROPOSAL_SIZE);  // a broadcast: the other teams add zeros
    }
    copy(memory.x, proposal.x, MAX_AMBIENT_SIZE);
    sample_inliers(context);
    const InlierStats stats = classify_rows(context);
    steps += proposal.steps;
    const bool is_repeat = Strategy::STOPS_ON_REPEAT && attempt > FIRST_ATTEMPT && !are_distant(best.x, proposal.x, 4);
    if (attempt == FIRST_ATTEMPT || stats.saved > best_stats.saved) {
      best_stats = stats,
      has_consensus = is_significant(context, stats, fitted_count) || is_significant_without_planes(context);
      Team::sync();
      copy(reinterpret_cast<double*>(&best), reinterpret_cast<double*>(&proposal), PROPOSAL_SIZE);
    }
    if (attempt >= 0 && has_consensus &&
        (is_repeat || proposal.is_exhausted || 2 * best_stats.inliers > arguments.sampled_count))
      break;
  }
  if (Team::rank() == 0) StateGroup0::normalize(best.x, memory.x);  // the search may have rounded it to float32
  Team::sync();
  const Solution solution =
      refine_candidates<false>(context, scratch.states, 1, [](int, const Solution&) INLINED { return true; });
  if (context.grid.block == 0 && Team::rank() == 0) context.get_result()[NUM_ROUNDS] = steps;
  has_consensus = is_significant_without_planes(context);
  if constexpr (!Strategy::USES_GUESS) sample_inliers(context);
  report_inliers(context, best.is_ambiguous ? DEGENERATE : solution.termination, solution.determinacy, fitted_count, 0,
                 0, has_consensus);
}
