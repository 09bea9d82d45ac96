// Measures how many of the inliers are independent. solver/significance.py makes the decision.
#include "solver/row_pack.h"

template <class BatchType, class Column>
constexpr bool IS_DATA =
    !Column::SHARED && Column::INDEX != BatchType::WHITENING_COLUMN && Column::INDEX != BatchType::LINK_COLUMN;

// Which lanes hold rows of this kind on the same states as `row`.
template <class BatchType>
FUNCTION auto is_comparable(const SampledRows& sampled_rows, const Rows<BatchType>& rows, int row) {
  auto result =
      logical_and(sampled_rows.term >= Real(BatchType::FIRST_TERM), sampled_rows.term < Real(BatchType::END_TERM));
  if constexpr (BatchType::IS_LINKED)
    UNROLL for (int k = Rows<BatchType>::LINKS + 1; k < BatchType::WIDTH; ++k) result =
        logical_and(result, sampled_rows.values[k] == rows.at(row, k));
  return result;
}

// Calls visit(offset, squared distances between the lanes and `row`) for each data array.
template <class BatchType, class F>
FUNCTION void for_each_distance(const SampledRows& sampled_rows, const Rows<BatchType>& rows, int row, F visit) {
  for_each(typename BatchType::Columns{}, [&](auto column) INLINED {
    if constexpr (IS_DATA<BatchType, decltype(column)>) {
      SimdReal distance = {};
      UNROLL for (int k = column.OFFSET; k < column.OFFSET + column.WIDTH; ++k) {
        const SimdReal difference = sampled_rows.values[k] - rows.at(row, k);
        distance += difference * difference;
      }
      visit(column.OFFSET, distance);
    }
  });
}

// Counts the pairs of these inliers that are duplicates: their arrays differ by at most a few percent of the inliers'
// extent, and one row remains within two thresholds whichever of its values is replaced by the other's.
FUNCTION float count_duplicate_pairs(const SolverContext& context, const int* indices, int count, bool is_exact) {
  using Subgroup = Team::Subgroup;
  SimdReal pair_count = {};
  NO_UNROLL for (int first = Subgroup::rank() * LANES; first < count; first += Subgroup::SIZE * LANES) {
    SampledRows sampled_rows;
    fetch_rows(context, indices, first, count, sampled_rows);
    SimdReal extents[MAX_SAMPLED_WIDTH + 1] = {};
    NO_UNROLL for (int other = 0; other < minimum(count, EXTENT_SAMPLE_SIZE + 0);
                   ++other) visit_row(context, indices[other], [&](auto batch_type, auto rows, int row) INLINED {
      const auto is_member =
          logical_and(sampled_rows.term >= Real(batch_type.FIRST_TERM), sampled_rows.term < Real(batch_type.END_TERM));
      for_each_distance(sampled_rows, rows, row, [&](int offset, SimdReal distance) INLINED {
        extents[offset] = maximum(extents[offset], select(is_member, distance, Real(0)));
      });
    });
    NO_UNROLL for (int other = Team::subgroup(); other < minimum(first + LANES, count); other += Team::SUBGROUP_COUNT)
        visit_row(context, indices[other], [&](auto batch_type, auto rows, int row) INLINED {
          const Real tolerance =
              is_exact ? 0 : Real(0.01) * (batch_type.MATCH_WIDTH ? MATCH_DUPLICATE_PERCENT : DUPLICATE_PERCENT);
          auto is_duplicate = logical_and(is_comparable(sampled_rows, rows, row), lane_indices<Real>() + first > other);
          for_each_distance(sampled_rows, rows, row, [&](int offset, SimdReal distance) INLINED {
            is_duplicate = logical_and(is_duplicate, distance <= extents[offset] * (tolerance * tolerance));
          });
          NO_UNROLL for (int k = 0; k < batch_type.DATA_WIDTH && math::any(is_duplicate); ++k) {
            SampledRows hybrid = sampled_rows;
            UNROLL for (int v = 0; v < batch_type.DATA_WIDTH; ++v) if (v == k) hybrid.values[v] =
                broadcast<SimdReal>(rows.at(row, k));
            is_duplicate =
                logical_and(is_duplicate, compute_relative_errors(context, context.memory.x, hybrid) <= Real(4));
          }
          pair_count += select(is_duplicate, Real(1), Real(0));
        });
  }
  return Team::reduce_sum(pair_count);
}

// Whether most outliers differ from some inlier only in the measured values, as ranges to a few beacons do. Similar
// inliers are then repeated measurements, and not duplicates.
FUNCTION bool has_repeated_measurements(const SolverContext& context, const int* inliers, int inlier_count,
                                        int* outliers) {
  const int count = sample_rows(context, 4, INF, SMALL_SAMPLE_SIZE, outliers);
  SimdReal repeat_count = {};
  NO_UNROLL for (int first = Team::rank() * LANES; first < count; first += Team::SIZE * LANES) {
    SampledRows sampled_rows;
    fetch_rows(context, outliers, first, count, sampled_rows);
    SimdReal is_repeat = {};
    NO_UNROLL for (int other = 0; other < inlier_count; ++other)
        visit_row(context, inliers[other], [&](auto batch_type, auto rows, int row) INLINED {
          SimdReal difference_count = {};
          UNROLL for (int k = 0; k < batch_type.DATA_WIDTH; ++k) difference_count +=
              select(sampled_rows.values[k] == rows.at(row, k), Real(0), Real(1));
          const auto is_match =
              logical_and(is_comparable(sampled_rows, rows, row), difference_count <= Real(batch_type.RESIDUALS));
          is_repeat = select(is_match, Real(1), is_repeat);
        });
    repeat_count += is_repeat;
  }
  return 2 * Team::reduce_sum(repeat_count) > count;
}

// Pairs the first array of random rows with the other arrays of other rows, and counts the pairs whose relative error
// is at most `max_error`.
FUNCTION float count_mismatched_inliers(const SolverContext& context, Real max_error) {
  SimdReal count = {};
  NO_UNROLL for (int first = Team::rank() * LANES; first < MISMATCH_COUNT; first += Team::SIZE * LANES) {
    if (Team::SIZE == 1 && first == MISMATCH_COUNT / 4 && !math::any(count > Real(0))) break;
    SampledRows sampled_rows;
    unsigned keys[LANES];
    for (int l = 0; l < LANES; ++l) keys[l] = hash_bits(context.options.seed + 1, first + l);
    NO_UNROLL for (int l = 0; l < LANES; ++l)
        visit_row(context, random_index(keys[l], context.arguments.sampled_count),
                  [&](auto batch_type, auto rows, int row) INLINED {
                    int other = random_index(keys[l] * 0x9e3779b9u, rows.term.count - 1);
                    other = minimum(other + (other >= row), rows.term.count - 1);
                    UNROLL for (int k = 0; k < batch_type.WIDTH; ++k)
                        set_lane(sampled_rows.values[k], l, rows.at(k < batch_type.MATCH_WIDTH ? other : row, k));
                    set_lane(sampled_rows.term, l,
                             batch_type.MATCH_WIDTH > 0 && other != row ? &rows.term - context.arguments.terms : -1);
                  });
    count += select(compute_relative_errors(context, context.memory.x, sampled_rows) <= max_error, Real(1), Real(0));
  }
  return Team::reduce_sum(count);
}
