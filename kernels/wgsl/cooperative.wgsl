// The main loop on cooperative matrices. A team sums DOWN by ACROSS of them.

const TEAMS_ACROSS = COLUMNS / (ACROSS * SIDE);
// The extra pack spreads the lines over the banks.
const PITCH = 2 * (PACKS + 1);
const SPILL_PITCH = COLUMNS / 4 + 1;

var<workgroup> left_slab: array<Halves, STAGES * ROWS * PITCH>;
var<workgroup> right_slab: array<Halves, STAGES * COLUMNS * PITCH>;
// One row of each team's matrices, on its way to the epilogue.
var<workgroup> spill: array<vec4<f32>, ROWS / DOWN * SPILL_PITCH>;
var<private> sums: array<SumMatrix, DOWN * ACROSS>;

fn put_left(stage: i32, line: i32, pack: i32, terms: Pack) {
  let at = (stage * ROWS + line) * PITCH + 2 * pack;
  left_slab[at] = bitcast<Halves>(terms.xy);
  left_slab[at + 1] = bitcast<Halves>(terms.zw);
}

fn put_right(stage: i32, line: i32, pack: i32, terms: Pack) {
  let at = (stage * COLUMNS + line) * PITCH + 2 * pack;
  right_slab[at] = bitcast<Halves>(terms.xy);
  right_slab[at + 1] = bitcast<Halves>(terms.zw);
}

// Teams take turns down the rows, so that each spill is a run of them.
fn team_row() -> i32 { return quotient(team(), TEAMS_ACROSS) * SIDE; }
fn team_column() -> i32 { return remainder(team(), TEAMS_ACROSS) * (ACROSS * SIDE); }

fn multiply(stage: i32) {
  let left_at = (stage * ROWS + team_row()) * PITCH;
  let right_at = (stage * COLUMNS + team_column()) * PITCH;
  for (var step = 0; step < STEPS; step++) { // unrolled
    var right: array<RightMatrix, ACROSS>;
    for (var j = 0; j < ACROSS; j++) { // unrolled
      right[j] = coopLoad<RightMatrix>(&right_slab[right_at + j * SIDE * PITCH + step * SIDE_QUADS], u32(PITCH));
    }
    for (var i = 0; i < DOWN; i++) { // unrolled
      let left = coopLoadT<LeftMatrix>(&left_slab[left_at + i * (ROWS / DOWN) * PITCH + step * SIDE_QUADS], u32(PITCH));
      for (var j = 0; j < ACROSS; j++) { // unrolled
        sums[i * ACROSS + j] = coopMultiplyAdd(left, right[j], sums[i * ACROSS + j]);
      }
    }
  }
}

fn drain(batch: i32, first_row: i32, first_column: i32) {
  const PACKS_ACROSS = COLUMNS / PACK;
  let spill_at = team_row() * SPILL_PITCH + team_column() / 4;
  let pack = remainder(thread, PACKS_ACROSS);
  for (var i = 0; i < DOWN; i++) { // unrolled
    workgroupBarrier();
    for (var j = 0; j < ACROSS; j++) { // unrolled
      coopStoreT(sums[i * ACROSS + j], &spill[spill_at + j * SIDE_QUADS], u32(SPILL_PITCH));
    }
    workgroupBarrier();
    for (var turn = 0; turn < TURNS; turn++) { // unrolled
      let line = quotient(thread, PACKS_ACROSS) + turn * (THREADS / PACKS_ACROSS);
      let number = first_row + i * (ROWS / DOWN) + line;
      if line < ROWS / DOWN && number < rows() {
        let at = line * SPILL_PITCH + 2 * pack;
        let first = first_column + pack * PACK;
        let quads = array(mended(spill[at], batch, number, first), mended(spill[at + 1], batch, number, first + 4));
        finish(locate_result(batch, number), first, quads);
      }
    }
  }
}
