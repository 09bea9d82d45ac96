// Square roots and reciprocals in float64, accurate to one or two ulp. CUDA's correctly rounded versions are calls,
// which prevent instruction overlap. These refine the hardware's 20-bit estimate, and return it for zero and infinity.
namespace math {

FUNCTION double approximate_reciprocal(double x) {
  double estimate;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(estimate) : "d"(x));
  return estimate;
}

// NaN for zero and infinity.
FUNCTION double finite_reciprocal(double x) {
  const double estimate = approximate_reciprocal(x), error = fma(-x, estimate, 1.0);
  return fma(estimate, fma(error, error, error), estimate);
}

FUNCTION double reciprocal(double x) {
  const double refined = finite_reciprocal(x);
  return refined == refined ? refined : approximate_reciprocal(x);
}

FUNCTION double inverse_sqrt(double x) {
  double estimate;
  asm("rsqrt.approx.ftz.f64 %0, %1;" : "=d"(estimate) : "d"(x));
  const double error = fma(-x * estimate, estimate, 1.0),
               refined = fma(estimate * error, fma(0.375, error, 0.5), estimate);
  return refined == refined ? refined : estimate;
}

FUNCTION double sqrt(double x) {
  const double inverse = inverse_sqrt(x), estimate = x * inverse;
  const double refined = fma(fma(-estimate, estimate, x), 0.5 * inverse, estimate);
  return refined == refined ? refined : x < 0 ? NOT_A_NUMBER : x;
}

}  // namespace math
