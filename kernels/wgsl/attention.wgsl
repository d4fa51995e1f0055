// Attention without the matrix of scores: a workgroup takes QUERIES queries through the keys, KEYS
// at a time, and PARTS neighbouring threads share a query. This file has the running softmax.

const QUERIES = THREADS / PARTS;
const LOWEST = -0x1.fffffep127;

// The greatest score so far, and the sum of the weights, which are relative to it.
var<private> peak: f32 = LOWEST;
var<private> weight: f32;
// The weighted sum of this thread's values.
var<private> mean: array<vec4<f32>, MEAN_QUADS>;

fn part() -> i32 { return remainder(thread, PARTS); }
fn batch_of(block: i32) -> i32 { return quotient(block, ceil_div(rows(), QUERIES)); }
fn first_query(block: i32) -> i32 { return remainder(block, ceil_div(rows(), QUERIES)) * QUERIES; }
fn own_query(block: i32) -> i32 { return first_query(block) + quotient(thread, PARTS); }

// The scores of four keys from `first` on, given their products with the query.
fn score(products: vec4<f32>, bias: vec4<f32>, first: i32) -> vec4<f32> {
  let scores = products * score_scale() + bias;
  if HAS_WHOLE_TILES { return scores; }
  return select(vec4(-infinity_f32()), scores, first + vec4(0, 1, 2, 3) < vec4(keys()));
}

fn greatest(scores: vec4<f32>) -> f32 { return max(max(scores.x, scores.y), max(scores.z, scores.w)); }

// A NaN weight shows only in `weight`, so that `mean` keeps just the NaNs that come from values.
fn without_nan(weights: vec4<f32>) -> vec4<f32> {
  if !ZERO_EMPTY_ROWS { return weights; }
  return select(vec4(0.0), weights, bitcast<vec4<u32>>(weights) < vec4(0x7f800000u));
}

// Moves to a new peak, and gives the factor that `mean` then needs.
fn raise_peak(new_peak: f32) -> f32 {
  let factor = exp(peak - new_peak);
  peak = new_peak;
  weight *= factor;
  return without_nan(vec4(factor)).x;
}

fn weigh(scores: vec4<f32>) -> vec4<f32> {
  let weights = exp(scores - peak);
  weight += weights.x + weights.y + weights.z + weights.w;
  return without_nan(weights);
}

fn normalise(sums: vec4<f32>, total: f32) -> vec4<f32> {
  if less_f32(0, total) { return sums / total; }
  if keys() > 0 && !ZERO_EMPTY_ROWS { return vec4(nan_f32()); }
  // Weights of zero let only the values that are not finite show.
  return select(vec4(nan_f32()), vec4(0.0), bitcast<vec4<u32>>(abs(sums)) < vec4(0x7f800000u));
}
