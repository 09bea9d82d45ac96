// One batch's part of a sparse system. A row's `columns` hold its residual, then its Jacobian by columns. `offsets` and
// `tangent_offsets` have an entry for each of its state slots, negative if that state is constant.
struct Scratch {};

constexpr int M = BatchType::RESIDUALS, K = BatchType::TANGENT_SIZE, SLOTS = BatchType::SLOTS, COLUMNS = (K + 1) * M;
using Index = long long;

FUNCTION double* as_doubles(void* address) { return static_cast<double*>(address); }
FUNCTION const Index* as_indices(void* address) { return static_cast<const Index*>(address); }

FUNCTION double dot_columns(const double* a, const double* b) {
  double sum = 0;
  for (int m = 0; m < M; ++m) sum += a[m] * b[m];
  return sum;
}

// Calls visit(a Jacobian column, its unknown) for the free states of a row.
template <class F> FUNCTION void for_each_column(const Arguments& batch, Index row, F visit) {
  for (int slot = 0; slot < SLOTS; ++slot) {
    const Index first = as_indices(batch.tangent_offsets)[row * SLOTS + slot];
    const double* column = as_doubles(batch.columns) + row * COLUMNS + (1 + FIRST_COLUMN[slot]) * M;
    if (first < 0) continue;
    for (int k = 0; k < FIRST_COLUMN[slot + 1] - FIRST_COLUMN[slot]; ++k) visit(column + k * M, first + k);
  }
}

// A row that cannot be evaluated gets a NaN squared residual, and zeros otherwise.
FUNCTION void evaluate(const Arguments& batch, Index row) {
  using SimdDouble = Lanes<double>;
  double x[BatchType::AMBIENT_SIZE + 1] = {}, *columns = as_doubles(batch.columns) + row * COLUMNS;
  for (int slot = 0; slot < SLOTS; ++slot) {
    const Index offset = as_indices(batch.offsets)[row * SLOTS + slot];
    if (offset < 0) continue;
    for (int k = FIRST_ENTRY[slot]; k < FIRST_ENTRY[slot + 1]; ++k)
      x[k] = as_doubles(batch.input)[offset + k - FIRST_ENTRY[slot]];
  }
  for (int first = 0; first < K; first += LANES_OF<SimdDouble>) {
    SimdDouble direction[K], result[2 * M];
    for (int k = 0; k < K; ++k) direction[k] = select(lane_indices<double>() + first == k, 1.0, 0.0);
    BatchType::compute_directional(x, as_doubles(batch.table) + row * BatchType::WIDTH, as_doubles(batch.shared),
                                   direction, result);
    for (int m = 0; m < M; ++m) columns[m] = result[m][0];
    for (int l = 0; l < LANES_OF<SimdDouble> && first + l < K; ++l)
      for (int m = 0; m < M; ++m) columns[(1 + first + l) * M + m] = result[M + m][l];
  }
  double square = dot_columns(columns, columns), jacobian_norm_sq = 0, loss[2];
  for_each_column(batch, row,
                  [&](const double* column, Index) INLINED { jacobian_norm_sq += dot_columns(column, column); });
  BatchType::compute_loss(&square, &batch.loss_scale, loss);
  if (!is_finite(square + jacobian_norm_sq) || (batch.requires_jacobian && jacobian_norm_sq == 0)) {
    square = NOT_A_NUMBER, loss[0] = loss[1] = 0;
    for (int k = 0; k < COLUMNS; ++k) columns[k] = 0;
  }
  as_doubles(batch.squares)[row] = square, as_doubles(batch.losses)[row] = loss[0],
  as_doubles(batch.loss_derivatives)[row] = loss[1];
}

// output += weight J' r, or weight J' J input where there is an input.
FUNCTION void multiply(const Arguments& batch, Index row, double weight) {
  double product[M];
  for (int m = 0; m < M; ++m) product[m] = batch.input ? 0 : as_doubles(batch.columns)[row * COLUMNS + m];
  if (batch.input)
    for_each_column(batch, row, [&](const double* column, Index tangent_offset) INLINED {
      for (int m = 0; m < M; ++m) product[m] += column[m] * as_doubles(batch.input)[tangent_offset];
    });
  for_each_column(batch, row, [&](const double* column, Index tangent_offset) INLINED {
    as_doubles(batch.output)[tangent_offset] += weight * dot_columns(column, product);
  });
}

// The lower bound of `value` among the sorted indices from `low` to `high`.
FUNCTION Index find_lower_bound(const Index* sorted, Index low, Index high, Index value) {
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Adds weight J' J to an upper triangle in compressed columns.
FUNCTION void assemble(const Arguments& batch, Index row, double weight) {
  const Index *tangent_offsets = as_indices(batch.tangent_offsets) + row * SLOTS, *starts = as_indices(batch.starts);
  const double* jacobian = as_doubles(batch.columns) + row * COLUMNS + M;
  for (int s = 0; s < SLOTS; ++s)
    for (int t = 0; t < SLOTS; ++t) {
      if (tangent_offsets[s] < 0 || tangent_offsets[t] < 0) continue;
      const Index i = tangent_offsets[s], j = tangent_offsets[t];
      if (i > j) continue;
      const Index depth = find_lower_bound(as_indices(batch.entries), starts[j], starts[j + 1], i) - starts[j];
      for (int b = 0; b < FIRST_COLUMN[t + 1] - FIRST_COLUMN[t]; ++b)
        for (int a = 0; a < (s == t ? b + 1 : FIRST_COLUMN[s + 1] - FIRST_COLUMN[s]); ++a)
          as_doubles(batch.output)[starts[j + b] + depth + a] +=
              weight * dot_columns(jacobian + (FIRST_COLUMN[s] + a) * M, jacobian + (FIRST_COLUMN[t] + b) * M);
    }
}

// J (L D L')^-1 J', by a forward solve that visits only the paths from the row's states up the elimination tree.
// `input` is a zeroed workspace of M values per unknown, and is zero again on return.
FUNCTION void compute_residual_covariance(const Arguments& batch, Index row, double* out) {
  constexpr Index ROOT = 1LL << 62;
  const Index *starts = as_indices(batch.starts), *entries = as_indices(batch.entries),
              *positions = as_indices(batch.positions);
  const double* lower = as_doubles(batch.lower);
  double* work = as_doubles(batch.input);
  for_each_column(batch, row, [&](const double* column, Index tangent_offset) INLINED {
    for (int m = 0; m < M; ++m) work[positions[tangent_offset] * M + m] = column[m];
  });
  Index heads[SLOTS];
  for (int slot = 0; slot < SLOTS; ++slot) {
    const Index first = as_indices(batch.tangent_offsets)[row * SLOTS + slot];
    heads[slot] = ROOT;  // a state's unknowns lie on one path, which begins at the first to be eliminated
    for (int k = 0; first >= 0 && k < FIRST_COLUMN[slot + 1] - FIRST_COLUMN[slot]; ++k)
      heads[slot] = minimum(heads[slot], positions[first + k]);
  }
  while (true) {
    Index k = ROOT;
    for (const Index head : heads) k = minimum(k, head);
    if (k == ROOT) return;
    double y[M];
    for (int m = 0; m < M; ++m) y[m] = work[k * M + m], work[k * M + m] = 0;
    for (Index entry = starts[k]; entry < starts[k + 1]; ++entry) {
      const double factor = lower[entry];
      double* target = work + entries[entry] * M;
      for (int m = 0; m < M; ++m) target[m] -= factor * y[m];
    }
    for (int a = 0; a < M; ++a)
      for (int b = 0; b < M; ++b) out[a * M + b] += y[a] * y[b] * as_doubles(batch.inverse_pivots)[k];
    for (Index& head : heads)
      if (head == k) head = starts[k] < starts[k + 1] ? entries[starts[k]] : ROOT;
  }
}

FUNCTION void run(const Arguments& batch, Scratch&, int, int) {
  for (Index row = 0; row < batch.rows; ++row) {
    const double weight = batch.task == EVALUATE ? 1 : as_doubles(batch.weights)[row];
    if (weight == 0) continue;
    if (batch.task == EVALUATE) evaluate(batch, row);
    else if (batch.task == MULTIPLY) multiply(batch, row, weight);
    else if (batch.task == ASSEMBLE) assemble(batch, row, weight);
    else compute_residual_covariance(batch, row, as_doubles(batch.output) + row * M * M);
  }
}
