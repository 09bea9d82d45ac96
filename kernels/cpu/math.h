// SIMD versions of functions that losses and closed-form solvers call for every row. libm is scalar.
namespace math {

using FloatBits = decltype(FloatLanes{} < FloatLanes{});
constexpr float SMALLEST_NORMAL = 0x1p-126f;

FUNCTION FloatLanes log(FloatLanes x) {
  constexpr int SQRT_HALF_BITS = 0x3f3504f3;
  const FloatBits is_subnormal = x < SMALLEST_NORMAL, bits = (FloatBits)(is_subnormal ? x * 0x1p24f : x) & 0x7fffffff;
  const FloatBits exponent = (bits - SQRT_HALF_BITS) >> 23;
  const FloatLanes mantissa = (FloatLanes)(bits - exponent * (1 << 23)), s = (mantissa - 1) / (mantissa + 1), z = s * s;
  const FloatLanes result = __builtin_convertvector(exponent - (is_subnormal & 24), FloatLanes) * 0.693147181f +
                            s * (2 + z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9)))));
  return x > 0 ? (x < float(INF) ? result : x) : select(x == 0, float(-INF), float(NOT_A_NUMBER));
}

// Dividing the bit pattern by three is within 4% of the root, and each Halley iteration triples the correct digits.
FUNCTION FloatLanes cbrt(FloatLanes x) {
  const FloatLanes magnitude = x < 0 ? -x : x, normal = magnitude < SMALLEST_NORMAL ? magnitude * 0x1p24f : magnitude;
  const FloatLanes third = __builtin_convertvector((FloatBits)normal, FloatLanes) * (1.f / 3);
  FloatLanes root = (FloatLanes)(__builtin_convertvector(third, FloatBits) + 0x2a5137a0);
  for (int step = 0; step < 2; ++step) {
    const FloatLanes ratio = root * root / normal * root;
    root -= root * (ratio - 1) / (2 * ratio + 1);
  }
  root = magnitude < SMALLEST_NORMAL ? root * 0x1p-8f : root;
  return (magnitude > 0) & (magnitude < float(INF)) ? (x < 0 ? -root : root) : x;
}

}  // namespace math
