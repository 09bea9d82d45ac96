// The search strategy for a form with several minima: Newton's method from evenly distributed rotations, one per lane.
// The first attempt starts with a fit to all rows. Later attempts start with a fit to a few, which the outliers bias
// differently.
#include "registration/gnc.h"

struct Strategy {
  static constexpr bool IS_VIEW = Model::LINEAR == 6, USES_GUESS = false, STOPS_ON_REPEAT = true;
  static constexpr int FIRST_ROWS = IS_VIEW ? 7 : 16;
  WeightedProblem weighted;
  SimdReal starts[START_COUNT / LANES][9],
      minima[START_COUNT / LANES][Model::LINEAR + 1];  // each linear part, then its cost
  int best;
  bool should_rescale;  // outliers on the shape shrink a view to a point; distant ones inflate a rescaled view

  OUT_OF_LINE void solve(WeightedProblem& weighted) {
    constexpr int MAX_ITERATIONS = 30;
    constexpr Real SQUARED_TOLERANCE = 1e-7;
    ArgMin minimum_cost = {INF, 0};
    for (int group = Team::rank(); group < START_COUNT / LANES; group += Team::SIZE) {
      Real form[Model::FORM];
      UNROLL for (int k = 0; k < Model::FORM; ++k) form[k] = weighted.form[k];
      SimdReal rotation[10];  // with the squared length of its last step
      UNROLL for (int k = 0; k < 9; ++k) rotation[k] = starts[group][k];
      for (int iteration = 0; iteration < MAX_ITERATIONS; ++iteration) {
        Model::take_newton_step(form, rotation, rotation);
        if (Team::reduce_lanes(select(rotation[9] > SQUARED_TOLERANCE, Real(1), Real(0))) == 0) break;
      }
      Model::evaluate_rotation(form, rotation, minima[group]);
      for (int l = 0; l < LANES; ++l) minimum_cost.update(lane(minima[group][Model::LINEAR], l), group * LANES + l);
    }
    minimum_cost = Team::argmin(minimum_cost);
    if (Team::rank() > 0) return;
    best = minimum_cost.index;
    for (int k = 0; k < Model::LINEAR; ++k) weighted.linear[k] = get_entry(best, k);
    if (should_rescale) Model::match_pixel_variance(weighted.form, weighted.linear, weighted.linear);
  }

  FUNCTION Real get_entry(int start, int k) const { return lane(minima[start / LANES][k], start % LANES); }

  // Whether a distant minimum is within the cost of one outlier of the best, as for the mirrored pose of a planar
  // shape.
  FUNCTION bool has_alternative() const {
    const double margin = 1 / weighted.form[Model::FORM] + PIVOT_NOISE<Real>;
    double best_model[Model::LINEAR], other[Model::LINEAR];
    for (int start = 0; start < START_COUNT; ++start) {
      if (!(get_entry(start, Model::LINEAR) - get_entry(best, Model::LINEAR) < margin)) continue;
      for (int k = 0; k < Model::LINEAR; ++k) best_model[k] = get_entry(best, k), other[k] = get_entry(start, k);
      if (are_distant(best_model, other, 3)) return true;
    }
    return false;
  }

  // Whether a view's inliers lie within a threshold of their center, where any rotation fits them at scale zero.
  FUNCTION bool has_collapsed(double threshold_sq) const {
    constexpr int SHIFT_X_SQUARED = 3 * (MAX_AMBIENT_SIZE + 1) + 3;
    const double pixel_variance = weighted.form[Model::FORM - 1] * weighted.form[Model::FORM];
    return IS_VIEW && !(pixel_variance > weighted.moments[SHIFT_X_SQUARED] * threshold_sq);
  }

  // Outlier points far from the object have high leverage. This selects a ball about a random point, whose radius is a
  // few times the distance to the nearest of a few other points. For a compact point set it contains nearly all rows.
  static FUNCTION RowSubset draw_neighborhood(const SolverContext& context, unsigned key) {
    constexpr int NEIGHBOR_COUNT = 8, RADIUS_RATIO = 8;
    RowSubset subset = {key};
    for (int draw = 0; draw <= NEIGHBOR_COUNT; ++draw) {
      const int row_index = random_index(hash_bits(~key, draw), context.arguments.sampled_count);
      Real difference[3] = {};
      for_each_term<SAMPLED>(context, [&](auto, auto rows) INLINED {
        const int row = row_index - rows.term.first;
        if (row >= 0 && row < rows.term.count)
          for (int k = 0; k < 3; ++k) difference[k] = rows.at(row, k) - subset.center[k];
      });
      const Real distance = dot<3>(difference, difference);
      if (draw == 0 && is_finite(distance))
        for (int k = 0; k < 3; ++k) subset.center[k] = difference[k];
      if (draw > 0 && distance > 0)
        subset.radius_sq = minimum(subset.radius_sq, RADIUS_RATIO * RADIUS_RATIO * distance);
    }
    float rows = 0;
    for_each_term<SAMPLED>(context,
                           [&](auto, auto batch) INLINED { rows += minimum(batch.term.count, MAX_SUBSET_SIZE + 0); });
    subset.fraction = minimum(FIRST_ROWS / rows, 0.6f);
    return subset;
  }

  FUNCTION void propose(const SolverContext& context, int attempt, Proposal& proposal) {
    for (int group = Team::rank(); attempt == 0 && group < START_COUNT / LANES; group += Team::SIZE) {
      SimdReal index;
      for (int l = 0; l < LANES; ++l) set_lane(index, l, group * LANES + l);
      Model::get_start(&index, starts[group]);
    }
    if (Team::rank() == 0) should_rescale = attempt % 2 == 0;
    const RowSubset subset = attempt ? draw_neighborhood(context, hash_bits(context.options.seed, attempt))
                                     : RowSubset{context.options.seed};
    const int steps = run_global_gnc(context, subset, weighted, *this);
    if (Team::rank() > 0) return;
    for (int k = 0; k < MAX_AMBIENT_SIZE; ++k) proposal.x[k] = context.memory.x[k];
    proposal.steps = steps;
    proposal.is_ambiguous = has_alternative() || has_collapsed(context.arguments.terms[0].threshold_sq);
  }
};
