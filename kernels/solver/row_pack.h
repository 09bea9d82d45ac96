// Arbitrary sampled rows, one in each lane. Rows are numbered across all sampled batches.
#include "solver/rows.h"

// Lanes may hold rows of different batches. `term` is the batch's index, or -1 for an unused lane.
struct SampledRows {
  SimdReal values[MAX_SAMPLED_WIDTH + 1], term;
};

// Calls visit(kind, rows, index in the batch) for the batch that holds the row.
template <class F> FUNCTION void visit_row(const SolverContext& context, int index, F visit) {
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    const int row = index - rows.term.first;
    if (row >= 0 && row < rows.term.count) visit(batch_type, rows, row);
  });
}

FUNCTION void fetch_row(const SolverContext& context, int row_index, bool is_used, int l, SampledRows& sampled_rows) {
  visit_row(context, row_index, [&](auto batch_type, auto rows, int row) INLINED {
    UNROLL for (int k = 0; k < batch_type.WIDTH; ++k) set_lane(sampled_rows.values[k], l, rows.at(row, k));
    set_lane(sampled_rows.term, l, is_used ? &rows.term - context.arguments.terms : -1);
  });
}

// Lane l gets the row indices[first + l]; lanes beyond `count` are unused.
FUNCTION void fetch_rows(const SolverContext& context, const int* indices, int first, int count,
                         SampledRows& sampled_rows) {
  NO_UNROLL for (int l = 0; l < LANES; ++l)
      fetch_row(context, indices[minimum(first + l, count - 1)], first + l < count, l, sampled_rows);
}

// The squared residuals in units of the squared thresholds; NaN in unused lanes.
FUNCTION SimdReal compute_relative_errors(const SolverContext& context, const double* state,
                                          const SampledRows& sampled_rows) {
  SimdReal errors = broadcast<SimdReal>(Real(NOT_A_NUMBER));
  for_each_term<SAMPLED>(context, [&](auto batch_type, auto rows) INLINED {
    using BatchType = decltype(batch_type);
    const auto is_member = sampled_rows.term == Real(&rows.term - context.arguments.terms);
    if (!math::any(is_member)) return;
    Real shared[BatchType::SHARED + 1];
    rows.load_shared(shared);
    SimdReal square;
    if constexpr (BatchType::IS_LINKED) {
      SimdReal x[BatchType::AMBIENT_SIZE + 1];
      for_each(typename BatchType::StateSlots{}, [&](auto slot) INLINED {
        const SimdReal offsets =
            select(is_member, sampled_rows.values[Rows<BatchType>::LINKS + 1 + slot.INDEX], Real(0));
        for (int l = 0; l < LANES; ++l)
          for (int k = 0; k < slot.AMBIENT_SIZE; ++k)
            set_lane(x[slot.OFFSET + k], l, Real(state[maximum(int(lane(offsets, l)), 0) + k]));
      });
      BatchType::compute_square(x, sampled_rows.values, shared, &square);
    } else {
      Real x[BatchType::AMBIENT_SIZE + 1];
      rows.get_links(0).gather(state, x);
      BatchType::compute_square(x, sampled_rows.values, shared, &square);
    }
    errors = select(is_member, square * math::reciprocal(Real(rows.term.threshold_sq)), errors);
  });
  return errors;
}

// Writes the indices of up to `capacity` random rows whose relative error at SharedMemory::x is within [low, high], and
// returns their number. Rows are visited in the order of a permutation, so that their order in the input is irrelevant.
FUNCTION int sample_rows(const SolverContext& context, Real low, Real high, int capacity, int* indices) {
  const unsigned row_count = context.arguments.sampled_count;
  int bit_count = 1, count = 0;
  while (row_count > 1u << bit_count) ++bit_count;
  Team::sync();
  NO_UNROLL for (unsigned first = 0; first < 1u << bit_count && count < capacity; first += Team::SIZE * LANES) {
    SampledRows sampled_rows;
    int rows[LANES];
    for (int l = 0; l < LANES; ++l) {
      const unsigned position = first + Team::rank() * LANES + l;
      rows[l] = position < 1u << bit_count ? permute(position, bit_count) : row_count;
    }
    NO_UNROLL for (int l = 0; l < LANES; ++l)
        fetch_row(context, minimum<unsigned>(rows[l], row_count - 1), rows[l] < row_count, l, sampled_rows);
    const SimdReal errors = compute_relative_errors(context, context.memory.x, sampled_rows);
    for (int l = 0; l < LANES; ++l) {
      const bool is_selected = (lane(errors, l) >= low) & (lane(errors, l) <= high);
      const int position = Team::append(is_selected, count);
      if (is_selected && position < capacity) indices[position] = rows[l];
    }
  }
  Team::sync();
  return minimum(count, capacity);
}

FUNCTION void sample_inliers(const SolverContext& context) {
  const int count = sample_rows(context, 0, 1, SMALL_SAMPLE_SIZE, context.memory.inlier_sample);
  if (Team::rank() == 0) context.memory.inlier_sample_size = count;
  Team::sync();
}
