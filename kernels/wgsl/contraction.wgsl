// A GEMM or a convolution. A workgroup makes ROWS by COLUMNS results, from slabs of DEPTH terms.
//
// This file moves the slabs, a `Pack` of PACK terms at a time. fma.wgsl or cooperative.wgsl keeps
// STAGES of them in workgroup memory (`put_left`, `put_right`), and supplies `multiply` and `drain`.

const PACKS = DEPTH / PACK;

var<private> left_rows: array<LeftRow, LEFT_FETCHES>;
var<private> right_rows: array<RightRow, RIGHT_FETCHES>;
// The next slab, which is on its way while this one is multiplied.
var<private> left_packs: array<Pack, LEFT_FETCHES>;
var<private> right_packs: array<Pack, RIGHT_FETCHES>;

// The line and the pack of a thread's `fetch`th. Neighbouring threads read what lies closest.
fn place(fetch: i32, lines: i32, depth_is_closer: bool) -> vec2<i32> {
  if depth_is_closer { return vec2(quotient(thread, PACKS) + fetch * (THREADS / PACKS), remainder(thread, PACKS)); }
  let number = fetch * THREADS + thread;
  return vec2(remainder(number, lines), quotient(number, lines));
}

fn left_place(fetch: i32) -> vec2<i32> { return place(fetch, ROWS, LEFT_DEPTH_IS_CLOSER); }
fn right_place(fetch: i32) -> vec2<i32> { return place(fetch, COLUMNS, RIGHT_DEPTH_IS_CLOSER); }

fn fetch_slab(start: i32) {
  for (var i = 0; i < LEFT_FETCHES; i++) { // unrolled
    left_packs[i] = fetch_left(left_rows[i], start + left_place(i).y * PACK);
  }
  for (var i = 0; i < RIGHT_FETCHES; i++) { // unrolled
    right_packs[i] = fetch_right(right_rows[i], start + right_place(i).y * PACK);
  }
}

fn run(block: i32) {
  let across = ceil_div(columns(), COLUMNS);
  let down = ceil_div(rows(), ROWS);
  let batch = quotient(block, across * down);
  let first_row = remainder(quotient(block, across), down) * ROWS;
  let first_column = remainder(block, across) * COLUMNS;

  // Lines past the end repeat the last one. Their results are dropped.
  for (var i = 0; i < LEFT_FETCHES; i++) { // unrolled
    left_rows[i] = locate_left(batch, min(first_row + left_place(i).x, rows() - 1));
  }
  for (var i = 0; i < RIGHT_FETCHES; i++) { // unrolled
    right_rows[i] = locate_right(batch, min(first_column + right_place(i).x, columns() - 1));
  }
  // The last slab is fetched twice: a branch here would make the threads wait for their loads.
  let last = max(ceil_div(depth(), DEPTH) - 1, 0) * DEPTH;
  fetch_slab(0);
  var stage = 0;
  for (var start = 0; start < depth(); start += DEPTH) {
    if STAGES == 1 { workgroupBarrier(); }
    for (var i = 0; i < LEFT_FETCHES; i++) { // unrolled
      put_left(stage, left_place(i).x, left_place(i).y, left_packs[i]);
    }
    for (var i = 0; i < RIGHT_FETCHES; i++) { // unrolled
      put_right(stage, right_place(i).x, right_place(i).y, right_packs[i]);
    }
    fetch_slab(min(start + DEPTH, last));
    workgroupBarrier();
    multiply(stage);
    stage ^= STAGES - 1;
  }
  drain(batch, first_row, first_column);
}
