// The CPU's team: one thread, with SIMD lanes instead of CUDA's threads. Compiler vector types only, no intrinsics.
#include <sched.h>
#include <string.h>

#define FUNCTION inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define OUT_OF_LINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 128")
#define UNROLL_IF_KNOWN
#define NO_UNROLL _Pragma("GCC unroll 1")
#define SHORT_LOOP
#define UNROLL_ROWS
#define NOT_A_NUMBER __builtin_nan("")
#define INF __builtin_inf()

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif

constexpr int TILES_AHEAD = 1;  // the hardware prefetches

typedef float FloatLanes __attribute__((vector_size(VECTOR_BYTES)));
typedef double DoubleLanes __attribute__((vector_size(VECTOR_BYTES)));
FloatLanes lanes_of(float);
DoubleLanes lanes_of(double);
template <class Number> using Lanes = decltype(lanes_of(Number{}));

template <class T> FUNCTION auto lane(const T& value, int l) {
  if constexpr (sizeof(T) < VECTOR_BYTES) return value;
  else return value[l];
}
template <class T, class V> FUNCTION void set_lane(T& target, int l, V value) {
  if constexpr (sizeof(T) < VECTOR_BYTES) target = value;
  else target[l] = value;
}
template <class T> using ScalarOf = decltype(lane(T{}, 0));

namespace math::on_numbers {
#define BUILT_IN(name)                                                                                            \
  template <class... More> FUNCTION float name(float x, More... more) { return __builtin_##name##f(x, more...); } \
  template <class... More> FUNCTION double name(double x, More... more) { return __builtin_##name(x, more...); }
BUILT_IN(sqrt) BUILT_IN(cbrt) BUILT_IN(exp) BUILT_IN(log) BUILT_IN(sin) BUILT_IN(cos) BUILT_IN(atan2)
}  // namespace math::on_numbers

#include "common/math.h"
#include "cpu/math.h"

// Writes a condition as one byte per lane, 0 or 1.
template <class Mask> FUNCTION void store_flags(unsigned char* flags, Mask mask) {
  typedef signed char Bytes __attribute__((vector_size(LANES_OF<Mask>), may_alias, aligned(1)));
  *reinterpret_cast<Bytes*>(flags) = -__builtin_convertvector(mask, Bytes);
}

struct Team : SingleThread {
  using Subgroup = Team;

  template <class T> static FUNCTION ScalarOf<T> reduce_sum(T value) {
    if constexpr (LANES_OF<T> == 1) return value;
    else {
      typedef ScalarOf<T> Part __attribute__((vector_size(16), may_alias));
      Part sum = reinterpret_cast<const Part*>(&value)[0];
      for (int k = 1; k < VECTOR_BYTES / 16; ++k) sum += reinterpret_cast<const Part*>(&value)[k];
      if constexpr (sizeof(ScalarOf<T>) == 4) return (sum[0] + sum[2]) + (sum[1] + sum[3]);
      else return sum[0] + sum[1];
    }
  }

  template <class T> static FUNCTION ScalarOf<T> reduce_lanes(T value) { return reduce_sum(value); }

  // Calls consume(k, the team's sum of values[k]) once for each k.
  template <class T, int N, class F> static FUNCTION void sum(T (&values)[N], F consume) {
    UNROLL for (int k = 0; k < N; ++k) consume(k, double(reduce_sum(values[k])));
  }

  static FUNCTION ArgMin argmin(ArgMin local) { return local; }

  // Returns this item's position in a list that holds `count` items, and adds the selected item to the count.
  static FUNCTION int append(bool is_selected, int& count) { return (count += is_selected) - is_selected; }

  // Each worker gets consecutive items, which avoids false sharing.
  static FUNCTION Span partition(int begin, int end, int worker, int workers) {
    if (workers == 1) return {begin, end, 1};
    return {begin + int(1LL * (end - begin) * worker / workers), begin + int((end - begin) * (worker + 1LL) / workers),
            1};
  }

  // Calls store(row / 32, row % 32, k, load(row, k)) for this team's part of a table.
  template <int WIDTH, class Load, class Store>
  static FUNCTION void copy_cells(int rows, int block, int blocks, Load load, Store store) {
    const Span tiles = partition(0, (rows + 31) / 32, block, blocks);
    for (long long tile = tiles.begin; tile < tiles.end; ++tile) {
      if (WIDTH <= 4 && 32 * tile + 32 <= rows) {
        _Pragma("GCC ivdep") for (int row = 0; row < 32; ++row) UNROLL for (int k = 0; k < minimum(WIDTH, 4); ++k)
            store(tile, row, k, load(32 * tile + row, k));
        continue;
      }
      NO_UNROLL for (int row = 0; row < minimum<long long>(32, rows - 32 * tile); ++row)
          NO_UNROLL for (int k = 0; k < WIDTH; ++k) store(tile, row, k, load(32 * tile + row, k));
    }
  }

  static FUNCTION void prefetch(const void*) {}

  // Returns the bits that were newly set.
  static FUNCTION unsigned set_bits(unsigned* word, unsigned bits) {
    const unsigned new_bits = bits & ~*word;
    *word |= bits;
    return new_bits;
  }

  static FUNCTION unsigned arrive(unsigned* counter, unsigned amount) {
    return __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL);
  }
  static FUNCTION unsigned poll(unsigned* counter) {
    sched_yield();
    return __atomic_load_n(counter, __ATOMIC_ACQUIRE);
  }
  static FUNCTION void acquire() {}
};
