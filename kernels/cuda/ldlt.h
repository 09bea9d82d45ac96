// The block-parallel version of common/ldlt.h. Pivots are sequential, so the latency of one pivot dominates. Entries
// stay in registers, and pass through shared memory only when their row becomes the pivot row.
template <> struct RegisterLdlt<Team> {
  template <int ENTRIES>
  static OUT_OF_LINE void eliminate(double (&A)[ENTRIES], double* inverse, const double* noise, int last,
                                    int retained) {
    constexpr int PER_THREAD = (ENTRIES + Team::SIZE - 1) / Team::SIZE;
    double values[PER_THREAD];
    int rows[PER_THREAD], columns[PER_THREAD];
    UNROLL for (int m = 0; m < PER_THREAD; ++m) {
      const int position = minimum(m * Team::SIZE + Team::rank(), triangle(last));
      rows[m] = row_of_entry(position), columns[m] = position - triangle(rows[m]), values[m] = A[position];
    }
    eliminate_pivots<PER_THREAD>(A, inverse, noise, last, retained, values, rows, columns);
    UNROLL for (int m = 0; m < PER_THREAD; ++m) if (rows[m] < retained) A[m * Team::SIZE + Team::rank()] = values[m];
    Team::sync();
  }

  // The number of a thread's ACTIVE entries shrinks with the matrix. A finished entry continues to be updated in its
  // register, which is faster than a branch.
  template <int ACTIVE>
  static FUNCTION void eliminate_pivots(double* A, double* inverse, const double* noise, int k, int retained,
                                        double* values, const int* rows, const int* columns) {
    constexpr int NEXT_ACTIVE = ACTIVE > 1 ? ACTIVE / 2 : 0;
    const int end = maximum(retained, NEXT_ACTIVE ? row_of_entry(NEXT_ACTIVE * Team::SIZE) : 0);
    double* local = A + Team::rank();
    const bool writes_inverse = Team::rank() == Team::SIZE - 1;
    NO_UNROLL for (int first = triangle(k); k > end; first -= k--) {
      const volatile double* pivot_row = A + first;  // volatile, so that no load is scheduled after the reciprocal
      double products[ACTIVE];
      UNROLL for (int m = 0; m < ACTIVE; ++m) products[m] = pivot_row[rows[m]] * pivot_row[columns[m]];
      const double pivot = pivot_row[k], noise_floor = noise[k];
      // Masked, since a branch would delay the reciprocal until the comparisons finish.
      const long long is_valid = (pivot > noise_floor) & (pivot > 1e-300) & (pivot < INF);
      const double scale = __longlong_as_double(__double_as_longlong(math::finite_reciprocal(pivot)) & -is_valid);
      UNROLL for (int m = 0; m < ACTIVE; ++m) {
        values[m] -= products[m] * scale;
        if (rows[m] == k - 1) local[m * Team::SIZE] = values[m];
      }
      if (writes_inverse) inverse[k] = scale;
      Team::sync();
    }
    if constexpr (NEXT_ACTIVE > 0) eliminate_pivots<NEXT_ACTIVE>(A, inverse, noise, k, retained, values, rows, columns);
  }

  // Runs on one warp, which broadcasts each solved unknown by a shuffle.
  template <int ENTRIES>
  static OUT_OF_LINE void back_substitute(const double (&A)[ENTRIES], const double* inverse, double* step, int last,
                                          int known) {
    constexpr int PER_THREAD = ENTRIES <= triangle(33)   ? 1
                               : ENTRIES <= triangle(65) ? 2
                               : ENTRIES <= triangle(97) ? 3
                                                         : 5;
    constexpr int LOOKAHEAD = 4;  // columns that are loaded before the first is used
    static_assert(ENTRIES <= triangle(Warp::SIZE * PER_THREAD + 1));
    if (Team::subgroup() == 0) {
      double values[PER_THREAD], scales[PER_THREAD];
      const double* rows[PER_THREAD];
      int lengths[PER_THREAD];
      UNROLL for (int m = 0; m < PER_THREAD; ++m) {
        const int i = minimum(m * Warp::SIZE + Warp::rank() + 1, last);
        rows[m] = A + triangle(i), lengths[m] = i > known ? i : 0;
        scales[m] = i > known ? inverse[i] : 0, values[m] = i > known ? -rows[m][0] * scales[m] : step[i];
      }
      UNROLL for (int owner = 0; owner < PER_THREAD; ++owner) {
        NO_UNROLL for (int j = owner * Warp::SIZE + 1; j <= minimum(last - 1, (owner + 1) * Warp::SIZE);
                       j += LOOKAHEAD) {
          double factors[LOOKAHEAD][PER_THREAD];
          UNROLL for (int a = 0; a < LOOKAHEAD; ++a) UNROLL for (int m = owner; m < PER_THREAD; ++m) factors[a][m] =
              (j + a < lengths[m] ? rows[m][j + a] : 0) * scales[m];
          UNROLL for (int a = 0; a < LOOKAHEAD; ++a) {
            const double solved = __shfl_sync(~0u, values[owner], j + a - 1);
            UNROLL for (int m = owner; m < PER_THREAD; ++m) values[m] -= factors[a][m] * solved;
          }
        }
      }
      UNROLL for (int m = 0; m < PER_THREAD; ++m) {
        const int i = m * Warp::SIZE + Warp::rank() + 1;
        if (i > known && i <= last) step[i] = values[m];
      }
    }
    Team::sync();
  }
};
