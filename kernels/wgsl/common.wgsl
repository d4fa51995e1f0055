// What every kernel may use. A kernel's source has only the items that its entry reaches.
//
// In a file for several element types, `TYPE` stands for the type's name and `Value` for the WGSL
// type that holds it. A loop marked `unrolled` is written out, so that arrays stay in registers.

alias index_t = i32;

// This thread's number in its workgroup, and that of its subgroup. The entry sets them.
var<private> thread: i32;
var<private> subgroup: i32;

fn ceil_div(a: i32, b: i32) -> i32 { return i32((u32(a) + u32(b) - 1) / u32(b)); }

// For operands that are not negative, which spares the compiler their signs.
fn quotient(a: i32, b: i32) -> i32 { return i32(u32(a) / u32(b)); }
fn remainder(a: i32, b: i32) -> i32 { return i32(u32(a) % u32(b)); }

fn is_within(index: i32, bound: i32) -> bool { return u32(index) < u32(bound); }

// Ends the run with an error. The greatest code wins, whichever thread comes first.
fn raise(code: i32) { atomicMax(&status, u32(code)); }

// The place of an index on an axis. If it has none, raises `code` and gives -1.
fn resolve(index: vec2<u32>, bound: i32, code: i32) -> i32 {
  let low = i32(index.x);
  let place = select(low, low + bound, low < 0);
  if index.y == u32(low >> 31) && is_within(place, bound) { return place; }
  raise(code);
  return -1;
}

// After 65,535 iterations in all, llvmpipe leaves every loop at the end of its first.
fn require_whole_loops(two: i32, code: i32) {
  var countdown = two;
  var turns = 0;
  for (; countdown != 0; countdown >>= 1) { turns++; }
  if turns != 2 { raise(code); }
}

var<workgroup> exchanged: array<u32, THREADS>;

// The word of the thread whose number differs in the one bit of `distance`. All threads must call it.
fn swap_through_memory(word: u32, distance: i32) -> u32 {
  workgroupBarrier();
  exchanged[thread] = word;
  workgroupBarrier();
  return exchanged[thread ^ distance];
}

fn swap_through_subgroup(word: u32, distance: i32) -> u32 {
  if distance < SMALLEST_SUBGROUP { return subgroupShuffleXor(word, u32(distance)); }
  return swap_through_memory(word, distance);
}

fn decode_bool(bits: u32) -> bool { return (bits & 0xff) != 0; }
fn encode_bool(x: bool) -> u32 { return u32(x); }
fn widen_bool(x: bool) -> vec2<u32> { return vec2(u32(x), 0); }
fn is_set_bool(x: bool) -> bool { return x; }
fn f32_of_bool(x: bool) -> f32 { return select(0.0, 1.0, x); }
fn f64_of_bool(x: bool) -> f64 { return f64(u32(x)); }
fn odd_of_bool(x: bool) -> f32 { return f32_of_bool(x); }
fn not_bool(x: bool) -> bool { return !x; }
fn and_bool(a: bool, b: bool) -> bool { return a & b; }
fn or_bool(a: bool, b: bool) -> bool { return a | b; }
fn xor_bool(a: bool, b: bool) -> bool { return a != b; }
fn min_bool(a: bool, b: bool) -> bool { return a & b; }
fn max_bool(a: bool, b: bool) -> bool { return a | b; }
fn equal_bool(a: bool, b: bool) -> bool { return a == b; }
fn less_bool(a: bool, b: bool) -> bool { return !a & b; }
fn less_equal_bool(a: bool, b: bool) -> bool { return !a | b; }
fn precedes_bool(a: bool, b: bool) -> bool { return !a & b; }
fn swap_bool(x: bool, distance: i32) -> bool { return swap(u32(x), distance) != 0; }
