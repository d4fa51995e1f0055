// A region without reductions. Each thread computes LANES consecutive points.

fn run(block: i32) {
  let number = (block * THREADS + thread) * LANES;
  if number < rows() { finish(locate_point(0, number)); }
}
