// Builds the normal equations at SharedMemory::x. Small factors are row-parallel: one row per lane, in the problem's
// precision. Large or precise factors are column-parallel: one Jacobian column per lane, in float64.
#include "solver/column_linearize.h"

enum Selection { ALWAYS_ON_ROWS, SAMPLE_ROWS, INLIER_ROWS, WEIGHTED_ROWS };

struct IdentityIndices {
  static FUNCTION int get_index(int column) { return column; }
};

// Adds weight * [r J]' [r J], except its first entry, for the selected lanes. `columns` holds r, then J by columns.
template <class BatchType, bool WEIGHTED, class Mask, class Indices>
FUNCTION void add_products(SimdReal* columns, Mask is_selected, SimdReal weight, const Indices& indices,
                           SimdReal* sums) {
  constexpr int M = BatchType::RESIDUALS;
  UNROLL for (int k = 0; k < M * (BatchType::TANGENT_SIZE + 1); ++k) columns[k] =
      select(is_selected, columns[k], Real(0));
  if constexpr (WEIGHTED) weight = select(is_selected, weight, Real(0));
  UNROLL for (int a = 1; a <= BatchType::TANGENT_SIZE; ++a) {
    UNROLL for (int m = 0; m < M; ++m) {
      const SimdReal weighted = WEIGHTED ? weight * columns[a * M + m] : columns[a * M + m];
      UNROLL for (int b = 0; b <= a; ++b) sums[symmetric_entry(indices.get_index(a), indices.get_index(b))] +=
          weighted * columns[b * M + m];
    }
  }
}

template <bool USES_GNC, class BatchType>
FUNCTION void add_row_parallel(const SolverContext& context, const Rows<BatchType>& rows) {
  // Static, since GCC 12 crashes when the lambda below captures them.
  static constexpr int M = BatchType::RESIDUALS, K = BatchType::TANGENT_SIZE, ENTRIES = triangle(K + 1),
                       COUNT = ENTRIES, SQUARES = ENTRIES + 1;
  System& system = context.memory.system;
  const Term& term = rows.term;
  const Tiles tiles = Tiles::from_grid(context.grid);
  const bool requires_jacobian = BatchType::IS_SAMPLED && context.options.require_informative_inliers;
  const double threshold_sq = USES_GNC ? INF : term.threshold_sq, scale = term.loss_scale;
  const Real mu = USES_GNC ? context.memory.mu : 0;
  Real shared[BatchType::SHARED + 1];
  rows.load_shared(shared);
  rows.for_each_segment(tiles, [&](int begin, int end, const Links<BatchType>& links) INLINED {
    Real x[BatchType::AMBIENT_SIZE + 1], anchor[BatchType::AMBIENT_SIZE + 1];
    links.gather(context.memory.x, x);
    if constexpr (USES_GNC) links.gather(context.memory.anchor, anchor);
    SimdReal sums[ENTRIES + 2] = {};
    rows.for_each_row(begin, end, tiles, [&](int, const SimdReal* row, auto is_in_range) INLINED {
      SimdReal columns[M * (K + 1)], loss, weight;
      BatchType::linearize(x, row, shared, columns);
      const SimdReal square = dot<M>(columns, columns);
      const auto is_selected = logical_and(
          is_in_range, is_usable(square, dot<M * K>(columns + M, columns + M), threshold_sq, requires_jacobian));
      apply_loss<BatchType>(square, scale, loss, weight);
      SimdReal reference_square = square;
      if constexpr (USES_GNC)
        BatchType::compute_square(anchor, row, shared, &reference_square),
            reference_square = apply_gnc_weight<BatchType>(reference_square, mu, term, loss, weight);
      add_products<BatchType, USES_GNC || BatchType::HAS_LOSS>(columns, is_selected, weight, IdentityIndices{}, sums);
      sums[0] += select(is_selected, loss, Real(0));
      sums[SQUARES] += select(is_selected, reference_square, Real(0));
      sums[COUNT] += select(is_selected, Real(1), Real(0));
    });
    Team::sum(sums, [&](int k, double value) INLINED {
      CostTotals& totals = system.totals;
      if (USES_GNC && k >= COUNT) (k == COUNT ? totals.inliers : totals.saved_cost) += value;
      else if (k == COUNT)
        accumulate_rows<BatchType>(totals, term, value, context.grid.block ? 0 : end - begin, BatchType::IS_SAMPLED);
      else if (k == SQUARES) totals.inlier_squares += BatchType::IS_SAMPLED ? value : 0;
      else if (k == 0) (BatchType::IS_SAMPLED ? totals.inlier_cost : totals.always_on_cost) += value;
      else
        system.add(links.get_index(row_of_entry(k)), links.get_index(k - triangle(row_of_entry(k))), value,
                   PIVOT_NOISE<Real>);
    });
  });
}

// Every team of the grid gets the whole system. Entry 0 of the matrix is zero.
template <Selection SELECTION> FUNCTION CostTotals linearize(SolverContext& context, int sample_size = 0) {
  constexpr int ROLE = SELECTION == ALWAYS_ON_ROWS ? ALWAYS_ON : ANY_ROLE;
  System& system = context.memory.system;
  const int length = System::get_length(context.get_dimension());
  Team::sync();
  SHORT_LOOP for (int k = Team::rank(); k < length; k += Team::SIZE) system.begin()[k] = 0;
  RowQueue queue(context.memory);  // ends with a barrier
  for_each_term<ROLE>(context, [&](auto batch_type, auto rows) INLINED {
    using BatchType = decltype(batch_type);
    if constexpr (SELECTION == SAMPLE_ROWS && BatchType::IS_SAMPLED)
      queue.add<false>(rows, context.memory.sample_indices, sample_size, 0, 1, false);
    else if constexpr (BatchType::IS_COLUMN_PARALLEL)
      queue.add<SELECTION == WEIGHTED_ROWS && BatchType::IS_SAMPLED>(rows, nullptr, rows.term.count, context.grid.block,
                                                                     context.grid.blocks,
                                                                     context.options.require_informative_inliers);
  });
  for_each_term<ROLE>(context, [&](auto batch_type, auto rows) INLINED {
    using BatchType = decltype(batch_type);
    if constexpr (!BatchType::IS_COLUMN_PARALLEL && !(SELECTION == SAMPLE_ROWS && BatchType::IS_SAMPLED))
      add_row_parallel<SELECTION == WEIGHTED_ROWS && BatchType::IS_SAMPLED>(context, rows);
  });
  queue.flush();
  context.grid.sum(system.begin(), length);
  return system.totals;
}
