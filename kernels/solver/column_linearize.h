// Column-parallel linearization: one Jacobian column per lane, in float64. Rows of all batches share one queue, so that
// subgroups differentiate different factors concurrently, and one short loop adds them all to the system.
#include "solver/cost_totals.h"

constexpr int COLUMNS_PER_VECTOR = LANES_OF<Lanes<double>>;
FUNCTION constexpr int count_vectors(int columns) { return (columns + COLUMNS_PER_VECTOR - 1) / COLUMNS_PER_VECTOR; }

// A queued row's table in SharedMemory::buffer has one line of [J r] per residual.
FUNCTION constexpr int get_pitch(int tangent_size) { return count_vectors(tangent_size + 1) * COLUMNS_PER_VECTOR; }
template <class BatchType> constexpr int TABLE_SIZE = BatchType::RESIDUALS * get_pitch(BatchType::TANGENT_SIZE);
// The entries of [J r]' [J r] that are added to the system: the lower triangle, except the cost.
FUNCTION constexpr int count_products(int tangent_size) { return triangle(tangent_size + 1) - 1; }
// The number of threads per row: one per column on CUDA, and one on the CPU.
template <class BatchType> constexpr int ROW_WORKERS = Team::SIZE > 1 ? BatchType::TANGENT_SIZE : 1;

// Flags that a row's workers set for their columns.
enum RowFlag : unsigned { HAS_NONZERO_JACOBIAN = 1, HAS_INVALID_JACOBIAN = 2 };

// A range of a batch's rows, or of `sample_indices`, which are not gated and may belong to other batches.
struct RowRange {
  const int* sample_indices;
  int begin, length;
  int queue_index, table, product;  // of its first row: in the queue, in the buffer and among the products
  bool requires_jacobian;
};

// Inputs that are loaded on use, since a large factor has more of them than a thread has registers.
template <class Number, int STRIDE> struct StridedInput {
  const Number* first;
  FUNCTION double operator[](int k) const { return first[k * STRIDE]; }
};
template <class BatchType> struct LinkedStates {
  const double* x;
  Links<BatchType> links;
  FUNCTION double operator[](int k) const {
    int index = 0;
    for_each(typename BatchType::StateSlots{}, [&](auto slot) INLINED {
      if (k >= slot.OFFSET) index = maximum(links.offsets[slot.INDEX], 0) + (k - slot.OFFSET);
    });
    return x[index];
  }
};
struct UnitDirections {
  int first;
  FUNCTION Lanes<double> operator[](int k) const { return select(lane_indices<double>() + first == k, 1.0, 0.0); }
};

// Whole subgroups must call this, and synchronize at its end: NVRTC does not reconverge a warp that diverged at an
// atomic in a call.
template <bool USES_GNC, class BatchType>
OUT_OF_LINE void differentiate(SharedMemory& memory, Rows<BatchType> rows, RowRange range, int worker) {
  using SimdDouble = Lanes<double>;
  constexpr int M = BatchType::RESIDUALS, K = BatchType::TANGENT_SIZE, PITCH = get_pitch(K),
                WORKERS = ROW_WORKERS<BatchType>;
  const Term& term = rows.term;
  for (int task = worker; task < range.length * WORKERS; task += Team::SIZE) {
    const int k = task / WORKERS, first_column = task % WORKERS;
    const int row = range.sample_indices ? range.sample_indices[range.begin + k] - term.first : range.begin + k;
    QueuedRow& queued = memory.queued[range.queue_index + k];
    if (first_column == 0) queued.product = range.product + k * count_products(K);
    if (row < 0 || row >= term.count) {
      if (first_column == 0) queued.is_gated = true, queued.passes_gate = false;
      continue;
    }
    const StridedInput<typename BatchType::Number, 1> shared = {rows.shared};
    const StridedInput<typename BatchType::Number, TILE> values = {&rows.at(row, 0)};
    NO_UNROLL for (int v = 16 * first_column; v < BatchType::SHARED; v += 16 * WORKERS) Team::prefetch(rows.shared + v);
    NO_UNROLL for (int v = first_column; v < BatchType::WIDTH; v += WORKERS) Team::prefetch(&rows.at(row, v));
    const Links<BatchType> links = rows.get_links(row);
    // There is no store between the SIMD vectors of a row, so that the compiler can compute the residual once.
    constexpr int VECTOR_COUNT = count_vectors(K) / WORKERS;
    SimdDouble results[VECTOR_COUNT][2 * M], jacobian_norm_sq = {};
    NO_UNROLL for (int vector = 0; vector < VECTOR_COUNT; ++vector)
        BatchType::compute_directional(LinkedStates<BatchType>{memory.x, links}, values, shared,
                                       UnitDirections{(first_column + vector) * COLUMNS_PER_VECTOR}, results[vector]);
    double* table = memory.buffer + range.table + k * TABLE_SIZE<BatchType>;
    for (int vector = 0; vector < VECTOR_COUNT; ++vector) {
      const SimdDouble* column = results[vector] + M;
      UNROLL for (int m = 0; m < M; ++m) reinterpret_cast<SimdDouble*>(table + m * PITCH)[first_column + vector] =
          column[m];
      jacobian_norm_sq += dot<M>(column, column);
    }
    const double local_norm_sq = Team::reduce_lanes(jacobian_norm_sq);
    if (const unsigned row_flags = is_finite(local_norm_sq)
                                       ? (range.requires_jacobian && local_norm_sq > 0) * HAS_NONZERO_JACOBIAN
                                       : HAS_INVALID_JACOBIAN)
      Team::set_bits(memory.row_flags + range.queue_index + k, row_flags);
    for (int c = first_column; c < K; c += WORKERS) queued.indices[c] = links.get_index(c + 1);
    const SimdDouble* result = results[0];
    if (first_column > 0) continue;

    UNROLL for (int m = 0; m < M; ++m) table[m * PITCH + K] = lane(result[m], 0);
    const double square = lane(dot<M>(result, result), 0);
    const bool is_gated = BatchType::IS_SAMPLED && !range.sample_indices && !USES_GNC;
    double loss, weight;
    CostTotals row_totals = {};
    apply_loss<BatchType>(square, term.loss_scale, loss, weight);
    if constexpr (USES_GNC) {
      double at_anchor;
      BatchType::compute_square(LinkedStates<BatchType>{memory.anchor, links}, values, shared, &at_anchor);
      row_totals.saved_cost = apply_gnc_weight<BatchType>(at_anchor, memory.mu, term, loss, weight);
    } else {
      accumulate_rows<BatchType>(row_totals, term, 1, 1, is_gated);
    }
    (BatchType::IS_SAMPLED ? row_totals.inlier_cost : row_totals.always_on_cost) = loss;
    row_totals.inlier_squares = BatchType::IS_SAMPLED ? square : 0;
    queued.row_totals = row_totals, queued.weight = weight, queued.indices[K] = 0;
    queued.table = table - memory.buffer, queued.residual_count = M, queued.tangent_size = K;
    queued.is_gated = is_gated || USES_GNC, queued.requires_jacobian = is_gated && range.requires_jacobian;
    queued.passes_gate = is_usable(square, 0.0, is_gated ? term.threshold_sq : INF, false);
  }
  Team::Subgroup::sync();
}

FUNCTION bool is_row_usable(const SharedMemory& memory, int k) {
  const QueuedRow& row = memory.queued[k];
  return row.passes_gate & !(memory.row_flags[k] & HAS_INVALID_JACOBIAN) &
         (!row.requires_jacobian | memory.row_flags[k] & HAS_NONZERO_JACOBIAN);
}

// The weighted product of a queued row's column `a` with the SIMD vector of columns that starts at `b`.
FUNCTION Lanes<double> multiply_columns(const SharedMemory& memory, const QueuedRow& row, int a, int b) {
  const int pitch = get_pitch(row.tangent_size);
  const double* line = memory.buffer + row.table;
  Lanes<double> sum = {};
  UNROLL_ROWS for (int m = 0; m < row.residual_count; ++m, line += pitch) sum +=
      line[a] * *reinterpret_cast<const Lanes<double>*>(line + b);
  return sum * row.weight;
}

FUNCTION void add_rows_serially(SharedMemory& memory, int count) {
  for (int k = 0; k < count; ++k) {
    const QueuedRow& row = memory.queued[k];
    for (int a = 0, last = is_row_usable(memory, k) ? row.tangent_size : -1; a <= last; ++a)
      for (int b = 0, end = minimum(a + 1, last); b < end; b += COLUMNS_PER_VECTOR) {
        const Lanes<double> sum = multiply_columns(memory, row, a, b);
        for (int l = 0; l < COLUMNS_PER_VECTOR && b + l < end; ++l)
          memory.system.add(row.indices[a], row.indices[b + l], lane(sum, l), PIVOT_NOISE<double>);
      }
  }
}

// Each thread computes one product of any row. Rows may write the same entries, so they are added sequentially.
FUNCTION void add_rows_in_parallel(SharedMemory& memory, int count, int products) {
  NO_UNROLL for (int first = 0, begin = 0, end; first < products; first += Team::SIZE, begin = end - 1) {
    const int product = first + Team::rank();
    int owner = begin, i = -1, j = -1;
    NO_UNROLL for (end = begin + 1; end < count && memory.queued[end].product < first + Team::SIZE; ++end) owner +=
        memory.queued[end].product <= product;
    double sum = 0;
    if (const QueuedRow& row = memory.queued[owner]; product < products && is_row_usable(memory, owner)) {
      const int a = row_of_entry(product - row.product), b = product - row.product - triangle(a);
      sum = lane(multiply_columns(memory, row, a, b), 0), i = row.indices[a], j = row.indices[b];
    }
    NO_UNROLL for (int k = begin; k < end; ++k) {
      if (k == owner) memory.system.add(i, j, sum, PIVOT_NOISE<double>);
      Team::sync();
    }
  }
}

OUT_OF_LINE void add_queued_rows(SharedMemory& memory, int count, int products) {
  Team::sync();
  if constexpr (Team::SIZE == 1) add_rows_serially(memory, count);
  else add_rows_in_parallel(memory, count, products);
  SHORT_LOOP for (int field = Team::subgroup(); field < sizeof(CostTotals) / 8; field += Team::SUBGROUP_COUNT) {
    const bool is_skipped = memory.system.begin() + field == &memory.system.totals.skipped;
    double sum = 0;
    SHORT_LOOP for (int k = Team::Subgroup::rank(); k < count; k += Team::Subgroup::SIZE) {
      const QueuedRow& row = memory.queued[k];
      sum += is_row_usable(memory, k) ? reinterpret_cast<const double*>(&row.row_totals)[field]
                                      : is_skipped && !row.is_gated;
    }
    sum = Team::Subgroup::reduce_sum(sum);
    if (Team::Subgroup::rank() == 0) memory.system.begin()[field] += sum;
  }
  Team::sync();
}

struct RowQueue {
  SharedMemory& memory;
  int count, used, products, subgroups;

  FUNCTION RowQueue(SharedMemory& memory) : memory(memory) { clear(); }

  FUNCTION void clear() {
    count = used = products = subgroups = 0;
    SHORT_LOOP for (int k = Team::rank(); k < MAX_QUEUED_ROWS; k += Team::SIZE) memory.row_flags[k] = 0;
    Team::sync();
  }

  // Differentiates and queues every stride-th range of `total` rows.
  template <bool USES_GNC, class BatchType>
  FUNCTION void add(const Rows<BatchType>& rows, const int* sample_indices, int total, int first, int stride,
                    bool requires_jacobian) {
    constexpr int SUBGROUP_SIZE = Team::Subgroup::SIZE;
    const int max_length = minimum(BUFFER_SIZE / TABLE_SIZE<BatchType>, MAX_QUEUED_ROWS + 0);
    for (int begin = first * max_length; begin < total; begin += stride * max_length) {
      const int length = minimum(max_length, total - begin), tasks = length * ROW_WORKERS<BatchType>;
      if (count + length > MAX_QUEUED_ROWS || used + length * TABLE_SIZE<BatchType> > BUFFER_SIZE) flush(), clear();
      // From the last subgroup down, since row-parallel batches use the subgroups from the first up.
      const int worker = unsigned(Team::SIZE - 1 - Team::rank() - subgroups * SUBGROUP_SIZE) % Team::SIZE;
      if (worker / SUBGROUP_SIZE * SUBGROUP_SIZE < tasks)
        differentiate<USES_GNC>(memory, rows, {sample_indices, begin, length, count, used, products, requires_jacobian},
                                worker);
      products += length * count_products(BatchType::TANGENT_SIZE);
      count += length, used += length * TABLE_SIZE<BatchType>, subgroups += (tasks + SUBGROUP_SIZE - 1) / SUBGROUP_SIZE;
    }
  }

  FUNCTION void flush() {
    if (count) add_queued_rows(memory, count, products);
  }
};
