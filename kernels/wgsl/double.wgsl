// What only f64 has. It needs an adapter with that type, and with u64 to reach its bits.

fn decode_f64(bits: vec2<u32>) -> f64 { return bitcast<f64>(u64(bits.x) | (u64(bits.y) << 32)); }
fn encode_f64(x: f64) -> vec2<u32> { return vec2(u32(bitcast<u64>(x)), u32(bitcast<u64>(x) >> 32)); }
fn f32_of_f64(x: f64) -> f32 { return rounded(f32(x)); }
fn f64_of_f64(x: f64) -> f64 { return x; }
fn swap_f64(x: f64, distance: i32) -> f64 { return decode_f64(swap_u64(encode_f64(x), distance)); }

fn odd_of_f64(x: f64) -> f32 {
  let nearest = f32_of_f64(x);
  if is_nan_f64(x) || f64(nearest) == x { return nearest; }
  return decode_f32((encode_f32(nearest) - u32(abs(f64(nearest)) > abs(x))) | 1);
}

fn is_nan_f64(x: f64) -> bool { return less_u64(vec2(0u, 0x7ff00000), encode_f64(x) & vec2(0xffffffffu, 0x7fffffff)); }
fn is_finite_f64(x: f64) -> bool { return biased_exponent_f64(x) != 0x7ff; }
fn is_negative_f64(x: f64) -> bool { return i32(encode_f64(x).y) < 0; }
fn biased_exponent_f64(x: f64) -> i32 { return i32(encode_f64(x).y >> 20) & 0x7ff; }
fn two_to_f64(exponent: i32) -> f64 { return decode_f64(vec2(0, u32(exponent + 1023) << 20)); }
fn infinity_f64() -> f64 { return decode_f64(vec2(0u, 0x7ff00000)); }
fn nan_f64() -> f64 { return decode_f64(vec2(0u, 0x7ff80000)); }

fn div_f64(a: f64, b: f64) -> f64 { return a / b; }

// Both the count of quarters and pi / 2 are cut into short parts, whose products are exact for
// angles up to 10^15. The tests for NaN keep compilers from joining the parts again.
fn quarter_turns_f64(x: f64) -> vec2<f64> {
  let quarters = round(x * (1 / HALF_PI));
  let high = floor(quarters * 0x1p-26) * 0x1p26;
  let low = quarters - high;
  var rest = unless_nan_f64(x - high * 1.570796251296997, x);
  rest = unless_nan_f64(rest - low * 1.570796251296997, rest);
  rest = unless_nan_f64(rest - high * 7.549789415861596e-8, rest);
  rest = unless_nan_f64(rest - low * 7.549789415861596e-8, rest) - quarters * 5.390302858158119e-15;
  return vec2(quarters - 4 * floor(quarters * 0.25), clamp(rest, -1, 1));
}

const INVERSE_ROOT_OF_PI = 0.5641895835477563;

// A series of positive terms, for |x| up to 2.
fn near_erf(x: f64) -> f64 {
  var sum = f64(1);
  for (var k = 40; k > 0; k--) { sum = 1 + sum * 2 * x * x / f64(2 * k + 1); }
  return 2 * INVERSE_ROOT_OF_PI * x * exp_f64(-x * x) * sum;
}

// A continued fraction for erfc(|x|), from 2 on.
fn far_erfc(x: f64) -> f64 {
  let size = min(abs(x), 30);
  var fraction = size;
  for (var k = 80; k > 0; k--) { fraction = size + 0.5 * f64(k) / fraction; }
  return unless_nan_f64(INVERSE_ROOT_OF_PI * exp_f64(-size * size) / fraction, x);
}

fn erf_f64(x: f64) -> f64 {
  if abs(x) < 2 { return near_erf(x); }
  return with_sign_f64(1 - far_erfc(x), x);
}

fn gelu_f64(x: f64) -> f64 {
  let scaled = x * 0.7071067811865476;
  if scaled <= -2 { return 0.5 * x * far_erfc(scaled); }
  return 0.5 * x * (1 + erf_f64(scaled));
}
