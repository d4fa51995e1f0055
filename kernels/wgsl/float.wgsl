// f32 and f64. WGSL's own functions are too rough (its sine may be off by 2^-11), may be undefined
// for NaN and infinity, and mostly lack f64. These sum series of `TERMS` terms instead.

const LN_2 = 0.6931471805599453;
const HALF_PI = 1.5707963267948966;

fn negate_if_TYPE(x: Value, condition: bool) -> Value { return select(x, -x, condition); }
fn with_sign_TYPE(size: Value, signed_one: Value) -> Value { return negate_if_TYPE(size, is_negative_TYPE(signed_one)); }
fn unless_nan_TYPE(result: Value, x: Value) -> Value { return select(result, x, is_nan_TYPE(x)); }

// x * 2^exponent, for an exponent of up to twice the type's range.
fn scale_TYPE(x: Value, exponent: i32) -> Value {
  let first = x * two_to_TYPE(exponent >> 1);
  // The test keeps compilers from joining the two factors, whose product may overflow.
  return unless_nan_TYPE(first * two_to_TYPE(exponent - (exponent >> 1)), first);
}

// The floor of log2 |x|, for subnormal numbers too.
fn exponent_TYPE(x: Value) -> i32 {
  return select(biased_exponent_TYPE(x), biased_exponent_TYPE(x * 0x1p60) - 60, biased_exponent_TYPE(x) == 0) - BIAS;
}

fn is_set_TYPE(x: Value) -> bool { return is_nan_TYPE(x) | (x != 0); }

// Conversions to integers truncate and saturate, and NaN gives zero.
fn u32_of_TYPE(x: Value) -> u32 { return select(select(u32(x), 0xffffffffu, x >= 0x1p32), 0, is_nan_TYPE(x) | (x <= 0)); }
fn i32_of_TYPE(x: Value) -> i32 { return select(select(i32(x), 0x7fffffffi, x >= 0x1p31), 0, is_nan_TYPE(x)); }

fn u64_of_TYPE(x: Value) -> vec2<u32> {
  let high = trunc(x * 0x1p-32);
  return select(vec2(u32_of_TYPE(x - max(high, 0) * 0x1p32), u32_of_TYPE(high)), vec2(0xffffffffu), x >= 0x1p64);
}

fn i64_of_TYPE(x: Value) -> vec2<u32> {
  let most = select(vec2(0xffffffffu, 0x7fffffffu), vec2(0u, 0x80000000u), x < 0);
  return negate_if_i64(min_u64(u64_of_TYPE(abs(x)), most), x < 0);
}

fn neg_TYPE(x: Value) -> Value { return -x; }
fn abs_TYPE(x: Value) -> Value { return abs(x); }
fn floor_TYPE(x: Value) -> Value { return floor(x); }
fn ceil_TYPE(x: Value) -> Value { return ceil(x); }
fn round_TYPE(x: Value) -> Value { return round(x); }
fn sqrt_TYPE(x: Value) -> Value { return select(sqrt(x), nan_TYPE(), x < 0); }
fn add_TYPE(a: Value, b: Value) -> Value { return a + b; }
fn sub_TYPE(a: Value, b: Value) -> Value { return a - b; }
// Compilers may take `x - x` for zero.
fn minus_itself_TYPE(x: Value) -> Value { return select(nan_TYPE(), Value(0), is_finite_TYPE(x)); }
fn mul_TYPE(a: Value, b: Value) -> Value { return a * b; }
fn min_TYPE(a: Value, b: Value) -> Value { return select(min(a, b), nan_TYPE(), is_nan_TYPE(a) | is_nan_TYPE(b)); }
fn max_TYPE(a: Value, b: Value) -> Value { return select(max(a, b), nan_TYPE(), is_nan_TYPE(a) | is_nan_TYPE(b)); }
fn equal_TYPE(a: Value, b: Value) -> bool { return (a == b) & !is_nan_TYPE(a) & !is_nan_TYPE(b); }
fn less_TYPE(a: Value, b: Value) -> bool { return (a < b) & !is_nan_TYPE(a) & !is_nan_TYPE(b); }
fn less_equal_TYPE(a: Value, b: Value) -> bool { return (a <= b) & !is_nan_TYPE(a) & !is_nan_TYPE(b); }

// The order of a sort, in which NaN is greatest.
fn precedes_TYPE(a: Value, b: Value) -> bool { return !is_nan_TYPE(a) & (is_nan_TYPE(b) | (a < b)); }

// Long division, which is exact.
fn rem_TYPE(a: Value, b: Value) -> Value {
  if !is_finite_TYPE(a) || is_nan_TYPE(b) || b == 0 { return nan_TYPE(); }
  if abs(a) < abs(b) { return a; }
  var rest = abs(a);
  var multiple = scale_TYPE(scale_TYPE(abs(b), -exponent_TYPE(b)), exponent_TYPE(a));
  for (var bit = exponent_TYPE(a) - exponent_TYPE(b); bit >= 0; bit--) {
    rest = select(rest, rest - multiple, rest >= multiple);
    multiple *= 0.5;
  }
  return with_sign_TYPE(rest, a);
}

// exp(x) - 1, for |x| up to a half.
fn exp_series_TYPE(x: Value) -> Value {
  var sum = Value(1);
  for (var k = 0; k < TERMS; k++) { // unrolled
    sum = fma(sum, x * (1 / Value(TERMS + 1 - k)), 1);
  }
  return sum * x;
}

// atanh(x) / x if z is x^2, and atan(x) / x if it is -x^2, for |z| up to 0.18.
fn odd_series_TYPE(z: Value) -> Value {
  var sum = Value(0);
  for (var k = 0; k < TERMS; k++) { // unrolled
    sum = fma(sum, z, 1 / Value(2 * (TERMS - k) + 1));
  }
  return fma(sum, z, 1);
}

// exp(x) * 2^exponent.
fn scaled_exp_TYPE(x: Value, exponent: i32) -> Value {
  let bounded = clamp(x, -1.3 * BIAS, 1.3 * BIAS);
  let doublings = round(bounded * (1 / LN_2));
  // The first part of ln 2 is short, so that its multiples are exact.
  let rough = unless_nan_TYPE(bounded - doublings * 0.693145751953125, x);
  let power = 1 + exp_series_TYPE(rough - doublings * 1.4286068203094173e-6);
  return scale_TYPE(power, clamp(i32(doublings) + exponent, 2 - 2 * BIAS, 2 * BIAS));
}

fn exp_TYPE(x: Value) -> Value { return scaled_exp_TYPE(x, 0); }
fn expm1_TYPE(x: Value) -> Value { return select(exp_TYPE(x) - 1, exp_series_TYPE(x), abs(x) < 0.5); }
fn sigmoid_TYPE(x: Value) -> Value { return 1 / (1 + exp_TYPE(-x)); }

// log(1 + x), for x from -0.4 to 0.5.
fn log_series_TYPE(x: Value) -> Value {
  let ratio = x / (2 + x);
  return 2 * ratio * odd_series_TYPE(ratio * ratio);
}

// The power of two nearest to a positive number.
fn octave_TYPE(x: Value) -> i32 { return exponent_TYPE(x) + i32(scale_TYPE(x, -exponent_TYPE(x)) > 1.4142); }

fn log_TYPE(x: Value) -> Value {
  if x == 0 { return -infinity_TYPE(); }
  if x < 0 { return nan_TYPE(); }
  if !is_finite_TYPE(x) { return x; }
  return Value(octave_TYPE(x)) * LN_2 + log_series_TYPE(scale_TYPE(x, -octave_TYPE(x)) - 1);
}

fn log1p_TYPE(x: Value) -> Value { return select(log_TYPE(1 + x), log_series_TYPE(x), abs(x) < 0.4); }

// For a that is not negative.
fn positive_pow_TYPE(a: Value, b: Value) -> Value {
  if a == 1 { return a; }
  if floor(b) == b && abs(b) <= 4 {
    let square = a * a;
    let power = select(a, select(square * select(a, square, abs(b) == 4), square, abs(b) == 2), abs(b) > 1);
    return select(power, div_TYPE(1, power), b < 0);
  }
  let logarithm = b * log_TYPE(a);
  if abs(logarithm) > BIAS || octave_TYPE(a) == 0 { return exp_TYPE(logarithm); }
  // The whole part of b * octave would crowd out the digits of the rest, so it is kept apart.
  let octave = Value(octave_TYPE(a));
  let head = round(b * 16) * 0.0625;
  let whole = round(head * octave);
  let fraction = unless_nan_TYPE(head * octave - whole, whole) + unless_nan_TYPE(b - head, head) * octave;
  return scaled_exp_TYPE(fraction * LN_2 + b * log_series_TYPE(scale_TYPE(a, -octave_TYPE(a)) - 1), i32(whole));
}

fn pow_TYPE(a: Value, b: Value) -> Value {
  if equal_TYPE(a, 1) || equal_TYPE(b, 0) { return 1; }
  if is_nan_TYPE(a) || is_nan_TYPE(b) || (a < 0 && is_finite_TYPE(a) && floor(b) != b) { return nan_TYPE(); }
  let is_odd = floor(b) == b && floor(b * 0.5) != b * 0.5;
  return negate_if_TYPE(positive_pow_TYPE(abs(a), b), is_odd && is_negative_TYPE(a));
}

// The sine of |x| plus some quarter turns.
fn turned_sine_TYPE(x: Value, more_quarters: i32) -> Value {
  if !is_finite_TYPE(x) { return nan_TYPE(); }
  let turned = quarter_turns_TYPE(abs(x));
  let quarters = i32(turned.x) + more_quarters;
  let square = turned.y * turned.y;
  var sine = Value(1);
  var cosine = Value(1);
  for (var k = 0; k < TERMS; k++) { // unrolled
    const POWER = Value(2 * (TERMS - k));
    sine = fma(sine, square * (-1 / (POWER * (POWER + 1))), 1);
    cosine = fma(cosine, square * (-1 / (POWER * (POWER - 1))), 1);
  }
  return negate_if_TYPE(select(sine * turned.y, cosine, (quarters & 1) != 0), (quarters & 2) != 0);
}

fn sin_TYPE(x: Value) -> Value { return with_sign_TYPE(turned_sine_TYPE(x, 0), x); }
fn cos_TYPE(x: Value) -> Value { return turned_sine_TYPE(x, 1); }
fn tan_TYPE(x: Value) -> Value { return sin_TYPE(x) / cos_TYPE(x); }

fn atan_TYPE(x: Value) -> Value {
  var base = Value(0);
  var rest = abs(x);
  if rest > 2.4142 {
    base = HALF_PI;
    rest = -1 / rest;
  } else if rest > 0.4142 {
    base = HALF_PI / 2;
    rest = (rest - 1) / (rest + 1);
  }
  return with_sign_TYPE(base + rest * odd_series_TYPE(-rest * rest), x);
}

fn asin_TYPE(x: Value) -> Value { return atan_TYPE(x / sqrt_TYPE((1 - x) * (1 + x))); }
fn acos_TYPE(x: Value) -> Value { return 2 * atan_TYPE(sqrt_TYPE((1 - x) / (1 + x))); }

// exp(|x|) / 2, which is finite a little longer than exp(|x|).
fn half_exp_TYPE(x: Value) -> Value { return scaled_exp_TYPE(abs(x), -1); }

fn cosh_TYPE(x: Value) -> Value { return half_exp_TYPE(x) + 0.25 / half_exp_TYPE(x); }

fn sinh_TYPE(x: Value) -> Value {
  let excess = expm1_TYPE(abs(x));
  return with_sign_TYPE(select(half_exp_TYPE(x), 0.5 * (excess + excess / (excess + 1)), abs(x) < 20), x);
}

fn tanh_TYPE(x: Value) -> Value {
  let excess = expm1_TYPE(2 * abs(x));
  return with_sign_TYPE(select(excess / (excess + 2), 1, abs(x) > 20), x);
}

fn asinh_TYPE(x: Value) -> Value {
  let size = abs(x);
  if size > 1e9 { return with_sign_TYPE(log_TYPE(size) + LN_2, x); }
  return with_sign_TYPE(log1p_TYPE(size + size * size / (1 + sqrt(1 + size * size))), x);
}

fn acosh_TYPE(x: Value) -> Value {
  if x < 1 { return nan_TYPE(); }
  if x > 1e9 { return log_TYPE(x) + LN_2; }
  return log1p_TYPE(x - 1 + sqrt((x - 1) * (x + 1)));
}

fn atanh_TYPE(x: Value) -> Value { return with_sign_TYPE(0.5 * log1p_TYPE(2 * abs(x) / (1 - abs(x))), x); }
