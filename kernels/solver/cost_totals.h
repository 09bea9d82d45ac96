// Decides which rows enter the normal equations, and adds their costs to the totals.
#include "solver/rows.h"

// Whether a row can enter the equations, from its squared residual and the squared norm of its Jacobian.
template <class T> FUNCTION auto is_usable(T square, T jacobian_norm_sq, double threshold_sq, bool requires_jacobian) {
  using Number = ScalarOf<T>;
  const auto is_within_threshold = logical_and(square <= Number(threshold_sq), is_finite(square + jacobian_norm_sq));
  return logical_and(is_within_threshold, jacobian_norm_sq > Number(requires_jacobian ? 0 : -1));
}

// Adds `count` usable rows, out of `row_count`, to the totals.
template <class BatchType>
FUNCTION void accumulate_rows(CostTotals& totals, const Term& term, double count, double row_count, bool is_gated) {
  if (!is_gated) totals.skipped += row_count - count;
  if constexpr (BatchType::IS_SAMPLED) {
    double threshold_loss, weight;
    apply_loss<BatchType>(term.threshold_sq, term.loss_scale, threshold_loss, weight);
    totals.inliers += count, totals.saved_squares += count * term.threshold_sq,
        totals.saved_cost += count * threshold_loss;
  } else {
    totals.always_on_residuals += count * BatchType::RESIDUALS;
  }
}

// Scales a row's loss and weight by the GNC weight of its residual at the anchor state. Returns the scaled loss at the
// anchor, which replaces the row's loss if a step makes the row unusable.
template <class BatchType, class T>
FUNCTION T apply_gnc_weight(T at_anchor, ScalarOf<T> mu, const Term& term, T& loss, T& weight) {
  using Number = ScalarOf<T>;
  const T error = at_anchor * Number(1 / term.threshold_sq);
  T gnc_weight, anchor_loss, unused;
  GncLoss::compute_weight(&error, &mu, &gnc_weight);
  apply_loss<BatchType>(at_anchor, term.loss_scale, anchor_loss, unused);
  gnc_weight = select(is_finite(error), mu > 0 ? gnc_weight : broadcast<T>(Number(1)), Number(0));
  loss *= gnc_weight, weight *= gnc_weight;
  return select(is_finite(error), anchor_loss * gnc_weight, Number(0));
}
