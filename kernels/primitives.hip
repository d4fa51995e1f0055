// The primitives that do not fuse. Their tensors are dense and row-major.

// A tensor seen as [outer, length, inner]. A line runs along the middle axis.
struct Axis {
  index_t outer, length, inner;
  DEVICE index_t lines() const { return outer * inner; }
  DEVICE index_t at(index_t line, index_t position) const {
    return (line / inner * length + position) * inner + line % inner;
  }
};

DEVICE index_t thread_number() { return index_t(blockIdx.x) * index_t(blockDim.x) + index_t(threadIdx.x); }

// PARTS threads share a line. Each reduces its piece, and scans it from the total of those before.
template <class Combine, int THREADS, int PARTS, class Stored>
DEVICE void scan(Axis axis, const Stored* from, Stored* to, Value<Stored> identity) {
  launch_dependents();
  constexpr int LINES = THREADS / PARTS;
  const Combine combine;
  const int part = axis.inner == 1 ? threadIdx.x % PARTS : threadIdx.x / LINES;
  const int slot = axis.inner == 1 ? threadIdx.x / PARTS : threadIdx.x % LINES;
  const index_t line = index_t(blockIdx.x) * LINES + slot, piece = ceil_div<index_t>(axis.length, PARTS);
  const index_t begin = part * piece, end = line < axis.lines() ? least(begin + piece, axis.length) : 0;
  const index_t start = axis.at(least(line, axis.lines() - 1), 0);
  wait_for_inputs();

  Value<Stored> total = identity;
  if constexpr (PARTS > 1) {
    __shared__ Value<Stored> pieces[PARTS][LINES];
    for (index_t i = begin; i < end; ++i) total = combine(total, load_one(from + start + i * axis.inner));
    pieces[part][slot] = total;
    __syncthreads();
    total = identity;
    for (int before = 0; before < part; ++before) total = combine(total, pieces[before][slot]);
  }
  for (index_t i = begin; i < end; ++i) {
    total = combine(total, load_one(from + start + i * axis.inner));
    store_one(to + start + i * axis.inner, total);
  }
}

// Keys that order as their values do. The two zeros are equal, and NaN is greatest.
template <class Number> DEVICE u64 sort_key(Number x) {
  constexpr u64 TOP = 1ull << 63;
  if constexpr (is_float<Number>) {
    const u64 bits = reinterpret<u64>(f64(x));
    return x != x ? ~0ull : x == 0 ? TOP : bits & TOP ? ~bits : bits | TOP;
  } else return is_signed<Number> ? u64(i64(x)) ^ TOP : u64(x);
}

// No two records of a line are equal, so any way to sort them is stable.
struct Record {
  u64 key, position;
  DEVICE bool operator<(const Record& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

// A bitonic sort of each SPAN positions of each line. A block holds TILE records.
template <class Keys, int THREADS, int SPAN, int TILE> DEVICE void sort_spans(const Params& p, Axis axis, u64* scratch) {
  launch_dependents();
  __shared__ Record tile[TILE];
  const index_t spans = ceil_div<index_t>(axis.length, SPAN);
  const auto for_records = [&](auto visit) {
    for (int i = threadIdx.x; i < TILE; i += THREADS) {
      const index_t span = index_t(blockIdx.x) * (TILE / SPAN) + i / SPAN;
      const index_t line = span / spans, position = span % spans * SPAN + i % SPAN;
      visit(tile[i], line, position, line < axis.lines() && position < axis.length);
    }
  };
  wait_for_inputs();
  for_records([&](Record& record, index_t line, index_t position, bool is_real) {
    record = {is_real ? Keys::key(p, line, position) : ~0ull, u64(position)};
  });
  // The padding is in order already, so a short line needs only the first rounds.
  for (int run = 2; run <= SPAN && run / 2 < axis.length; run *= 2)
    for (int distance = run / 2; distance > 0; distance /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < TILE / 2; pair += THREADS) {
        const int low = 2 * pair - (pair & (distance - 1)), high = distance == run / 2 ? low ^ (run - 1) : low + distance;
        const Record a = tile[low], b = tile[high];
        if (b < a) tile[low] = b, tile[high] = a;
      }
    }
  __syncthreads();
  for_records([&](Record& record, index_t line, index_t position, bool is_real) {
    if (is_real) reinterpret_cast<Record*>(scratch)[line * axis.length + position] = record;
  });
}

// Merges pass the records back and forth between the two halves of the scratch buffer.
template <class Word> DEVICE Word* half_after(Axis axis, Word* scratch, int merges) {
  return scratch + i64(merges % 2) * 2 * axis.lines() * axis.length;
}

template <int SPAN> DEVICE const Record* sorted_records(Axis axis, const u64* scratch) {
  int merges = 0;
  while (i64(SPAN) << merges < axis.length) ++merges;
  return reinterpret_cast<const Record*>(half_after(axis, scratch, merges));
}

// Joins pairs of sorted runs: each record finds by bisection how many of the other run precede it.
template <int SPAN> DEVICE void merge_runs(Axis axis, u64* scratch, int merges) {
  launch_dependents();
  wait_for_inputs();
  const index_t number = thread_number();
  if (number >= axis.lines() * axis.length) return;
  const i64 run = i64(SPAN) << merges, position = number % axis.length, line_start = number - position;
  const Record* from = reinterpret_cast<const Record*>(half_after(axis, scratch, merges)) + line_start;
  const Record record = from[position];
  const i64 other = (position & -run) ^ run;
  i64 low = other, high = least<i64>(other + run, axis.length);
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (from[middle] < record) low = middle + 1;
    else high = middle;
  }
  Record* to = reinterpret_cast<Record*>(half_after(axis, scratch, merges + 1)) + line_start;
  to[(position & ~run) + low - other] = record;
}

template <int SPAN, class Stored>
DEVICE void write_sorted(Axis axis, const u64* scratch, const Stored* from, Stored* values, i64* positions) {
  launch_dependents();
  wait_for_inputs();
  const index_t number = thread_number();
  if (number >= axis.lines() * axis.length) return;
  const index_t line = number / axis.length, target = axis.at(line, number % axis.length);
  const index_t position = index_t(sorted_records<SPAN>(axis, scratch)[number].position);
  values[target] = from[axis.at(line, position)];
  positions[target] = position;
}

// The key of an update whose index is out of range.
constexpr u64 NOWHERE = ~0ull;

struct Replace {};

// `order` holds the updates, sorted by their places. One thread applies all those of one element.
template <class Combine, int SPAN, class Stored>
DEVICE void scatter(Axis places, Axis order, const u64* scratch, const Stored* from, Stored* to) {
  launch_dependents();
  wait_for_inputs();
  const Axis updates = {places.outer, order.length, places.inner};
  const index_t number = thread_number();
  if (number >= updates.lines() * updates.length) return;
  const index_t line = number / updates.inner / updates.length * updates.inner + number % updates.inner;
  const Record* records = sorted_records<SPAN>(order, scratch);
  index_t rank = number / updates.inner % updates.length;
  const u64 key = records[rank].key;
  if (key == NOWHERE) return;
  Stored* target = to + places.at(line, index_t(key));
  if constexpr (is_same<Combine, Replace>) {
    const bool is_last = rank + 1 == order.length || records[rank + 1].key != key;
    if (is_last) *target = from[updates.at(line, index_t(records[rank].position))];
  } else if (rank == 0 || records[rank - 1].key != key) {
    Value<Stored> value = load_one(target);
    for (; rank < order.length && records[rank].key == key; ++rank)
      value = Combine()(value, load_one(from + updates.at(line, index_t(records[rank].position))));
    store_one(target, value);
  }
}
