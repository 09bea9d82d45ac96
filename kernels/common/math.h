// The operations that traced code calls, for scalars and SIMD lanes. A target's team.h defines FUNCTION, ScalarOf,
// lane(), set_lane() and math::on_numbers first.

template <class T> constexpr int LANES_OF = sizeof(T) / sizeof(ScalarOf<T>);

template <class T, class V> FUNCTION T broadcast(V value) { return value - T{}; }

// Built in registers: a vector load after per-lane stores would stall on store forwarding.
template <class T, int... L, class F> FUNCTION T generate_lanes(F value_of) {
  if constexpr (sizeof...(L) < LANES_OF<T>) return generate_lanes<T, L..., sizeof...(L)>(value_of);
  else return T{value_of(L)...};
}

template <class T> FUNCTION T minimum(T a, T b) { return b < a ? b : a; }
template <class T> FUNCTION T maximum(T a, T b) { return a < b ? b : a; }
template <class T> FUNCTION auto is_finite(T value) { return value - value == ScalarOf<T>(0); }

namespace math {

#define LANEWISE(name)                                                                  \
  template <class T> FUNCTION T name(T x) {                                             \
    for (int l = 0; l < LANES_OF<T>; ++l) set_lane(x, l, on_numbers::name(lane(x, l))); \
    return x;                                                                           \
  }
LANEWISE(sqrt)
LANEWISE(cbrt)
LANEWISE(exp)
LANEWISE(log)
LANEWISE(sin)
LANEWISE(cos)

template <class T> FUNCTION T reciprocal(T x) { return ScalarOf<T>(1) / x; }
template <class T> FUNCTION T inverse_sqrt(T x) { return reciprocal(sqrt(x)); }

template <class Y, class X> FUNCTION auto atan2(Y y, X x) {
  auto angle = y + x;
  for (int l = 0; l < LANES_OF<decltype(angle)>; ++l) set_lane(angle, l, on_numbers::atan2(lane(y, l), lane(x, l)));
  return angle;
}

// A condition is a bool, or a mask with one entry per lane.
template <class C, class A, class B> FUNCTION auto select(C condition, A a, B b) {
  using T = decltype(a + b);
  if constexpr (sizeof(C) <= sizeof(ScalarOf<T>)) return condition ? broadcast<T>(a) : broadcast<T>(b);
  else return condition ? broadcast<Lanes<ScalarOf<T>>>(a) : broadcast<Lanes<ScalarOf<T>>>(b);
}

template <class A, class B> FUNCTION auto logical_and(A a, B b) {
  if constexpr (sizeof(A) < sizeof(B)) return a ? b : B{};
  else if constexpr (sizeof(A) > sizeof(B)) return b ? a : A{};
  else return A(a & b);
}

template <class A, class B> FUNCTION auto logical_or(A a, B b) { return !logical_and(!a, !b); }

template <class C> FUNCTION bool any(C condition) {
  auto result = lane(condition, 0);
  for (int l = 1; l < LANES_OF<C>; ++l) result |= lane(condition, l);
  return result;
}

}  // namespace math

using math::logical_and;
using math::select;

// Compile-time lists, in which generated code declares its batches, columns and states.
template <class... Items> struct List {};
template <class... Items, class F> FUNCTION void for_each(List<Items...>, F visit) { (visit(Items{}), ...); }

// A team of one, for algorithms that a single thread or lane runs in registers.
struct SingleThread {
  static constexpr int SIZE = 1, SUBGROUP_COUNT = 1;
  using Subgroup = SingleThread;
  static FUNCTION int rank() { return 0; }
  static FUNCTION int subgroup() { return 0; }
  static FUNCTION void sync() {}
};

struct Span {
  int begin, end, stride;
};

// The minimum key, and the lowest index that has it.
struct ArgMin {
  double key;
  int index;
  FUNCTION void update(double other, int position) {
    if (other < key || (other == key && position < index)) *this = {other, position};
  }
};

// 0, 1, 2 ... across the lanes, in integers as wide as Number.
template <class Number> FUNCTION auto lane_indices() {
  auto numbers = +(Lanes<Number>{} < Lanes<Number>{});
  UNROLL for (int l = 0; l < LANES_OF<Lanes<Number>>; ++l) set_lane(numbers, l, l);
  return numbers;
}
