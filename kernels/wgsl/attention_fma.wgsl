// Attention on any adapter. Each part of a query takes its own groups of four keys.

// The extra quad after each group spreads the parts over the banks.
var<workgroup> key_tile: array<vec4<f32>, KEYS * KEY_QUADS + KEYS / 4>;
var<workgroup> value_tile: array<vec4<f32>, KEYS * MEAN_QUADS + KEYS / 4>;

fn stage(batch: i32, start: i32) {
  for (var number = thread; number < KEYS * KEY_QUADS; number += THREADS) {
    let line = quotient(number, KEY_QUADS);
    let row = locate_key(batch, min(start + line, keys() - 1));
    key_tile[number + (line >> 2)] = fetch_key(row, 4 * remainder(number, KEY_QUADS));
  }
  for (var number = thread; number < KEYS * MEAN_QUADS; number += THREADS) {
    let line = quotient(number, MEAN_QUADS);
    var values = vec4(0.0);
    if start + line < keys() { values = fetch_value(locate_value(batch, start + line), 4 * remainder(number, MEAN_QUADS)); }
    value_tile[number + (line >> 2)] = values;
  }
}

fn run(block: i32) {
  let batch = batch_of(block);
  let number = min(own_query(block), rows() - 1);
  let query_row = locate_query(batch, number);
  let bias_row = locate_bias(batch, number);
  var query: array<vec4<f32>, KEY_QUADS>;
  for (var i = 0; i < KEY_QUADS; i++) { // unrolled
    query[i] = fetch_query(query_row, 4 * i);
  }

  for (var start = 0; start < keys(); start += KEYS) {
    workgroupBarrier();
    stage(batch, start);
    workgroupBarrier();
    for (var group = part(); group < KEYS / 4; group += PARTS) {
      let bias = fetch_bias(bias_row, start + 4 * group);
      let key_at = group * (4 * KEY_QUADS + 1);
      var products = vec4(0.0);
      for (var i = 0; i < KEY_QUADS; i++) { // unrolled
        let at = key_at + i;
        let four = mat4x4(key_tile[at], key_tile[at + KEY_QUADS], key_tile[at + 2 * KEY_QUADS], key_tile[at + 3 * KEY_QUADS]);
        products = combine(query[i], transpose(four), products);
      }
      let scores = score(products, bias, start + 4 * group);
      let factor = raise_peak(max(peak, greatest(scores)));
      let weights = weigh(scores);
      let value_at = group * (4 * MEAN_QUADS + 1);
      for (var i = 0; i < MEAN_QUADS; i++) { // unrolled
        let at = value_at + i;
        let four = mat4x4(value_tile[at], value_tile[at + MEAN_QUADS], value_tile[at + 2 * MEAN_QUADS], value_tile[at + 3 * MEAN_QUADS]);
        mean[i] = combine(weights, four, mean[i] * factor);
      }
    }
  }

  let factor = raise_peak(across_max_f32(peak));
  let total = across_add_f32(weight);
  let row = locate_result(batch, number);
  for (var i = 0; i < MEAN_QUADS; i++) { // unrolled
    let own = mean[i] * factor;
    let sums = vec4(across_add_f32(own.x), across_add_f32(own.y), across_add_f32(own.z), across_add_f32(own.w));
    if part() == i % PARTS && own_query(block) < rows() { finish(row, 4 * i, array(normalise(sums, total))); }
  }
}

// `sum + vectors * factors`, as one chain of multiply-adds.
fn combine(factors: vec4<f32>, vectors: mat4x4<f32>, sum: vec4<f32>) -> vec4<f32> {
  return sum + factors.x * vectors[0] + factors.y * vectors[1] + factors.z * vectors[2] + factors.w * vectors[3];
}
