// Counts the entries in each column of a Cholesky factor, given the upper triangle's pattern in compressed columns.
// Row i of the factor is the union of the elimination tree's paths from the entries of column i up to i.
struct Scratch {};

using Index = long long;

// `output` has three zeroed arrays of `size` entries: the counts, the parents and the last row that visited a column.
FUNCTION void run(const Arguments& arguments, Scratch&, int, int) {
  const Index *starts = static_cast<Index*>(arguments.starts), *entries = static_cast<Index*>(arguments.entries);
  Index *counts = static_cast<Index*>(arguments.output), *parents = counts + arguments.size;
  Index *last_row = parents + arguments.size, total = 0;
  for (Index row = 0; row < arguments.size && total <= arguments.max_total; ++row) {
    last_row[row] = row;
    for (Index entry = starts[row]; entry < starts[row + 1]; ++entry)
      for (Index column = entries[entry]; last_row[column] != row; column = parents[column]) {
        if (counts[column]++ == 0) parents[column] = row;
        last_row[column] = row, ++total;
      }
  }
}
