// RANSAC in one launch: pack, reduce the always-on batches, draw rounds of hypotheses, refine the best, classify.
// The generated code includes lane_search.h or team_search.h first.
#include "solver/classify.h"
#include "solver/pack.h"

struct Finalist {
  double key, inliers;
  int slot;
};

struct Scratch {
  SharedMemory memory;
  HypothesisSearch search;
  Finalist finalists[MAX_FINALISTS];
  RefinementStates states;
};

// Linearizes the always-on batches at the initial state, and returns their rank in the sampled states.
FUNCTION int reduce_always_on(SolverContext& context, HypothesisSearch& search, CostTotals& totals) {
  SharedMemory& memory = context.memory;
  // Every team needs the result. For few rows, computing it redundantly is faster than a grid reduction.
  const Grid full_grid = context.grid;
  if (context.arguments.refines_on_one_team) context.grid.block = 0, context.grid.blocks = 1;
  totals = linearize<ALWAYS_ON_ROWS>(context);
  context.grid.block = full_grid.block, context.grid.blocks = full_grid.blocks;
  if (Team::rank() == 0) memory.system.A[0] = totals.always_on_cost;
  Team::sync();
  const int sampled_dimension = context.arguments.sampled_dimension;
  eliminate<Team>(memory.system.A, memory.inverse, memory.system.noise, context.get_dimension(), sampled_dimension);
  search.store_prior(context);
  if (context.options.sample_size) return 0;
  eliminate<Team>(memory.system.A, memory.inverse, memory.system.noise, sampled_dimension);
  return count_pivots(memory.inverse, 1, sampled_dimension);
}

// Draws hypotheses until a better model is improbable. Rounds grow, since a long search is likely to continue. The
// returned index is -1 if the CPU would exceed its hypothesis budget.
FUNCTION ArgMin draw_rounds(SolverContext& context, HypothesisSearch& search, const HypothesisSlots& slots,
                            const SampleSizes& sizes, int step) {
  const Options& options = context.options;
  const Grid& grid = context.grid;
  SHORT_LOOP for (int s = Team::rank(); s < slots.count_per_team; s += Team::SIZE) {
    slots.get_local(context, s).key = INF, slots.get_local(context, s).valid_count = 0;
  }
  Team::sync();
  constexpr int MIN_HYPOTHESES_FOR_BUDGET = 64;
  const int granularity = context.arguments.first_round_size;
  int drawn_count = 0, rounds = 0;
  for (int size = granularity;;) {
    size = minimum(size, options.max_hypotheses - drawn_count);
    const int begin = drawn_count + 1LL * size * grid.block / grid.blocks,
              end = drawn_count + (grid.block + 1LL) * size / grid.blocks;
    search.evaluate_hypotheses(context, slots, sizes, {0, 1, step, hash_bits(~options.seed)}, begin, end);
    drawn_count += size, ++rounds;
    grid.sync();
    const ArgMin best = slots.find_best();
    float required_count = options.max_hypotheses;
    if (best.key < INF) {
      const HypothesisSlot& slot = slots.all[best.index];
      const float ratio = minimum(1.0f, float(slot.inliers) * step / context.arguments.sampled_count);
      required_count =
          minimum(required_count, count_required_hypotheses(context, sizes, ratio, sizes.get_size(slot.hypothesis)));
    }
    if (drawn_count >= required_count || rounds == options.max_rounds) {
      if (grid.block == 0 && Team::subgroup() == Team::SUBGROUP_COUNT - 1) {
        int valid_count = 0;
        SHORT_LOOP for (int s = Team::Subgroup::rank(); s < slots.count; s += Team::Subgroup::SIZE) valid_count +=
            slots.all[s].valid_count;
        valid_count = Team::Subgroup::reduce_sum(valid_count);
        if (Team::Subgroup::rank() == 0)
          context.get_result()[NUM_ROUNDS] = rounds, context.get_result()[NUM_HYPOTHESES] = drawn_count,
          context.get_result()[NUM_VALID_HYPOTHESES] = valid_count;
      }
      return best;
    }
    if (Team::SIZE == 1 && context.arguments.hypothesis_budget && drawn_count >= MIN_HYPOTHESES_FOR_BUDGET &&
        required_count > context.arguments.hypothesis_budget)
      return {INF, -1};
    size = minimum(minimum(drawn_count, int(required_count) + 1 - drawn_count), context.arguments.max_round_size);
    size = (size + granularity - 1) / granularity * granularity;
    grid.sync();  // no slot may change while another team reads it
  }
}

// Sorts the best slots into the finalists. If they were scored on a subset, they are rescored on all rows.
FUNCTION int rank_finalists(SolverContext& context, Scratch& scratch, const HypothesisSlots& slots, ArgMin best,
                            int step) {
  // No other model can have more inliers than one with over half of the rows. A subset's count needs a margin.
  const bool has_majority =
      best.key < INF && slots.all[best.index].inliers * step > (step > 1 ? 0.6 : 0.5) * context.arguments.sampled_count;
  int count = 0;
  for (ArgMin next = best; next.key < INF;) {
    const HypothesisSlot& slot = slots.all[next.index];
    Finalist finalist = {slot.key, slot.inliers, next.index};
    if (step > 1 && !has_majority) {
      scratch.search.restore(context, slot);
      const Score score = score_all_rows(context);
      finalist.key = compute_ranking_key(context, score, slot.always_on_cost), finalist.inliers = score.inliers;
    }
    if (Team::rank() == 0) {
      int position = count;
      for (; position > 0 && finalist.key < scratch.finalists[position - 1].key; --position)
        scratch.finalists[position] = scratch.finalists[position - 1];
      scratch.finalists[position] = finalist;
    }
    if (++count == context.options.scoring_finalists || has_majority) break;
    next = slots.find_best(next);
  }
  Team::sync();
  return count;
}

FUNCTION void run(const Arguments& arguments, Scratch& scratch, int block, int blocks) {
  SolverContext context(arguments, scratch.memory, block, blocks);
  pack(context);
  CostTotals always_on = {};
  int prior_rank = 0;
  if constexpr (HAS_ALWAYS_ON) prior_rank = reduce_always_on(context, scratch.search, always_on);
  const SampleSizes sizes = SampleSizes::from_prior_rank(context, prior_rank);
  const int subset = context.options.scoring_subset_size;
  const int step = subset && arguments.sampled_count / 2 > subset ? arguments.sampled_count / subset : 1;
  const HypothesisSlots slots(context);
  const ArgMin best = draw_rounds(context, scratch.search, slots, sizes, step);
  if (Team::SIZE == 1 && best.index < 0) {
    context.get_result()[BUDGET_EXCEEDED] = true;
    return;
  }
  // Few rows are refined by one team. A second one repeats that, and classifies while the first checks the solution.
  Grid pair = context.grid;
  pair.blocks =
      arguments.refines_on_one_team && Team::SIZE > 1 && CHECKED_DIMENSION && !IS_STRICT ? minimum(pair.blocks, 2) : 1;
  if (arguments.refines_on_one_team) {
    if (context.grid.block >= pair.blocks) return;
    context.is_classifier = context.grid.block == 1, context.grid.block = 0, context.grid.blocks = 1;
  }

  // A minimal sample's score is noisy, so the other finalists are refined too while one could have more inliers.
  // Finalists whose inliers are a subset of the best's are skipped.
  const int finalists = rank_finalists(context, scratch, slots, best, step);
  const Solution solution =
      refine_candidates<true>(context, scratch.states, finalists, [&](int f, const Solution& best) INLINED {
        if (2 * best.totals.inliers > arguments.sampled_count || 2 * scratch.finalists[f].inliers < best.totals.inliers)
          return false;
        scratch.search.restore(context, slots.all[scratch.finalists[f].slot]);
        return best.totals.inliers == 0 || has_new_inliers(context, scratch.states.best);
      });
  if (pair.blocks > 1 && !context.is_classifier) {
    pair.sync(solution.was_probed);
    if (!solution.was_probed) return;
  }
  const int hypothesis = solution.candidate < 0 ? 0 : slots.all[scratch.finalists[solution.candidate].slot].hypothesis;
  report_inliers(context, always_on.skipped > 0 ? INVALID_ALWAYS_ON : solution.termination, solution.determinacy,
                 minimum(sizes.get_size(hypothesis), arguments.full_sample_size), always_on.always_on_cost,
                 solution.totals.always_on_cost);
  if (context.is_classifier) pair.sync(false);
}
