// The teams of a cooperative launch that solve one problem. Sums have a fixed order, so results repeat bit for bit.
struct Grid {
  int block, blocks;
  unsigned* counter;  // zero before its first use
  double* partial;    // 2 * blocks * capacity values
  int capacity;       // the maximum length of a sum
  int reduction_count = 0;

  // The arrivals at one barrier add up to exactly one EPOCH for any number of blocks. With `should_wait` false, a team
  // arrives and continues.
  FUNCTION void sync(bool should_wait = true) const {
    constexpr unsigned EPOCH = 1u << 16;
    Team::sync();
    if (blocks == 1) return;
    if (Team::rank() == 0) {
      const unsigned epoch = Team::arrive(counter, block == 0 ? EPOCH - (blocks - 1) : 1) / EPOCH;
      while (should_wait && Team::poll(counter) / EPOCH == epoch) {
      }
      if (should_wait) Team::acquire();
    }
    Team::sync();
  }

  // Double-buffered, so that a fast team cannot overwrite what a slow one still reads.
  FUNCTION double* get_next_table() { return partial + reduction_count++ % 2 * blocks * capacity; }

  FUNCTION double argmin(double local) {
    if (blocks == 1) return local;
    double* table = get_next_table();
    if (Team::rank() == 0) table[block] = local;
    sync();
    ArgMin result = {local, 0};
    for (int other = Team::rank(); other < blocks; other += Team::SIZE) result.update(table[other], 0);
    return Team::argmin(result).key;
  }

  // Replaces each team's values by their sum over the grid.
  FUNCTION void sum(double* values, int count) {
    if (blocks > 1) reduce_through_table(*this, get_next_table(), values, count);
  }

  static OUT_OF_LINE void reduce_through_table(Grid grid, double* table, double* values, int count) {
    const int blocks = grid.blocks;
    SHORT_LOOP for (int k = Team::rank(); k < count; k += Team::SIZE) table[k * blocks + grid.block] = values[k];
    grid.sync();
    UNROLL_ROWS for (int k = Team::subgroup(); k < count; k += Team::SUBGROUP_COUNT) {
      double part = 0;
      UNROLL_ROWS for (int other = Team::Subgroup::rank(); other < blocks; other += Team::Subgroup::SIZE) part +=
          table[k * blocks + other];
      part = Team::Subgroup::reduce_sum(part);
      if (Team::Subgroup::rank() == 0) values[k] = part;
    }
    Team::sync();
  }
};
