// A slot holds the best of a subset of the hypotheses. Each team writes its own slots, and teams exchange nothing else.
// The scoring_finalists slots with the lowest cost are refined.
#include "solver/score.h"

struct HypothesisSlot {
  double key, inliers, always_on_cost;
  int hypothesis, valid_count;  // valid_count counts the slot's usable hypotheses
  double x[MAX_AMBIENT_SIZE], tangent[LANE_DIMENSION + 1];
};

struct HypothesisSlots {
  HypothesisSlot* all;
  int count_per_team, count;

  FUNCTION HypothesisSlots(const SolverContext& context)
      : all(reinterpret_cast<HypothesisSlot*>(context.workspace + context.arguments.slots_offset)) {
    count_per_team = (context.options.scoring_finalists + context.grid.blocks - 1) / context.grid.blocks;
    count = count_per_team * context.grid.blocks;
  }

  FUNCTION HypothesisSlot& get_local(const SolverContext& context, int k) const {
    return all[context.grid.block * count_per_team + k];
  }

  // The best slot that ranks after `after`.
  FUNCTION ArgMin find_best(ArgMin after = {-INF, -1}) const {
    ArgMin result = {INF, count};
    SHORT_LOOP for (int k = Team::rank(); k < count; k += Team::SIZE) {
      const double key = all[k].key;
      if (key > after.key || (key == after.key && k > after.index)) result.update(key, k);
    }
    return Team::argmin(result);
  }
};
