// Arithmetic on Vec2, Vec3 and Mat2.

FUNCTION float square(float x) { return x * x; }
FUNCTION float square_root(float x) { return math::on_numbers::sqrt(x); }
// Returns `low` for NaN, so that a clamped coordinate is always a valid index.
template <class T> FUNCTION T clamp(T value, T low, T high) {
  value = value > low ? value : low;
  return value < high ? value : high;
}

// A structure of floats as the array that a traced function reads or writes.
template <class T> FUNCTION const float* as_floats(const T& value) { return reinterpret_cast<const float*>(&value); }
template <class T> FUNCTION float* as_floats(T& value) { return reinterpret_cast<float*>(&value); }

FUNCTION Vec2 operator+(Vec2 a, Vec2 b) { return {a.x + b.x, a.y + b.y}; }
FUNCTION Vec2 operator-(Vec2 a, Vec2 b) { return {a.x - b.x, a.y - b.y}; }
FUNCTION Vec2 operator*(Vec2 a, float scale) { return {a.x * scale, a.y * scale}; }
FUNCTION float squared_norm(Vec2 a) { return a.x * a.x + a.y * a.y; }
FUNCTION Vec2 invalid_point() { return {float(NOT_A_NUMBER), float(NOT_A_NUMBER)}; }

FUNCTION Vec3 operator+(Vec3 a, Vec3 b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
FUNCTION Vec3 operator-(Vec3 a, Vec3 b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
FUNCTION Vec3 operator*(Vec3 a, float scale) { return {a.x * scale, a.y * scale, a.z * scale}; }
FUNCTION float dot(Vec3 a, Vec3 b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
FUNCTION float squared_norm(Vec3 a) { return dot(a, a); }
FUNCTION Vec3 normalize(Vec3 a) { return a * (1 / square_root(squared_norm(a))); }

FUNCTION Mat2 identity_warp() { return {1, 0, 0, 1}; }
FUNCTION Vec2 operator*(Mat2 a, Vec2 p) { return {a.xx * p.x + a.xy * p.y, a.yx * p.x + a.yy * p.y}; }
FUNCTION Mat2 operator*(Mat2 a, Mat2 b) {
  return {a.xx * b.xx + a.xy * b.yx, a.xx * b.xy + a.xy * b.yy, a.yx * b.xx + a.yy * b.yx, a.yx * b.xy + a.yy * b.yy};
}
FUNCTION Mat2 inverse(Mat2 a) {
  const float scale = 1 / (a.xx * a.yy - a.xy * a.yx);
  return {a.yy * scale, -a.xy * scale, -a.yx * scale, a.xx * scale};
}

// The distance of a warp from a pure rotation: approximately the norm of its two principal strains.
FUNCTION float compute_strain(Mat2 a) {
  const float xx = a.xx * a.xx + a.yx * a.yx, yy = a.xy * a.xy + a.yy * a.yy, xy = a.xx * a.xy + a.yx * a.yy;
  return square_root((square(xx - 1) + square(yy - 1) + 2 * square(xy)) / (2 * (xx + yy)));
}
