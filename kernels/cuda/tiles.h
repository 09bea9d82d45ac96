// Eliminates a large system with a 2-D cyclic distribution of entries over the block's threads. Each thread holds its
// entries in registers, and reads only a few values of the pivot row.
template <> struct TiledLdlt<Team> {
  static constexpr int SIDE = 16;

  template <int ENTRIES>
  static OUT_OF_LINE void eliminate(double (&A)[ENTRIES], double* inverse, const double* noise, int last,
                                    int retained) {
    constexpr int TILES = 9;
    static_assert(Team::SIZE == SIDE * SIDE && ENTRIES <= triangle(TILES * SIDE));
    const int y = Team::rank() / SIDE, x = Team::rank() % SIDE;
    double values[TILES][TILES];
    const auto for_each_entry = [&](int rows, auto visit) INLINED {
      UNROLL for (int a = 0; a < TILES; ++a)
          UNROLL for (int b = 0; b <= a; ++b) if (const int i = a * SIDE + y, j = b * SIDE + x; i < rows && j <= i)
              visit(values[a][b], A[entry(i, j)]);
    };
    UNROLL for (int k = 0; k < TILES * TILES; ++k) values[k / TILES][k % TILES] = 0;
    for_each_entry(last + 1, [](double& value, double& stored) INLINED { value = stored; });
    UNROLL for (int tile = TILES - 1; tile >= 0; --tile) {
      NO_UNROLL for (int k = minimum(last, tile * SIDE + SIDE - 1); k > retained && k >= tile * SIDE; --k) {
        double* pivot_row = A + triangle(k);
        if (y == k % SIDE) {
          UNROLL for (int b = 0; b <= tile; ++b) if (b < tile || x <= y) pivot_row[b * SIDE + x] = values[tile][b];
        }
        const double noise_floor = noise[k];
        Team::sync();
        double rows[TILES], columns[TILES];
        UNROLL for (int a = 0; a <= tile; ++a) {
          rows[a] = pivot_row[a < tile ? a * SIDE + y : minimum(a * SIDE + y, k)];
          columns[a] = pivot_row[a < tile ? a * SIDE + x : minimum(a * SIDE + x, k)];
        }
        const double scale = math::reciprocal(pivot_row[k] > noise_floor ? pivot_row[k] : INF);
        UNROLL for (int a = tile; a >= 0; --a) UNROLL for (int b = 0; b <= a; ++b) values[a][b] -=
            rows[a] * scale * columns[b];
        if (Team::rank() == 0) inverse[k] = scale;
      }
    }
    for_each_entry(retained + 1, [](double& value, double& stored) INLINED { stored = value; });
    Team::sync();
  }
};
