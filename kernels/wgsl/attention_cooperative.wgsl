// Attention on cooperative matrices, whose elements a thread can reach only in workgroup memory.
// A team has SIDE queries. The parts of a query take the quads of its scores and results in turn.

const KEY_PACKS = KEY_STEPS * SIDE / PACK;
const VALUE_PACKS = VALUE_STEPS * SIDE / PACK;
const KEY_PITCH = 2 * (KEY_PACKS + 1);
const VALUE_PITCH = 2 * (VALUE_PACKS + 1);
const WEIGHT_PITCH = max(KEYS / 4 + 2, KEY_PITCH);
const SPILL_PITCH = max(KEYS / 4, 2 * VALUE_PACKS) + 2;

var<workgroup> key_tile: array<Halves, KEYS * KEY_PITCH>;
var<workgroup> value_tile: array<Halves, KEYS * VALUE_PITCH>;
// The queries pass through here first.
var<workgroup> weight_tile: array<Halves, QUERIES * WEIGHT_PITCH>;
// A tile's scores, and then its weighted values.
var<workgroup> spill: array<vec4<f32>, QUERIES * SPILL_PITCH>;

var<private> queries: array<LeftMatrix, KEY_STEPS>;
// The next tile, which is on its way while this one is used.
var<private> key_packs: array<Pack, KEY_FETCHES>;
var<private> value_packs: array<Pack, VALUE_FETCHES>;
var<private> biases: array<vec4<f32>, SCORE_QUADS>;

fn own_quad(number: i32) -> i32 { return number * PARTS + part(); }

fn load_queries(block: i32) {
  for (var number = thread; number < QUERIES * KEY_PACKS; number += THREADS) {
    let line = quotient(number, KEY_PACKS);
    let pack = remainder(number, KEY_PACKS);
    let terms = fetch_query(locate_query(batch_of(block), min(first_query(block) + line, rows() - 1)), pack * PACK);
    weight_tile[line * WEIGHT_PITCH + 2 * pack] = bitcast<Halves>(terms.xy);
    weight_tile[line * WEIGHT_PITCH + 2 * pack + 1] = bitcast<Halves>(terms.zw);
  }
  workgroupBarrier();
  for (var i = 0; i < KEY_STEPS; i++) { // unrolled
    queries[i] = coopLoadT<LeftMatrix>(&weight_tile[team() * SIDE * WEIGHT_PITCH + i * SIDE_QUADS], u32(WEIGHT_PITCH));
  }
}

fn fetch_tile(batch: i32, start: i32) {
  for (var i = 0; i < KEY_FETCHES; i++) { // unrolled
    let number = i * THREADS + thread;
    let key = start + quotient(number, KEY_PACKS);
    key_packs[i] = Pack();
    if key < keys() { key_packs[i] = fetch_key(locate_key(batch, key), remainder(number, KEY_PACKS) * PACK); }
  }
  for (var i = 0; i < VALUE_FETCHES; i++) { // unrolled
    let number = i * THREADS + thread;
    let key = start + quotient(number, VALUE_PACKS);
    value_packs[i] = Pack();
    if key < keys() { value_packs[i] = fetch_value(locate_value(batch, key), remainder(number, VALUE_PACKS) * PACK); }
  }
}

fn put_tile() {
  for (var i = 0; i < KEY_FETCHES; i++) { // unrolled
    let number = i * THREADS + thread;
    let at = 2 * (number + quotient(number, KEY_PACKS));
    if number < KEYS * KEY_PACKS {
      key_tile[at] = bitcast<Halves>(key_packs[i].xy);
      key_tile[at + 1] = bitcast<Halves>(key_packs[i].zw);
    }
  }
  for (var i = 0; i < VALUE_FETCHES; i++) { // unrolled
    let number = i * THREADS + thread;
    let at = 2 * (number + quotient(number, VALUE_PACKS));
    if number < KEYS * VALUE_PACKS {
      value_tile[at] = bitcast<Halves>(value_packs[i].xy);
      value_tile[at + 1] = bitcast<Halves>(value_packs[i].zw);
    }
  }
}

fn spill_products() {
  for (var j = 0; j < TILE_STEPS; j++) { // unrolled
    var sum = SumMatrix();
    for (var i = 0; i < KEY_STEPS; i++) { // unrolled
      sum = coopMultiplyAdd(queries[i], coopLoad<RightMatrix>(&key_tile[j * SIDE * KEY_PITCH + i * SIDE_QUADS], u32(KEY_PITCH)), sum);
    }
    coopStoreT(sum, &spill[team() * SIDE * SPILL_PITCH + j * SIDE_QUADS], u32(SPILL_PITCH));
  }
}

// Turns the spilled products into weights, and gives the factor that `mean` then needs.
fn weigh_tile(start: i32) -> f32 {
  let line = quotient(thread, PARTS);
  var scores: array<vec4<f32>, SCORE_QUADS>;
  var highest = peak;
  for (var i = 0; i < SCORE_QUADS; i++) { // unrolled
    scores[i] = score(spill[line * SPILL_PITCH + own_quad(i)], biases[i], start + 4 * own_quad(i));
    highest = max(highest, greatest(scores[i]));
  }
  let factor = raise_peak(across_max_f32(highest));
  for (var i = 0; i < SCORE_QUADS; i++) { // unrolled
    weight_tile[line * WEIGHT_PITCH + own_quad(i)] = Halves(weigh(scores[i]));
  }
  return factor;
}

fn spill_weighted_values() {
  var weights: array<LeftMatrix, TILE_STEPS>;
  for (var j = 0; j < TILE_STEPS; j++) { // unrolled
    weights[j] = coopLoadT<LeftMatrix>(&weight_tile[team() * SIDE * WEIGHT_PITCH + j * SIDE_QUADS], u32(WEIGHT_PITCH));
  }
  for (var i = 0; i < VALUE_STEPS; i++) { // unrolled
    var sum = SumMatrix();
    for (var j = 0; j < TILE_STEPS; j++) { // unrolled
      sum = coopMultiplyAdd(weights[j], coopLoadT<RightMatrix>(&value_tile[j * SIDE * VALUE_PITCH + i * SIDE_QUADS], u32(VALUE_PITCH)), sum);
    }
    coopStoreT(sum, &spill[team() * SIDE * SPILL_PITCH + i * SIDE_QUADS], u32(SPILL_PITCH));
  }
}

fn run(block: i32) {
  let batch = batch_of(block);
  let number = min(own_query(block), rows() - 1);
  let bias_row = locate_bias(batch, number);
  fetch_tile(batch, 0);
  load_queries(block);
  for (var start = 0; start < keys(); start += KEYS) {
    put_tile();
    for (var i = 0; i < SCORE_QUADS; i++) { // unrolled
      biases[i] = fetch_bias(bias_row, start + 4 * own_quad(i));
    }
    workgroupBarrier();
    spill_products();
    workgroupBarrier();
    let factor = weigh_tile(start);
    workgroupBarrier();
    fetch_tile(batch, start + KEYS);
    spill_weighted_values();
    workgroupBarrier();
    for (var i = 0; i < MEAN_QUADS; i++) { // unrolled
      mean[i] = mean[i] * factor + spill[quotient(thread, PARTS) * SPILL_PITCH + own_quad(i)];
    }
  }

  let total = across_add_f32(weight);
  if own_query(block) >= rows() { return; }
  let row = locate_result(batch, number);
  for (var i = 0; i < MEAN_QUADS; i++) { // unrolled
    finish(row, 4 * own_quad(i), array(normalise(mean[i], total)));
  }
}
