// A region with reductions. PARTS threads, whose numbers lie PART_STRIDE apart, share a row. The
// generated `reduce_row` goes through it once for each pass, with `across` at the end of each.

fn run(block: i32) {
  const SLOTS = THREADS / PARTS;
  let part = remainder(quotient(thread, PART_STRIDE), PARTS);
  let slot = select(remainder(thread, SLOTS), quotient(thread, PARTS), PART_STRIDE == 1);
  let number = (block * SLOTS + slot) * ROW_LANES;
  // Threads past the end repeat the last row, so as to meet the others at each barrier.
  reduce_row(locate_point(0, min(number, rows() - ROW_LANES)), part, number < rows());
}
