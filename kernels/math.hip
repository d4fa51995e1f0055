// The scalar operations that C++ does not have, or leaves undefined for some operands.

template <class Number> constexpr bool is_float = is_same<Number, f32> || is_same<Number, f64>;
template <class Number> constexpr bool is_signed = Number(-1) < Number(0);

// A type in which arithmetic wraps.
template <class Number, int SIZE = sizeof(Number)> struct WrappingOf { typedef u32 type; };
template <class Number> struct WrappingOf<Number, 8> { typedef u64 type; };
template <> struct WrappingOf<f32, 4> { typedef f32 type; };
template <> struct WrappingOf<f64, 8> { typedef f64 type; };
template <class Number> using Wrapping = typename WrappingOf<Number>::type;

template <class N> DEVICE N add(N a, N b) { return N(Wrapping<N>(a) + Wrapping<N>(b)); }
template <class N> DEVICE N subtract(N a, N b) { return N(Wrapping<N>(a) - Wrapping<N>(b)); }
template <class N> DEVICE N multiply(N a, N b) { return N(Wrapping<N>(a) * Wrapping<N>(b)); }
template <class N> DEVICE N negate(N x) { return N(-Wrapping<N>(x)); }
template <class N> DEVICE N magnitude(N x) { return is_signed<N> && x < N(0) ? negate(x) : x; }

template <class N> DEVICE N minimum(N a, N b) { return (a < b) | (a != a) ? a : b; }
template <class N> DEVICE N maximum(N a, N b) { return (b < a) | (a != a) ? a : b; }

template <class N> DEVICE N integer_divide(N a, N b) {
  return b == 0 ? N(0) : is_signed<N> && b == N(-1) ? negate(a) : N(a / b);
}

template <class N> DEVICE N integer_remainder(N a, N b) {
  return b == 0 || (is_signed<N> && b == N(-1)) ? N(0) : N(a % b);
}

template <class N> DEVICE N integer_power(N base, N exponent) {
  if (is_signed<N> && exponent < N(0)) return base == N(1) || base == N(-1) ? (exponent & 1 ? base : N(1)) : N(0);
  N power = 1;
  for (; exponent != 0; exponent >>= 1, base = multiply(base, base))
    if (exponent & 1) power = multiply(power, base);
  return power;
}

template <class N> DEVICE N shift_left(N x, N count) {
  return u64(count) < 8 * sizeof(N) ? N(Wrapping<N>(x) << count) : N(0);
}

template <class N> DEVICE N shift_right(N x, N count) {
  return u64(count) < 8 * sizeof(N) ? N(x >> count) : is_signed<N> && x < N(0) ? N(-1) : N(0);
}

// To the nearest f32 whose last bit is odd if any were lost, so that a second rounding is right.
DEVICE f32 round_to_odd(f64 x) {
  const f32 nearest = f32(x);
  const u32 bits = reinterpret<u32>(nearest);
  if (f64(nearest) == x || x != x) return nearest;
  return reinterpret<f32>((fabs(f64(nearest)) > fabs(x) ? bits - 1 : bits) | 1);
}

// Floats truncate and saturate on the way to an integer, and NaN becomes zero.
template <class Stored, class From> DEVICE Value<Stored> convert(From x) {
  if constexpr (is_same<Stored, bool>) return x != From(0);
  else if constexpr (!is_same<Stored, Value<Stored>>) {
    constexpr bool fits = is_same<From, f32> || sizeof(From) <= 2;
    return pack_one<Stored>(fits ? f32(x) : round_to_odd(f64(x)))[0];
  } else if constexpr (is_float<From> && !is_float<Stored>) {
    constexpr Stored lowest = is_signed<Stored> ? Stored(1ull << (8 * sizeof(Stored) - 1)) : Stored(0);
    constexpr Stored highest = Stored(~lowest);
    return x != x ? Stored(0) : x <= From(lowest) ? lowest : x >= From(highest) ? highest : Stored(x);
  } else return Stored(x);
}

template <class To, class From> DEVICE Value<To> bitcast(Value<From> x) {
  return splat<To, 1>(pack_one<From>(x).bits())[0];
}

DEVICE f32 sigmoid(f32 x) { return 1.0f / (1.0f + expf(-x)); }
DEVICE f64 sigmoid(f64 x) { return 1.0 / (1.0 + exp(-x)); }
DEVICE f32 gelu(f32 x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }
DEVICE f64 gelu(f64 x) { return 0.5 * x * erfc(x * -0.7071067811865476); }

// Within two units in the last place, over the whole range. Divisions by one value share its reciprocal.
DEVICE f32 divide_by_reciprocal(f32 a, f32 b) {
  const f32 up = fabsf(b) < 0x1p-126f ? 0x1p24f : 1.0f, scale = fabsf(b) > 0x1p126f ? 0.25f : up;
  return a * scale * approximate_reciprocal(b * scale);
}

// Correctly rounded unless the result is subnormal, and without a branch, if b is of ordinary size.
DEVICE f32 divide_by_plain(f32 a, f32 b) {
  const f32 reciprocal = 1.0f / b, rough = a * reciprocal, rest = fmaf(-rough, b, a);
  // The rest is NaN or infinite if the quotient is not finite, and zero if it is exact.
  const f32 refined = fmaf(rest, reciprocal, rough);
  return (rest != 0.0f) & (fabsf(rest) < 0x1p127f) ? refined : rough;
}

// For results of the 16-bit types: each errs by less than their rounding.
constexpr f32 LOG2_E = 1.44269504f;
DEVICE f32 fast_exp(f32 x) { return approximate_exp2(x * LOG2_E); }
DEVICE f32 fast_divide(f32 a, f32 b) { return a * approximate_reciprocal(b); }
DEVICE f32 fast_sigmoid(f32 x) { return approximate_reciprocal(1.0f + fast_exp(-x)); }

DEVICE f32 fast_tanh(f32 x) {
  const f32 far = 1.0f - 2.0f * approximate_reciprocal(1.0f + approximate_exp2(x * (2 * LOG2_E)));
  return fabsf(x) < 0.01f ? x : far;
}

// The polynomial is a minimax fit of log2 of the normal distribution's tail, to a fifth of f16's
// rounding. It falls without bound, so large inputs need no clamp.
DEVICE f32 fast_gelu(f32 x) {
  const f32 a = fabsf(x);
  f32 exponent = fmaf(-0.000328548336f, a, 0.00592291949f);
  exponent = fmaf(exponent, a, -0.0486498352f);
  exponent = fmaf(exponent, a, -0.46334606f);
  exponent = fmaf(exponent, a, -1.14976355f);
  const f32 tail = approximate_exp2(fmaf(exponent, a, -1.0f));
  return x * (x > 0.0f ? 1.0f - tail : tail);
}

// The ways to reduce.
struct Sum { template <class N> DEVICE N operator()(N a, N b) const { return add(a, b); } };
struct Product { template <class N> DEVICE N operator()(N a, N b) const { return multiply(a, b); } };
struct Min { template <class N> DEVICE N operator()(N a, N b) const { return minimum(a, b); } };
struct Max { template <class N> DEVICE N operator()(N a, N b) const { return maximum(a, b); } };
