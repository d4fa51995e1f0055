// A merge sort of each line that keeps only the first `count` of every run, so that a top-k costs
// little more than reading its input.
//
// `Order` is generated. It has `lines`, `length` and `count`, the `Key` type, `key(line, position)`,
// and `emit(line, rank, record)`, which takes the results.

// Keys that order as their values do. The two zeros are equal, and NaN has all bits set.
template <class Key, class Number> DEVICE Key sort_key(Number x) {
  constexpr Key TOP = Key(1) << (8 * sizeof(Key) - 1);
  if constexpr (is_float<Number>) {
    const Key bits = reinterpret<Key>(x);
    return x != x ? ~Key(0) : x == 0 ? TOP : bits & TOP ? ~bits : bits | TOP;
  } else return is_signed<Number> ? Key(x) ^ TOP : Key(x);
}

// No two records of a line are equal, so any way to sort them is stable.
template <class Key> struct alignas(sizeof(Key) + sizeof(index_t) == 8 ? 8 : 16) Record {
  Key key;
  uindex_t position;
  DEVICE bool operator<(const Record& other) const {
    if constexpr (sizeof(Record) == 8) return (u64(key) << 32 | position) < (u64(other.key) << 32 | other.position);
    else return key < other.key || (key == other.key && position < other.position);
  }
};

template <class Order> using RecordOf = Record<typename Order::Key>;

template <class Stored>
DEVICE void write_sorted(Axis input, Axis output, index_t line, index_t rank, index_t position, const Stored* from,
                         Stored* values, i64* positions) {
  values[output.at(line, rank)] = from[input.at(line, position)];
  positions[output.at(line, rank)] = position;
}

// Merges pass the runs back and forth between the two halves of the scratch buffer.
template <class Order> DEVICE RecordOf<Order>* runs_after(const Params& p, u64* scratch, int merges, index_t line) {
  return reinterpret_cast<RecordOf<Order>*>(scratch) + (i64(merges % 2) * Order::lines(p) + line) * Order::length(p);
}

// Places a record in the run of `size` positions from `start`, which may be the whole line.
template <class Order>
DEVICE void place(const Params& p, u64* scratch, int merges, index_t line, i64 size, index_t start, index_t rank,
                  const RecordOf<Order>& record) {
  if (rank >= Order::count(p)) return;
  if (size >= Order::length(p)) Order::emit(p, line, rank, record);
  else runs_after<Order>(p, scratch, merges, line)[start + rank] = record;
}

// A bitonic sort of each SPAN positions. A thread holds ITEMS neighbours, so most steps compare
// registers or shuffle, and few go through shared memory.
template <class Order, int THREADS, int ITEMS, int SPAN> DEVICE void sort_spans(const Params& p, u64* scratch) {
  launch_dependents();
  typedef RecordOf<Order> Entry;
  constexpr int PARTS = SPAN / ITEMS;
  const index_t length = Order::length(p), spans = ceil_div<index_t>(length, SPAN);
  const index_t span = index_t(blockIdx.x) * (THREADS / PARTS) + index_t(threadIdx.x / PARTS);
  const index_t line = span / spans, start = span % spans * SPAN;
  const int part = threadIdx.x % PARTS;
  const auto is_real = [&](int item) { return line < Order::lines(p) && start + part * ITEMS + item < length; };
  wait_for_inputs();

  Entry own[ITEMS];
  UNROLL for (int item = 0; item < ITEMS; ++item) {
    const index_t position = start + part * ITEMS + item;
    own[item] = {is_real(item) ? Order::key(p, line, position) : ~typename Order::Key(0), uindex_t(position)};
  }
  const auto order_items = [&](int distance, auto descends) {
    UNROLL for (int item = 0; item < ITEMS; ++item) if (!(item & distance)) {
      const Entry low = own[item], high = own[item + distance];
      if ((high < low) != descends(item)) own[item] = high, own[item + distance] = low;
    }
  };
  UNROLL for (int run = 2; run < ITEMS; run *= 2)
    UNROLL for (int distance = run / 2; distance > 0; distance /= 2) order_items(distance, [=](int item) { return (item & run) != 0; });
  // From here on, runs and distances count threads. The padding is last already, so a short line
  // needs only the first rounds.
  KEEP_LOOP for (int run = 1; run <= PARTS && run / 2 * ITEMS < length; run *= 2) {
    const bool descends = part & run;
    KEEP_LOOP for (int distance = run / 2; distance > 0; distance /= 2) {
      Entry others[ITEMS];
      if (PARTS > WARP && distance >= WARP) {
        __shared__ Entry tile[ITEMS][PARTS > WARP ? THREADS : 1];
        __syncthreads();
        UNROLL for (int item = 0; item < ITEMS; ++item) tile[item][threadIdx.x] = own[item];
        __syncthreads();
        UNROLL for (int item = 0; item < ITEMS; ++item) others[item] = tile[item][threadIdx.x ^ distance];
      } else UNROLL for (int item = 0; item < ITEMS; ++item)
        others[item] = {shuffle(own[item].key, distance), shuffle(own[item].position, distance)};
      const bool keeps_greater = bool(part & distance) != descends;
      UNROLL for (int item = 0; item < ITEMS; ++item)
        if ((others[item] < own[item]) != keeps_greater) own[item] = others[item];
    }
    UNROLL for (int distance = ITEMS / 2; distance > 0; distance /= 2) order_items(distance, [=](int) { return descends; });
  }
  UNROLL for (int item = 0; item < ITEMS; ++item)
    if (is_real(item)) place<Order>(p, scratch, 0, line, SPAN, start, part * ITEMS + item, own[item]);
}

// Joins each WAYS sorted runs of `size` positions: a record finds by bisection how many of each other
// run precede it. Those bisections advance together, so that their loads overlap.
template <class Order, int WAYS> DEVICE void merge_runs(const Params& p, u64* scratch, int merges, index_t size) {
  launch_dependents();
  wait_for_inputs();
  const index_t length = Order::length(p), kept = least(size, Order::count(p));
  const index_t threads = index_t(least<i64>(ceil_div<i64>(length, size) * kept, length));
  const index_t line = thread_number() / threads, run = thread_number() % threads / kept;
  index_t rank = thread_number() % threads % kept;
  if (line >= Order::lines(p) || run * size + rank >= length) return;
  const RecordOf<Order>* from = runs_after<Order>(p, scratch, merges, line);
  const RecordOf<Order> record = from[run * size + rank];

  index_t starts[WAYS - 1], sizes[WAYS - 1], before[WAYS - 1] = {}, step = 1;
  UNROLL for (int way = 0; way < WAYS - 1; ++way) {
    const i64 start = i64(run ^ (way + 1)) * size;
    starts[way] = start < length ? index_t(start) : 0;
    sizes[way] = start < length ? least(kept, length - starts[way]) : 0;
  }
  while (step <= kept / 2) step *= 2;
  for (; step > 0; step /= 2) {
    RecordOf<Order> probes[WAYS - 1];
    UNROLL for (int way = 0; way < WAYS - 1; ++way)
      probes[way] = from[starts[way] + (before[way] + step <= sizes[way] ? before[way] + step - 1 : 0)];
    UNROLL for (int way = 0; way < WAYS - 1; ++way)
      if (before[way] + step <= sizes[way] && probes[way] < record) before[way] += step;
  }
  UNROLL for (int way = 0; way < WAYS - 1; ++way) rank += before[way];
  place<Order>(p, scratch, merges + 1, line, i64(size) * WAYS, (run & -WAYS) * size, rank, record);
}
