// Square image patches, stored as SIMD vectors that are distributed over the threads of a group.
using Subgroup = Team::Subgroup;

FUNCTION SimdFloat splat(float value) { return broadcast<SimdFloat>(value); }

FUNCTION SimdFloat sample_bilinear(Level level, SimdFloat x, SimdFloat y) {
  SimdFloat neighbors[4];
  x = clamp(x, splat(0), splat(level.width - 1.01f));
  y = clamp(y, splat(0), splat(level.height - 1.01f));
  gather_neighbors(level.pixels, level.stride, x, y, neighbors);
  const SimdFloat top = neighbors[0] + x * (neighbors[1] - neighbors[0]);
  const SimdFloat bottom = neighbors[2] + x * (neighbors[3] - neighbors[2]);
  return top + y * (bottom - top);
}

template <int SIDE, class Group = Subgroup> struct Patch {
  static constexpr int VECTOR_COUNT = SIDE * SIDE / (SIMD_WIDTH * Group::SIZE);  // per thread
  static constexpr float RADIUS = (SIDE - 1) / 2.f;
  SimdFloat values[VECTOR_COUNT];

  // The position of this thread's vector k: as an index in the patch, as an offset in an image, and from the center.
  static FUNCTION int get_index(int k) { return (k * Group::SIZE + Group::rank()) * SIMD_WIDTH; }
  static FUNCTION int get_offset(int k, int stride) {
    return unsigned(get_index(k)) / SIDE * stride + unsigned(get_index(k)) % SIDE;
  }
  static FUNCTION SimdFloat get_x(int k) { return get_lane_offsets() + (unsigned(get_index(k)) % SIDE - RADIUS); }
  static FUNCTION float get_y(int k) { return unsigned(get_index(k)) / SIDE - RADIUS; }

  FUNCTION SimdFloat& operator[](int k) { return values[k]; }
  FUNCTION const SimdFloat& operator[](int k) const { return values[k]; }

  // Samples around `center` and subtracts `bias`, which avoids cancellation in sums of squares.
  FUNCTION void read_intensity(Level level, Vec2 center, float bias) {
    const float left = clamp(center.x - RADIUS, 0.f, level.width - SIDE - 0.01f);
    const float top = clamp(center.y - RADIUS, 0.f, level.height - SIDE - 0.01f);
    const float u = left - int(left), v = top - int(top);
    const float* origin = level.pixels + int(top) * level.stride + int(left);
    UNROLL_PATCH for (int k = 0; k < VECTOR_COUNT; ++k) {
      const float *p = origin + get_offset(k, level.stride), *q = p + level.stride;
      values[k] = load_simd(p) * ((1 - u) * (1 - v)) - bias + load_simd(p + 1) * (u * (1 - v)) +
                  load_simd(q) * ((1 - u) * v) + load_simd(q + 1) * (u * v);
    }
  }

  static FUNCTION SimdFloat sample_warped(Level level, Vec2 center, Mat2 warp, int k) {
    const Vec2 row_center = center + Vec2{warp.xy, warp.yy} * get_y(k);
    return sample_bilinear(level, get_x(k) * warp.xx + row_center.x, get_x(k) * warp.yx + row_center.y);
  }

  // The image gradient along `direction`, by central differences.
  FUNCTION void read_gradient(Level level, Vec2 center, Vec2 direction) {
    Patch backward;
    read_intensity(level, center + direction, 0);
    backward.read_intensity(level, center - direction, 0);
    UNROLL_PATCH for (int k = 0; k < VECTOR_COUNT; ++k) values[k] = (values[k] - backward[k]) * 0.5f;
  }

  FUNCTION float sum() const {
    SimdFloat partial_sum = values[0];
    UNROLL_PATCH for (int k = 1; k < VECTOR_COUNT; ++k) partial_sum += values[k];
    return reduce_sum<Group>(partial_sum);
  }

  // Returns the mean.
  FUNCTION float subtract_mean() {
    const float mean = sum() * (1.f / (SIDE * SIDE));
    UNROLL_PATCH for (int k = 0; k < VECTOR_COUNT; ++k) values[k] -= mean;
    return mean;
  }

  FUNCTION float dot(const Patch& other) const {
    SimdFloat partial_sum = values[0] * other[0];
    UNROLL_PATCH for (int k = 1; k < VECTOR_COUNT; ++k) partial_sum += values[k] * other[k];
    return reduce_sum<Group>(partial_sum);
  }

  // The sum of squared deviations from the mean.
  FUNCTION float compute_energy() const { return dot(*this) - square(sum()) * (1.f / (SIDE * SIDE)); }
};

using FlowPatch = Patch<8>;
using TemplatePatch = Patch<TEMPLATE_SIDE_PX>;
constexpr float TEMPLATE_MARGIN_PX = TemplatePatch::RADIUS + 1.1f;  // includes the pixels that the gradient reads
