// The primitives that do not fuse. Their tensors are dense and row-major, and are seen as
// [outer(), line_length(), inner()]. A line runs along the middle axis.

fn lines() -> i32 { return outer() * inner(); }

fn element(line: i32, position: i32, length: i32) -> i32 {
  return (quotient(line, inner()) * length + position) * inner() + remainder(line, inner());
}

var<workgroup> pieces: array<Value, THREADS>;

// PARTS threads share a line. Each reduces its piece, and scans it from the total of those before.
fn scan(block: i32) {
  let length = line_length();
  let part = remainder(thread, PARTS);
  let line = block * (THREADS / PARTS) + quotient(thread, PARTS);
  let begin = part * ceil_div(length, PARTS);
  let end = select(0, min(begin + ceil_div(length, PARTS), length), line < lines());
  var total = identity();
  if PARTS > 1 {
    for (var i = begin; i < end; i++) { total = combine(total, load_data(element(line, i, length))); }
    pieces[thread] = total;
    workgroupBarrier();
    total = identity();
    for (var before = thread - part; before < thread; before++) { total = combine(total, pieces[before]); }
  }
  for (var i = begin; i < end; i++) {
    total = combine(total, load_data(element(line, i, length)));
    store_result(element(line, i, length), total);
  }
}

// For `nonzero`, each thread takes SPAN flags.
fn count_flags(block: i32) {
  let span = block * THREADS + thread;
  var total = 0;
  for (var at = span * SPAN; at < min(span * SPAN + SPAN, line_length()); at++) { total += i32(load_flag(at)); }
  if span * SPAN < line_length() { store_count(span, total); }
}

fn list_flags(block: i32) {
  let span = block * THREADS + thread;
  if span * SPAN >= line_length() { return; }
  var rank = min(load_end(span), count());
  for (var at = min(span * SPAN + SPAN, line_length()) - 1; at >= span * SPAN && rank > 0; at--) {
    if load_flag(at) {
      rank--;
      store_coordinates(rank, at);
    }
  }
}

// A sort orders positions, line after line. Merges pass them back and forth between the two halves
// of their buffer.
fn half_after(merges: i32) -> i32 { return (merges & 1) * lines() * line_length(); }

fn sorted_half(length: i32, count: i32) -> i32 {
  return i32((32 - countLeadingZeros(u32(ceil_div(length, SPAN) - 1))) & 1) * count;
}

fn key(line: i32, position: i32) -> Key { return load_key(element(line, position, line_length())); }

// Equal keys keep the order of their positions.
fn comes_before(a: Key, a_position: i32, b: Key, b_position: i32) -> bool {
  return is_earlier(a, b) || (a_position < b_position && !is_earlier(b, a));
}

// Sorts each SPAN positions of each line: each counts those that come before it.
fn sort_spans(block: i32) {
  let number = block * THREADS + thread;
  if number >= lines() * line_length() { return; }
  let line = quotient(number, line_length());
  let position = remainder(number, line_length());
  let own = key(line, position);
  let first = position & -SPAN;
  var place = number - position + first;
  for (var other = first; other < min(first + SPAN, line_length()); other++) {
    place += i32(comes_before(key(line, other), other, own, position));
  }
  store_order(place, position);
}

// Joins pairs of sorted runs: each position finds by bisection how many of the other run precede it.
fn merge_runs(block: i32) {
  let number = block * THREADS + thread;
  if number >= lines() * line_length() { return; }
  let line = quotient(number, line_length());
  let rank = remainder(number, line_length());
  let line_start = half_after(merges()) + number - rank;
  let position = load_order(line_start + rank);
  let own = key(line, position);
  let size = SPAN << u32(merges());
  let other = (rank & -size) ^ size;
  var low = other;
  var high = other + min(size, line_length() - other);
  while low < high {
    let middle = low + ((high - low) >> 1);
    let candidate = load_order(line_start + middle);
    if comes_before(key(line, candidate), candidate, own, position) { low = middle + 1; } else { high = middle; }
  }
  store_order(half_after(merges() + 1) + number - rank + (rank & ~size) + low - other, position);
}

fn write_sorted(block: i32) {
  let length = line_length();
  let number = block * THREADS + thread;
  if number >= lines() * count() { return; }
  let line = quotient(number, count());
  let rank = remainder(number, count());
  let position = load_order(sorted_half(length, lines() * length) + line * length + rank);
  let destination = element(line, rank, count());
  store_result(destination, load_data(element(line, position, length)));
  store_position(destination, widen_i32(position));
}

fn box_at(line: i32, position: i32) -> vec4<f32> {
  let at = 4 * (quotient(line, classes()) * line_length() + position);
  return vec4(load_corner(at), load_corner(at + 1), load_corner(at + 2), load_corner(at + 3));
}

fn area(sides: vec4<f32>) -> f32 { return (sides.z - sides.x) * (sides.w - sides.y); }

fn overlaps(a: vec4<f32>, b: vec4<f32>) -> bool {
  let both = vec4(max(a.xy, b.xy), min(a.zw, b.zw));
  return all(both.zw > both.xy) && area(both) / (area(a) + area(b) - area(both)) > load_limit(0);
}

var<workgroup> last_covered: i32;

// A block takes one list's boxes in order. Each thread tests them against the picks that it has stored.
fn suppress(line: i32) {
  let sorted = sorted_half(line_length(), lines() * line_length()) + line * line_length();
  if thread == 0 { last_covered = -1; }
  workgroupBarrier();
  var found = 0;
  for (var turn = 0; turn < line_length() && found < count(); turn++) {
    let position = load_order(sorted + turn);
    if is_nan_f32(load_rank(line * line_length() + position)) { break; }
    for (var pick = thread; pick < found; pick += THREADS) {
      let other = i32(load_position(line * count() + pick).x);
      if overlaps(box_at(line, position), box_at(line, other)) { last_covered = turn; }
    }
    if workgroupUniformLoad(&last_covered) != turn {
      if remainder(found, THREADS) == thread { store_position(line * count() + found, widen_i32(position)); }
      found++;
    }
  }
  for (var pick = found + thread; pick < count(); pick += THREADS) { store_position(line * count() + pick, widen_i32(-1)); }
}

// A place among some axes, taken on to one more. An update with an index out of range has place -1.
fn refine(place: i32, index: vec2<u32>, bound: i32, code: i32) -> i32 {
  let next = resolve(index, bound, code);
  return select(place * bound + next, -1, place < 0 || next < 0);
}

fn find_places(block: i32) {
  let number = block * THREADS + thread;
  if number < line_length() { store_place(number, place_of(number)); }
}

// The updates have been sorted by their places. One thread applies all those of one element, in order.
fn scatter(block: i32) {
  let number = block * THREADS + thread;
  if number >= lines() * updates() { return; }
  let line = quotient(number, inner() * updates()) * inner() + remainder(number, inner());
  let sorted = sorted_half(updates(), updates());
  var rank = remainder(quotient(number, inner()), updates());
  let place = load_place(load_order(sorted + rank));
  if place < 0 || (rank > 0 && load_place(load_order(sorted + rank - 1)) == place) { return; }
  let destination = element(line, place, line_length());
  var total = load_data(destination);
  for (; rank < updates() && load_place(load_order(sorted + rank)) == place; rank++) {
    total = combine(total, load_update(element(line, load_order(sorted + rank), updates())));
  }
  store_result(destination, total);
}
