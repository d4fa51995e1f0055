// Integers of `WIDTH` bits, 32 at most, held in an i32 if `IS_SIGNED` and else in a u32.
// src/target/reference/scalar.rs defines the operations.

fn wrap_TYPE(x: Value) -> Value { return (x << (32 - WIDTH)) >> (32 - WIDTH); }

// `decode` takes an element from the low bits of a word, and `encode` puts it there among zeros.
fn decode_TYPE(bits: u32) -> Value { return wrap_TYPE(Value(bits)); }
fn encode_TYPE(x: Value) -> u32 { return u32(x) & (0xffffffffu >> (32 - WIDTH)); }

fn widen_TYPE(x: Value) -> vec2<u32> { return vec2(u32(x), u32((x >> 31) >> 1)); }
fn narrow_TYPE(x: vec2<u32>) -> Value { return decode_TYPE(x.x); }
fn is_set_TYPE(x: Value) -> bool { return x != 0; }
fn f32_of_TYPE(x: Value) -> f32 { return select(rounded(f32(x)), f32(x), WIDTH < 32); }
fn f64_of_TYPE(x: Value) -> f64 { return f64(x); }

fn odd_of_TYPE(x: Value) -> f32 {
  if WIDTH < 32 { return f32(x); }
  return odd_of_i64(widen_TYPE(x));
}

// The nearest value to a 32-bit integer of the same signedness.
fn saturate_TYPE(x: Value) -> Value {
  const HIGHEST = Value(0xffffffffu >> (32 - WIDTH + u32(IS_SIGNED)));
  return clamp(x, wrap_TYPE(~HIGHEST), HIGHEST);
}

fn neg_TYPE(x: Value) -> Value { return wrap_TYPE(0 - x); }
fn abs_TYPE(x: Value) -> Value { return select(x, neg_TYPE(x), x < 0); }
fn not_TYPE(x: Value) -> Value { return wrap_TYPE(~x); }
fn add_TYPE(a: Value, b: Value) -> Value { return wrap_TYPE(a + b); }
fn sub_TYPE(a: Value, b: Value) -> Value { return wrap_TYPE(a - b); }
fn mul_TYPE(a: Value, b: Value) -> Value { return wrap_TYPE(a * b); }
fn div_TYPE(a: Value, b: Value) -> Value { return select(wrap_TYPE(a / b), 0, b == 0); }
// Vulkan leaves the remainder of a negative number undefined.
fn rem_TYPE(a: Value, b: Value) -> Value { return select(a - a / b * b, 0, b == 0); }
fn pow_TYPE(a: Value, b: Value) -> Value { return narrow_TYPE(pow_i64(widen_TYPE(a), widen_TYPE(b))); }
fn min_TYPE(a: Value, b: Value) -> Value { return min(a, b); }
fn max_TYPE(a: Value, b: Value) -> Value { return max(a, b); }
fn and_TYPE(a: Value, b: Value) -> Value { return a & b; }
fn or_TYPE(a: Value, b: Value) -> Value { return a | b; }
fn xor_TYPE(a: Value, b: Value) -> Value { return a ^ b; }
fn equal_TYPE(a: Value, b: Value) -> bool { return a == b; }
fn less_TYPE(a: Value, b: Value) -> bool { return a < b; }
fn less_equal_TYPE(a: Value, b: Value) -> bool { return a <= b; }
fn precedes_TYPE(a: Value, b: Value) -> bool { return a < b; }

fn shift_left_TYPE(x: Value, count: Value) -> Value {
  return select(0, wrap_TYPE(x << (u32(count) & 31)), u32(count) < WIDTH);
}

fn shift_right_TYPE(x: Value, count: Value) -> Value {
  return select((x >> 31) >> 1, x >> (u32(count) & 31), u32(count) < WIDTH);
}

fn swap_TYPE(x: Value, distance: i32) -> Value { return Value(swap(u32(x), distance)); }
