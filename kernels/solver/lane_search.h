// The hypothesis search for small states: fits a chunk of hypotheses, one per lane, and scores each with a subgroup.
#include "solver/lane_hypotheses.h"
#include "solver/pretest.h"
#include "solver/hypothesis_slot.h"

struct HypothesisSearch {
  static constexpr int CHUNK = SOLUTIONS > 4 ? 32 : 64;
  Candidate candidates[CHUNK * SOLUTIONS];
  double keys[CHUNK * SOLUTIONS], inliers[CHUNK * SOLUTIONS];
  Pretest pretest;
  Real prior[LANE_SYSTEM_SIZE];
  double always_on[HAS_ALWAYS_ON ? triangle(MAX_D + 1) : 1], always_on_inverse[MAX_D + 1];

  // Stores the always-on system, from which all but the lane states are eliminated.
  FUNCTION void store_prior(const SolverContext& context) {
    copy(prior, context.memory.system.A, LANE_SYSTEM_SIZE);
    copy(always_on, context.memory.system.A, triangle(context.get_dimension() + 1));
    copy(always_on_inverse + LANE_DIMENSION + 1, context.memory.inverse + LANE_DIMENSION + 1,
         context.get_dimension() - LANE_DIMENSION);
  }

  FUNCTION void evaluate_hypotheses(SolverContext& context, const HypothesisSlots& slots, const SampleSizes& sizes,
                                    Tiles tiles, int begin, int end) {
    tiles.first = 0, tiles.stride = 1;
    for (int first = begin; first < end; first += CHUNK) {
      const int count = minimum(CHUNK + 0, end - first);
      if (Team::subgroup() > 1 && first == begin)
        warm_cache(context, {Team::subgroup() - 2, Team::SUBGROUP_COUNT - 2, tiles.step, tiles.key});
      make_candidates(context, sizes, prior, first, count, candidates);
      if constexpr (LANES > 1) {
        double inliers = 0;
        for (int s = 0; s < slots.count_per_team; ++s)
          if (slots.get_local(context, s).key < INF) inliers = maximum(inliers, slots.get_local(context, s).inliers);
        const float ratio = minimum(inliers * tiles.step / context.arguments.sampled_count, 1.0);
        pretest.draw(context, maximum(ratio, get_min_searched_ratio(context, sizes, first)), first);
      }
      SHORT_LOOP for (int c = Team::subgroup(); c < count * SOLUTIONS; c += Team::SUBGROUP_COUNT) {
        const bool is_valid = is_finite(candidates[c].always_on_cost);
        const bool is_scored = is_valid && pretest.accepts(context, candidates[c].x);
        const Score score = is_scored ? compute_score<Team::Subgroup>(context, candidates[c].x, tiles) : Score{};
        if (Team::Subgroup::rank() == 0)
          keys[c] = is_valid ? compute_ranking_key(context, score, candidates[c].always_on_cost) : INF,
          inliers[c] = score.inliers;
      }
      Team::sync();
      SHORT_LOOP for (int s = Team::subgroup(); s < slots.count_per_team; s += Team::SUBGROUP_COUNT)
          update_slot(slots.get_local(context, s), first, count, s, slots.count_per_team);
      Team::sync();
    }
  }

  // A subgroup updates a slot with the best of every stride-th hypothesis of the chunk.
  FUNCTION void update_slot(HypothesisSlot& slot, int first, int count, int offset, int stride) {
    using Subgroup = Team::Subgroup;
    ArgMin best = {slot.key, -1};
    int valid_count = 0;
    SHORT_LOOP for (int k = offset + stride * Subgroup::rank(); k < count; k += stride * Subgroup::SIZE) {
      bool is_valid = false;
      UNROLL for (int c = 0; c < SOLUTIONS; ++c) best.update(keys[c * count + k], c * count + k),
          is_valid |= keys[c * count + k] < INF;
      valid_count += is_valid;
    }
    best = Subgroup::argmin(best), valid_count = Subgroup::reduce_sum(valid_count);
    Subgroup::sync();
    if (Subgroup::rank() == 0) slot.valid_count += valid_count;
    if (best.index < 0) return;
    if (Subgroup::rank() == 0)
      slot.key = best.key, slot.inliers = inliers[best.index], slot.hypothesis = first + best.index % count;
    SHORT_LOOP for (int k = Subgroup::rank(); k < LANE_AMBIENT_SIZE; k += Subgroup::SIZE) slot.x[k] =
        candidates[best.index].x[k];
    SHORT_LOOP for (int k = Subgroup::rank(); k < LANE_DIMENSION; k += Subgroup::SIZE) slot.tangent[k] =
        candidates[best.index].tangent[k];
    if (Subgroup::rank() == 0) slot.always_on_cost = candidates[best.index].always_on_cost;
  }

  // Writes a slot's full state to SharedMemory::x. The states outside the lanes follow by back-substitution.
  FUNCTION void restore(const SolverContext& context, const HypothesisSlot& slot) {
    SharedMemory& memory = context.memory;
    Team::sync();
    SHORT_LOOP for (int k = Team::rank(); k < context.get_ambient_size(); k += Team::SIZE) memory.x[k] =
        k < LANE_AMBIENT_SIZE ? slot.x[k] : memory.start[k];
    copy(memory.step + 1, slot.tangent, LANE_DIMENSION);
    if constexpr (HAS_ALWAYS_ON)
      back_substitute<Team>(always_on, always_on_inverse, memory.step, context.get_dimension(), LANE_DIMENSION);
    context.for_each_state([&](auto group, int offset, int tangent_offset) INLINED {
      if (tangent_offset <= LANE_DIMENSION) group.normalize(memory.x + offset, memory.x + offset);
      else if constexpr (HAS_ALWAYS_ON)
        group.advance(memory.start + offset, memory.step + tangent_offset, memory.x + offset);
    });
  }
};
