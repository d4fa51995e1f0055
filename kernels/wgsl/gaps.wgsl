// A tile multiplies the zeros in gaps too, so a sum that is NaN is made again without them.

fn sum_between_gaps(batch: i32, row: i32, column: i32) -> f32 {
  var sum = 0.0;
  for (var first = 0; first < depth() && !is_nan_f32(sum); first += 4) {
    let terms = fetch_term(locate_term(batch, row), first) * fetch_weight(locate_weight(batch, column), first);
    let kept = select(terms, vec4(0.0), fetch_gap(locate_gap(batch, column), first) != vec4(0.0));
    sum += kept.x + kept.y + kept.z + kept.w;
  }
  return sum;
}

// For the sums of four columns from `first` on.
fn mended(sums: vec4<f32>, batch: i32, row: i32, first: i32) -> vec4<f32> {
  if !(is_nan_f32(sums.x) | is_nan_f32(sums.y) | is_nan_f32(sums.z) | is_nan_f32(sums.w)) { return sums; }
  var exact = sums;
  for (var at = 0; at < min(4, columns() - first); at++) {
    if is_nan_f32(sums[at]) { exact[at] = sum_between_gaps(batch, row, first + at); }
  }
  return exact;
}
