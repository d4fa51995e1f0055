// The main loop for any adapter. A thread sums THREAD_ROWS rows of QUADS groups of four columns.

alias Pack = vec4<Sum>;
const PACK = 4;
const THREADS_ACROSS = COLUMNS / (4 * QUADS);
const THREADS_DOWN = ROWS / THREAD_ROWS;

// By pack and then by line. The extra line spreads a line's packs over the banks.
var<workgroup> left_slab: array<Pack, STAGES * PACKS * (ROWS + 1)>;
var<workgroup> right_slab: array<Pack, STAGES * PACKS * (COLUMNS + 1)>;
var<private> sums: array<vec4<Sum>, THREAD_ROWS * QUADS>;

fn put_left(stage: i32, line: i32, pack: i32, terms: Pack) {
  left_slab[(stage * PACKS + pack) * (ROWS + 1) + line] = terms;
}

// The first columns of all groups come first, so that neighbouring threads read neighbouring packs.
fn put_right(stage: i32, line: i32, pack: i32, terms: Pack) {
  right_slab[(stage * PACKS + pack) * (COLUMNS + 1) + (line & 3) * (COLUMNS / 4) + (line >> 2)] = terms;
}

fn multiply(stage: i32) {
  for (var pack = 0; pack < PACKS; pack++) {
    let left_at = (stage * PACKS + pack) * (ROWS + 1) + quotient(thread, THREADS_ACROSS);
    for (var quad = 0; quad < QUADS; quad++) { // unrolled
      let right_at = (stage * PACKS + pack) * (COLUMNS + 1) + remainder(thread, THREADS_ACROSS) + quad * THREADS_ACROSS;
      let a = right_slab[right_at];
      let b = right_slab[right_at + COLUMNS / 4];
      let c = right_slab[right_at + COLUMNS / 4 * 2];
      let d = right_slab[right_at + COLUMNS / 4 * 3];
      let terms = array(vec4(a.x, b.x, c.x, d.x), vec4(a.y, b.y, c.y, d.y), vec4(a.z, b.z, c.z, d.z), vec4(a.w, b.w, c.w, d.w));
      for (var i = 0; i < THREAD_ROWS; i++) { // unrolled
        const AT = i * QUADS + quad;
        let left = left_slab[left_at + i * THREADS_DOWN];
        sums[AT] = multiply_add(left.y, terms[1], multiply_add(left.x, terms[0], sums[AT]));
        sums[AT] = multiply_add(left.w, terms[3], multiply_add(left.z, terms[2], sums[AT]));
      }
    }
  }
}

fn multiply_add(factor: Sum, terms: vec4<Sum>, sum: vec4<Sum>) -> vec4<Sum> { return factor * terms + sum; }

fn drain(batch: i32, first_row: i32, first_column: i32) {
  for (var i = 0; i < THREAD_ROWS; i++) { // unrolled
    let number = first_row + quotient(thread, THREADS_ACROSS) + i * THREADS_DOWN;
    if number < rows() {
      let row = locate_result(batch, number);
      for (var quad = 0; quad < QUADS; quad++) { // unrolled
        let first = first_column + 4 * (remainder(thread, THREADS_ACROSS) + quad * THREADS_ACROSS);
        finish(row, first, array(mended(sums[i * QUADS + quad], batch, number, first)));
      }
    }
  }
}
