// 64-bit integers as a low and a high word, so that they need nothing of the adapter.

fn wide_product(a: u32, b: u32) -> vec2<u32> {
  let middle = (a >> 16) * (b & 0xffff) + (((a & 0xffff) * (b & 0xffff)) >> 16);
  let other = (a & 0xffff) * (b >> 16) + (middle & 0xffff);
  return vec2(a * b, (a >> 16) * (b >> 16) + (middle >> 16) + (other >> 16));
}

// The quotient and the remainder of unsigned numbers. `b` is not zero.
fn long_division(a: vec2<u32>, b: vec2<u32>) -> vec4<u32> {
  if (a.y | b.y) == 0 { return vec4(a.x / b.x, 0, a.x % b.x, 0); }
  var whole = vec2(0u);
  var rest = a;
  for (var bit = 63; bit >= 0; bit--) {
    let count = vec2(u32(bit), 0);
    if less_equal_u64(b, shift_right_u64(rest, count)) {
      rest = sub_u64(rest, shift_left_u64(b, count));
      whole |= shift_left_u64(vec2(1u, 0), count);
    }
  }
  return vec4(whole, rest);
}

// An unsigned number as an f32 by way of its first `bits` bits, of which the last is set if any
// after it is. With 24 that rounds to odd, and with 31 to nearest.
fn leading_f32(x: vec2<u32>, bits: u32) -> f32 {
  let length = select(64 - countLeadingZeros(x.y), 32 - countLeadingZeros(x.x), x.y == 0);
  let dropped = vec2(max(length, bits) - bits, 0);
  let kept = shift_right_u64(x, dropped);
  return f32_of_u32(kept.x | u32(any(shift_left_u64(kept, dropped) != x))) * two_to_f32(i32(dropped.x));
}

fn is_negative_TYPE(x: Value) -> bool { return IS_SIGNED && i32(x.y) < 0; }
fn negate_if_TYPE(x: Value, condition: bool) -> Value { return select(x, neg_TYPE(x), condition); }

fn decode_TYPE(bits: vec2<u32>) -> Value { return bits; }
fn encode_TYPE(x: Value) -> vec2<u32> { return x; }
fn widen_TYPE(x: Value) -> vec2<u32> { return x; }
fn narrow_TYPE(x: vec2<u32>) -> Value { return x; }
fn is_set_TYPE(x: Value) -> bool { return (x.x | x.y) != 0; }
fn f32_of_TYPE(x: Value) -> f32 { return negate_if_f32(leading_f32(abs_TYPE(x), 31), is_negative_TYPE(x)); }
fn odd_of_TYPE(x: Value) -> f32 { return negate_if_f32(leading_f32(abs_TYPE(x), 24), is_negative_TYPE(x)); }

fn f64_of_TYPE(x: Value) -> f64 {
  let size = abs_TYPE(x);
  return negate_if_f64(f64(size.y) * 0x1p32 + f64(size.x), is_negative_TYPE(x));
}

fn neg_TYPE(x: Value) -> Value { return sub_TYPE(vec2(0u), x); }
fn abs_TYPE(x: Value) -> Value { return negate_if_TYPE(x, is_negative_TYPE(x)); }
fn not_TYPE(x: Value) -> Value { return ~x; }
fn add_TYPE(a: Value, b: Value) -> Value { return a + b + vec2(0, u32(a.x + b.x < a.x)); }
fn sub_TYPE(a: Value, b: Value) -> Value { return a - b - vec2(0, u32(a.x < b.x)); }
fn mul_TYPE(a: Value, b: Value) -> Value { return wide_product(a.x, b.x) + vec2(0, a.x * b.y + a.y * b.x); }
fn min_TYPE(a: Value, b: Value) -> Value { return select(b, a, less_TYPE(a, b)); }
fn max_TYPE(a: Value, b: Value) -> Value { return select(a, b, less_TYPE(a, b)); }
fn and_TYPE(a: Value, b: Value) -> Value { return a & b; }
fn or_TYPE(a: Value, b: Value) -> Value { return a | b; }
fn xor_TYPE(a: Value, b: Value) -> Value { return a ^ b; }
fn equal_TYPE(a: Value, b: Value) -> bool { return all(a == b); }
fn less_equal_TYPE(a: Value, b: Value) -> bool { return !less_TYPE(b, a); }
fn precedes_TYPE(a: Value, b: Value) -> bool { return less_TYPE(a, b); }

fn less_TYPE(a: Value, b: Value) -> bool {
  const SIGN = u32(IS_SIGNED) << 31;
  return select((a.y ^ SIGN) < (b.y ^ SIGN), a.x < b.x, a.y == b.y);
}

fn div_TYPE(a: Value, b: Value) -> Value {
  if !is_set_TYPE(b) { return b; }
  return negate_if_TYPE(long_division(abs_TYPE(a), abs_TYPE(b)).xy, is_negative_TYPE(a ^ b));
}

fn rem_TYPE(a: Value, b: Value) -> Value {
  if !is_set_TYPE(b) { return b; }
  return negate_if_TYPE(long_division(abs_TYPE(a), abs_TYPE(b)).zw, is_negative_TYPE(a));
}

fn pow_TYPE(a: Value, b: Value) -> Value {
  var power = vec2(1u, 0);
  if is_negative_TYPE(b) && any(abs_TYPE(a) != power) { return vec2(0u); }
  var base = a;
  for (var rest = b; is_set_TYPE(rest); rest = shift_right_u64(rest, vec2(1u, 0))) {
    if (rest.x & 1) != 0 { power = mul_TYPE(power, base); }
    base = mul_TYPE(base, base);
  }
  return power;
}

fn shift_left_TYPE(x: Value, count: Value) -> Value {
  let bits = count.x & 31;
  let near = vec2(x.x << bits, (x.y << bits) | ((x.x >> 1) >> (31 - bits)));
  return select(vec2(0u), select(vec2(0, near.x), near, count.x < 32), count.y == 0 && count.x < 64);
}

fn shift_right_TYPE(x: Value, count: Value) -> Value {
  let sign = vec2(0 - u32(is_negative_TYPE(x)));
  let bits = count.x & 31;
  let plain = x ^ sign;
  let near = vec2((plain.x >> bits) | ((plain.y << 1) << (31 - bits)), plain.y >> bits);
  return sign ^ select(vec2(0u), select(vec2(near.y, 0), near, count.x < 32), count.y == 0 && count.x < 64);
}

fn swap_TYPE(x: Value, distance: i32) -> Value { return vec2(swap(x.x, distance), swap(x.y, distance)); }
