// The hypothesis search for states that exceed the registers: a team fits one at a time, with the full always-on
// batches.
#include "solver/optimize.h"
#include "solver/sample.h"
#include "solver/hypothesis_slot.h"

struct HypothesisSearch {
  FUNCTION void store_prior(const SolverContext&) {}

  FUNCTION void evaluate_hypotheses(SolverContext& context, const HypothesisSlots& slots, const SampleSizes& sizes,
                                    Tiles tiles, int begin, int end) {
    SharedMemory& memory = context.memory;
    SolverContext team_context = context;
    team_context.grid.block = 0, team_context.grid.blocks = 1;
    tiles.first = Team::subgroup(), tiles.stride = Team::SUBGROUP_COUNT;
    for (int hypothesis = begin; hypothesis < end; ++hypothesis) {
      if (Team::rank() == 0) draw_sample(context, hypothesis, sizes.get_size(hypothesis), memory.sample_indices);
      copy(memory.x, memory.start, context.get_ambient_size());
      const OptimizerResult optimization =
          optimize<SAMPLE_ROWS>(team_context, context.options.hypothesis_iterations, sizes.get_size(hypothesis));
      if (optimization.first.inliers == 0 ||
          (context.options.needs_full_rank && optimization.first_rank < context.get_dimension()))
        continue;
      const Score score = compute_score<Team>(context, memory.x, tiles);
      const double key = compute_ranking_key(context, score, optimization.last.always_on_cost);
      // Consecutive hypotheses differ in sample size, so each pair shares a slot.
      HypothesisSlot& slot = slots.get_local(context, hypothesis / 2 % slots.count_per_team);
      const bool is_better = key < slot.key;
      Team::sync();
      if (Team::rank() == 0) slot.valid_count += key < INF;
      if (!is_better) continue;
      if (Team::rank() == 0)
        slot.key = key, slot.inliers = score.inliers, slot.hypothesis = hypothesis,
        slot.always_on_cost = optimization.last.always_on_cost;
      copy(slot.x, memory.x, context.get_ambient_size());
    }
  }

  FUNCTION void restore(const SolverContext& context, const HypothesisSlot& slot) {
    Team::sync();
    copy(context.memory.x, slot.x, context.get_ambient_size());
  }
};
