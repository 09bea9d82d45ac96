// The CPU's SIMD type: adjacent pixels of one row. Patch widths are multiples of 8, which limits SIMD_WIDTH to 8.
constexpr int SIMD_WIDTH = VECTOR_BYTES < 32 ? 4 : 8;
typedef float SimdFloat __attribute__((vector_size(4 * SIMD_WIDTH), aligned(4), may_alias));
typedef int SimdInt __attribute__((vector_size(4 * SIMD_WIDTH)));

#define VECTORIZE _Pragma("GCC ivdep")
#define UNROLL_PATCH _Pragma("GCC unroll 8")  // a fully unrolled template patch takes GCC seconds to compile
#define UNROLL_LARGE_BODY _Pragma("GCC unroll 2")

template <class Vector, class F> FUNCTION Vector make_vector(F get_lane) {
  if constexpr (sizeof(Vector) == 2 * sizeof(get_lane(0))) return Vector{get_lane(0), get_lane(1)};
  else if constexpr (sizeof(Vector) == 4 * sizeof(get_lane(0)))
    return Vector{get_lane(0), get_lane(1), get_lane(2), get_lane(3)};
  else
    return Vector{get_lane(0), get_lane(1), get_lane(2), get_lane(3),
                  get_lane(4), get_lane(5), get_lane(6), get_lane(7)};
}

// Lane l of the result is lane Permutation::get_index(l) of the concatenation of a and b.
template <class Permutation, int... L> FUNCTION SimdFloat shuffle(SimdFloat a, SimdFloat b) {
  if constexpr (sizeof...(L) < SIMD_WIDTH) return shuffle<Permutation, L..., sizeof...(L)>(a, b);
#ifdef __clang__
  else return __builtin_shufflevector(a, b, Permutation::get_index(L)...);
#else
  else return __builtin_shuffle(a, b, SimdInt{Permutation::get_index(L)...});
#endif
}
template <int DISTANCE> struct Butterfly {
  static constexpr int get_index(int l) { return l ^ DISTANCE; }
};
// Every second lane of both vectors. No lane crosses a 16-byte boundary, which would be slow.
template <int FIRST> struct Deinterleave {
  static constexpr int get_index(int l) { return l / 4 * 4 + l % 2 * 2 + FIRST + l / 2 % 2 * SIMD_WIDTH; }
};

FUNCTION SimdFloat get_lane_offsets() {
  return make_vector<SimdFloat>([](int l) INLINED { return float(l); });
}
FUNCTION SimdFloat load_simd(const float* pixels) { return *reinterpret_cast<const SimdFloat*>(pixels); }

// The sum over all lanes of all threads in Group.
template <class Group = Team::Subgroup> FUNCTION float reduce_sum(SimdFloat values) {
  if constexpr (SIMD_WIDTH == 8) values += shuffle<Butterfly<SIMD_WIDTH / 2>>(values, values);
  values += shuffle<Butterfly<2>>(values, values);
  return values[0] + values[1];
}

// The maximum over all lanes of a subgroup.
FUNCTION float reduce_max(SimdFloat values) {
  float result = values[0];
  UNROLL for (int l = 1; l < SIMD_WIDTH; ++l) result = maximum(result, values[l]);
  return result;
}

FUNCTION float read_from_thread(float value, int) { return value; }

// Loads the 2 x 2 neighbors of each point (x, y), which must be inside the image. x and y become their fractions.
FUNCTION void gather_neighbors(const float* pixels, int stride, SimdFloat& x, SimdFloat& y, SimdFloat (&neighbors)[4]) {
  typedef double PixelPair __attribute__((aligned(4), may_alias));  // two pixels in one load
  typedef double SimdPixelPair __attribute__((vector_size(4 * SIMD_WIDTH)));
  const SimdInt column = __builtin_convertvector(x, SimdInt), row = __builtin_convertvector(y, SimdInt);
  const SimdInt index = row * stride + column;
  x -= __builtin_convertvector(column, SimdFloat);
  y -= __builtin_convertvector(row, SimdFloat);
  UNROLL for (int dy = 0; dy < 2; ++dy) {
    const auto load_pairs = [&](int first_lane) INLINED {
      return (SimdFloat)make_vector<SimdPixelPair>([&](int l) INLINED {
        return *reinterpret_cast<const PixelPair*>(pixels + dy * stride + index[first_lane + l % 2 + l / 2 * 4]);
      });
    };
    const SimdFloat a = load_pairs(0), b = load_pairs(2);
    neighbors[2 * dy] = shuffle<Deinterleave<0>>(a, b), neighbors[2 * dy + 1] = shuffle<Deinterleave<1>>(a, b);
  }
}

// Calls visit(x, y) for each pixel of a rectangle, in a loop that the compiler vectorizes.
template <class F> FUNCTION void for_each_pixel(int left, int top, int right, int bottom, const Grid&, F visit) {
  for (int y = top; y < bottom; ++y) {
    VECTORIZE for (int x = left; x < right; ++x) visit(x, y);
  }
}
