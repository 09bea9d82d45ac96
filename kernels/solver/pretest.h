// On the CPU, rejects poor hypotheses on a few random rows before scoring. A GPU has no pretest: its subgroups score
// concurrently, and would wait for the slowest.
#include "solver/lane_hypotheses.h"

struct Pretest {
  static constexpr int MAX_ROWS = LANES > 1 ? 256 : 1;
  SampledRows rows[MAX_ROWS / LANES];
  static constexpr int HYPOTHESES_PER_DRAW = 256;
  int vector_count = 0, drawn_vector_count = 0, drawn_hypothesis = 0;
  float min_inlier_count = 0;

  // Accepts nearly every hypothesis with half of the best inlier ratio, so that a noisy one of another model passes.
  FUNCTION void draw(const SolverContext& context, float best_ratio, int hypothesis) {
    const float row_count = minimum(14 / best_ratio, float(MAX_ROWS)), expected = row_count * best_ratio / 2;
    min_inlier_count = expected - 2 * math::sqrt(expected);
    vector_count = min_inlier_count > 0 && 2 * row_count < context.arguments.sampled_count
                       ? (int(row_count) + LANES - 1) / LANES
                       : 0;
    if (hypothesis > 0 && hypothesis < drawn_hypothesis + HYPOTHESES_PER_DRAW && vector_count <= drawn_vector_count)
      return;
    drawn_vector_count = vector_count, drawn_hypothesis = hypothesis;
    const unsigned key = hash_bits(~context.options.seed, hypothesis);
    for (int k = 0; k < vector_count * LANES; ++k)
      fetch_row(context, random_index(hash_bits(key, k), context.arguments.sampled_count), true, k % LANES,
                rows[k / LANES]);
  }

  FUNCTION bool accepts(const SolverContext& context, const Real* state) const {
    if (LANES == 1 || vector_count == 0) return true;
    SimdReal count = {};
    for_each_term<SAMPLED>(context, [&](auto batch_type, auto batch) INLINED {
      Real x[batch_type.AMBIENT_SIZE + 1], shared[batch_type.SHARED + 1];
      batch.load_shared(shared), batch.get_links(0).gather(state, x);
      const Real threshold_sq = batch.term.threshold_sq, index = &batch.term - context.arguments.terms;
      for (int k = 0; k < vector_count; ++k) {
        SimdReal square;
        batch_type.compute_square(x, rows[k].values, shared, &square);
        count += select(logical_and(rows[k].term == index, square <= threshold_sq), Real(1), Real(0));
      }
    });
    return Team::reduce_lanes(count) >= min_inlier_count;
  }
};
