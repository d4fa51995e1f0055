// Combines the totals of a row's PARTS threads, by the operation `COMBINE`. All get the same bits.

fn across_COMBINE_TYPE(own: Value) -> Value {
  var total = own;
  for (var round = 0; round < PART_BITS; round++) { // unrolled
    total = COMBINE_TYPE(total, swap_TYPE(total, PART_STRIDE << u32(round)));
  }
  return total;
}
