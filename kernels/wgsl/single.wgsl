// What only f32 has, and the 16-bit floats, which are held in it.

fn decode_f32(bits: u32) -> f32 { return bitcast<f32>(bits); }
fn encode_f32(x: f32) -> u32 { return bitcast<u32>(x); }
fn f32_of_f32(x: f32) -> f32 { return x; }
fn f64_of_f32(x: f32) -> f64 { return f64(x); }
// `odd_of` rounds to the f32 whose last bit is odd if any were lost, so that a second rounding is right.
fn odd_of_f32(x: f32) -> f32 { return x; }
fn swap_f32(x: f32, distance: i32) -> f32 { return decode_f32(swap(encode_f32(x), distance)); }

// Tests look at the bits, as a compiler may assume that floats are finite.
fn is_nan_f32(x: f32) -> bool { return (encode_f32(x) & 0x7fffffff) > 0x7f800000; }
fn is_finite_f32(x: f32) -> bool { return biased_exponent_f32(x) != 0xff; }
fn is_negative_f32(x: f32) -> bool { return bitcast<i32>(x) < 0; }
fn biased_exponent_f32(x: f32) -> i32 { return (bitcast<i32>(x) >> 23) & 0xff; }
fn significand_f32(x: f32) -> u32 { return (encode_f32(x) & 0x7fffff) | 0x800000; }
fn two_to_f32(exponent: i32) -> f32 { return bitcast<f32>((exponent + 127) << 23); }
fn infinity_f32() -> f32 { return decode_f32(0x7f800000); }
fn nan_f32() -> f32 { return decode_f32(0x7fc00000); }

fn decode_f16(bits: u32) -> f32 { return unpack2x16float(bits).x; }
fn decode_bf16(bits: u32) -> f32 { return decode_f32(bits << 16); }

// To nearest, which WGSL's own conversions do not promise.
fn encode_f16(x: f32) -> u32 {
  let size = encode_f32(x) & 0x7fffffff;
  let normal = min((size - 0x37fff001 + ((size >> 13) & 1)) >> 13, 0x7c00);
  let subnormal = u32(round(decode_f32(size) * 0x1p24));
  let nearest = select(select(normal, subnormal, size < 0x38800000), 0x7e00, size > 0x7f800000);
  return nearest | ((encode_f32(x) >> 16) & 0x8000);
}

fn encode_bf16(x: f32) -> u32 {
  let bits = encode_f32(x);
  return select((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, (bits >> 16) | 0x40, is_nan_f32(x));
}

// Within three units in the last place, over the whole range.
fn divide_by_reciprocal(a: f32, b: f32) -> f32 {
  let scale = select(select(1.0, 0x1p24, abs(b) < 0x1p-126), 0.25, abs(b) > 0x1p126);
  return a * scale / (b * scale);
}

// Correctly rounded among normal numbers, so that 6 / 3 is not just under 2. The correction is made
// in integers, as WGSL's `fma` may round twice.
fn div_f32(a: f32, b: f32) -> f32 {
  let top = significand_f32(a);
  let bottom = significand_f32(b);
  let shift = 23 + u32(top < bottom);
  let reciprocal = 1 / f32(bottom);
  var digits = u32(f32(top) * reciprocal * two_to_f32(i32(shift)));
  digits += u32(i32(round(f32(i32((top << shift) - digits * bottom)) * reciprocal)));
  let twice_rest = 2 * i32((top << shift) - digits * bottom);
  digits += u32(twice_rest > i32(bottom)) - u32(twice_rest < -i32(bottom));

  let exponents = vec2(biased_exponent_f32(a), biased_exponent_f32(b));
  let exponent = exponents.x - exponents.y + 150 - i32(shift);
  let is_normal = all(vec3<u32>(vec3(exponents, exponent) - 1) < vec3(254u));
  let sign = (encode_f32(a) ^ encode_f32(b)) & 0x80000000u;
  return select(divide_by_reciprocal(a, b), decode_f32(sign | ((u32(exponent - 1) << 23) + digits)), is_normal);
}

fn divide_by_plain(a: f32, b: f32) -> f32 { return div_f32(a, b); }

// Makes a result keep its rounding. Compilers would fuse a product into a sum, and join conversions.
fn rounded(x: f32) -> f32 { return select(x, nan_f32(), is_nan_f32(x)); }
fn rounded_product(a: f32, b: f32) -> f32 { return rounded(a * b); }

// A word of zeros, then the fraction of 2 / pi.
const TWO_OVER_PI = array<u32, 8>(0, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041, 0xfe5163ab);

fn bits_of_two_over_pi(first: u32) -> u32 {
  return shift_left_u64(vec2(TWO_OVER_PI[first / 32 + 1], TWO_OVER_PI[first / 32]), vec2(first % 32, 0)).y;
}

// An angle as a number of quarter turns, and a rest of at most an eighth of a turn either way.
// Of x * 2 / pi, only the two bits before the point and 62 after it are worked out.
fn quarter_turns_f32(x: f32) -> vec2<f32> {
  if x < 0.785 { return vec2(0, x); }
  let first = u32(biased_exponent_f32(x) - 120);
  let digits = significand_f32(x);
  let carried = vec2(wide_product(digits, bits_of_two_over_pi(first + 64)).y, digits * bits_of_two_over_pi(first));
  let turns = add_u64(wide_product(digits, bits_of_two_over_pi(first + 32)), carried);
  let quarters = (turns.y + 0x20000000) >> 30;
  return vec2(f32(quarters), f32_of_i64(turns - vec2(0, quarters << 30)) * (HALF_PI * 0x1p-62));
}

// Least-squares fits: of erf(x) / x in x^2 up to 1, and of log2 erfc(x) in x - 1 from there to 4.
const ERF_NEAR = array<f32, 7>(7.88228572e-5, -8.01879156e-4, 5.18930471e-3, -0.0268543251, 0.112835974, -0.37612626, 1.12837916);
const ERF_FAR = array<f32, 7>(2.21117788e-4, -2.46486758e-3, 0.014053341, -0.0597552, -1.21638923, -3.80722234, -2.66841673);

fn erf_f32(x: f32) -> f32 {
  let excess = min(abs(x), 4) - 1;
  var near = 0.0;
  var far = 0.0;
  for (var k = 0; k < 7; k++) { // unrolled
    near = fma(near, x * x, ERF_NEAR[k]);
    far = fma(far, excess, ERF_FAR[k]);
  }
  return select(with_sign_f32(1 - exp2(far), x), near * x, is_nan_f32(x) | (abs(x) < 1));
}

fn gelu_f32(x: f32) -> f32 { return 0.5 * x * (1 + erf_f32(x * 0.70710678)); }

// For results of the 16-bit types, as in math.hip.
fn approximate_sqrt(x: f32) -> f32 { return sqrt_f32(x); }
fn fast_exp(x: f32) -> f32 { return unless_nan_f32(exp(x), x); }
fn fast_divide(a: f32, b: f32) -> f32 { return a / b; }
fn fast_sigmoid(x: f32) -> f32 { return 1 / (1 + fast_exp(-x)); }
fn fast_tanh(x: f32) -> f32 { return select(1 - 2 / (1 + fast_exp(2 * x)), x, abs(x) < 0.01); }

fn fast_gelu(x: f32) -> f32 {
  let a = abs(x);
  let exponent = fma(fma(fma(fma(-0.000328548336, a, 0.00592291949), a, -0.0486498352), a, -0.46334606), a, -1.14976355);
  let tail = exp2(fma(exponent, a, -1));
  return x * select(tail, 1 - tail, x > 0);
}
