// Joins keyed items to the rows of a table that stores `stride` values per field, and scatters the items' values.
#include <algorithm>
#include <vector>

struct Scratch {};

// A row keeps its key while its time is at least `min_key_time`. New keys are assigned, in sorted order, to the rows that
// are not held and whose time is before `released`. If there are too few such rows, nothing is written, and
// `outcome[0]` is the number of missing rows. Otherwise `outcome[1]` is the end of the rows that are joined or held.
// Items with duplicate keys scatter nothing.
FUNCTION void run(const Arguments& arguments, Scratch&, int, int) {
  const int count = arguments.count, stride = arguments.stride;
  const long long* keys = static_cast<const long long*>(arguments.keys);
  long long *row_keys = static_cast<long long*>(arguments.row_keys), *rows = static_cast<long long*>(arguments.rows);
  double* table = static_cast<double*>(arguments.table);
  const double *times = table + TIME * stride, *held = table + HELD * stride;
  int* outcome = static_cast<int*>(arguments.outcome);

  const int bits = 33 - __builtin_clz(stride);
  std::vector<int> buckets(1 << bits, -1), item_counts(stride), new_items, free_rows;
  const auto find_bucket = [&](long long key) -> int& {
    unsigned position = key * 0x9e3779b97f4a7c15ULL >> (64 - bits);
    while (buckets[position] >= 0 && row_keys[buckets[position]] != key) position = (position + 1) % buckets.size();
    return buckets[position];
  };
  for (int row = 0; row < stride; ++row)
    if (times[row] >= arguments.min_key_time) find_bucket(row_keys[row]) = row;
  for (int item = 0; item < count; ++item)
    if ((rows[item] = find_bucket(keys[item])) < 0) new_items.push_back(item);
    else ++item_counts[rows[item]];
  for (int row = 0; row < stride && free_rows.size() < new_items.size(); ++row)
    if (!item_counts[row] && !held[row] && times[row] < arguments.released) free_rows.push_back(row);
  if ((outcome[0] = new_items.size() - free_rows.size())) return;

  std::sort(new_items.begin(), new_items.end(), [&](int a, int b) { return keys[a] < keys[b]; });
  for (int k = 0, free_index = 0; k < new_items.size(); ++k) {
    free_index += k > 0 && keys[new_items[k]] != keys[new_items[k - 1]];
    const int row = rows[new_items[k]] = free_rows[free_index];
    row_keys[row] = keys[new_items[k]], table[TIME * stride + row] = -INF, ++item_counts[row];
  }
  for (int k = 0; k < WIDTH; ++k)
    for (int item = 0; item < count; ++item)
      if (item_counts[rows[item]] == 1)
        table[(FIRST + k) * stride + rows[item]] = static_cast<const double*>(arguments.values)[item * WIDTH + k];
  for (outcome[1] = stride; outcome[1] > 0 && !item_counts[outcome[1] - 1] && !held[outcome[1] - 1];) --outcome[1];
}
