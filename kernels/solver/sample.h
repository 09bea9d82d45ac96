// Draws the samples, and computes the required number of hypotheses.
#include "solver/rows.h"

// Always-on factors leave fewer directions for a sample to determine, but only if they are tight, which their rank does
// not show. So even hypotheses use the reduced size, odd ones the full size, and the best one's size sets the stopping
// rule.
struct SampleSizes {
  int reduced, full;

  static FUNCTION SampleSizes from_prior_rank(const SolverContext& context, int prior_rank) {
    if constexpr (CLOSED_FORM) return {MAX_SAMPLE, MAX_SAMPLE};
    if (const int configured = context.options.sample_size) return {configured, configured};
    const int residuals = context.arguments.min_residual_count, full = context.arguments.full_sample_size;
    const int free_dimension = context.arguments.sampled_dimension - prior_rank;
    const int reduced = minimum(maximum((free_dimension + residuals - 1) / residuals, full > 2 ? 2 : 1),
                                minimum(full, context.arguments.sampled_count));
    return {reduced, full <= context.arguments.sampled_count ? full : reduced};
  }

  FUNCTION int get_size(int hypothesis) const { return hypothesis % 2 ? full : reduced; }
};

FUNCTION int draw_row(const SolverContext& context, int hypothesis, int attempt, int population) {
  return random_index(hash_bits(hash_bits(context.options.seed, hypothesis), attempt), population);
}

// Draws distinct rows, numbered across all sampled batches. With a quality ranking, half of the hypotheses draw only
// from its best half, quarter, eighth and so on.
FUNCTION void draw_sample(const SolverContext& context, int hypothesis, int size, int* sample_indices) {
  const int rows = context.arguments.sampled_count;
  const int* ranking = static_cast<const int*>(context.arguments.ranking);
  int population = rows;
  if (ranking && hypothesis / 2 % 2 == 0) {
    int halvings = 0;
    while (rows >> (halvings + 1) >= 4 * size) ++halvings;
    if (halvings) population = rows >> (1 + hypothesis / 4 % halvings);
  }
  for (int count = 0, attempt = 0; count < size; ++count) {
    for (bool is_new = false; !is_new;) {
      sample_indices[count] = draw_row(context, hypothesis, attempt++, population), is_new = true;
      for (int k = 0; k < count; ++k) is_new &= sample_indices[k] != sample_indices[count];
    }
  }
  for (int k = 0; ranking && k < size; ++k)
    sample_indices[k] = ranking[1LL * context.problem * rows + sample_indices[k]];
}

// The inlier ratio below which an outlier-free sample is improbable among the first `drawn_count`.
FUNCTION float get_min_searched_ratio(const SolverContext& context, const SampleSizes& sizes, int drawn_count) {
  constexpr float MIN_INLIER_SAMPLES = 0.02f;  // expected so far; the default confidence requires seven
  if (drawn_count == 0 || context.arguments.ranking) return 0;
  return math::exp(math::log(MIN_INLIER_SAMPLES / drawn_count) / sizes.reduced);
}

// The number of hypotheses after which a better model than the best so far is improbable.
FUNCTION float count_required_hypotheses(const SolverContext& context, const SampleSizes& sizes, float ratio,
                                         int best_size) {
  if (ratio >= float(context.options.early_stop_inlier_ratio)) return 0;
  // A model with few more inliers than its sample is no evidence that its sample size suffices.
  const bool is_confirmed = ratio * context.arguments.sampled_count >= 2 * sizes.full + 4 || ratio > 0.5f;
  const int size = is_confirmed ? best_size : sizes.full;
  float probability = context.arguments.ranking ? 0.5f : 1.0f;
  if (size > sizes.reduced) probability /= 2;
  for (int k = 0; k < size; ++k) probability *= ratio;
  return float(context.options.log_failure) /
         (probability < 1e-3f ? -probability - 1e-30f : math::log(1 - minimum(probability, 0.999999f)));
}
