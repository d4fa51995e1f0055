// Scatters, in which the updates of one place take effect in their order.
//
// `Places::of(update)` is generated: the place of an update on the middle axis of `places`. A thread
// moves LANES neighbours on the inner axis.

// The place of an update whose index is out of range.
constexpr uindex_t NOWHERE = ~uindex_t(0);

struct Replace {};

// Where a thread's lanes lie among the updates.
template <int LANES> struct Update {
  Axis axis;
  index_t number = thread_number() * LANES;
  index_t line = number / axis.inner / axis.length * axis.inner + number % axis.inner;
  index_t position = number / axis.inner % axis.length;
  DEVICE bool is_real() const { return number < axis.lines() * axis.length; }
};

// Finds the last update of each place that has one. One block can clear and claim in one launch.
template <class Places, bool CLEARS, bool CLAIMS> DEVICE void claim_places(const Params& p, index_t count, uindex_t* claims) {
  launch_dependents();
  wait_for_inputs();
  const uindex_t place = thread_number() < count ? Places::of(p, thread_number()) : NOWHERE;
  if (CLEARS && place != NOWHERE) claims[place] = 0;
  if constexpr (CLEARS && CLAIMS) __syncthreads();
  if (CLAIMS && place != NOWHERE) atomicMax(claims + place, uindex_t(thread_number()));
}

template <class Places, int LANES, class Stored>
DEVICE void scatter_claimed(const Params& p, Axis places, index_t count, const uindex_t* claims, const Stored* from, Stored* to) {
  launch_dependents();
  wait_for_inputs();
  const Update<LANES> update = {{places.outer, count, places.inner}};
  if (!update.is_real()) return;
  const Pack<Stored, LANES> values = load<LANES, LANES>(from + update.number);
  const uindex_t place = Places::of(p, update.position);
  if (place != NOWHERE && claims[place] == uindex_t(update.position)) store<LANES>(to + places.at(update.line, place), values);
}

// `sorted` has the updates in the order of their places. One thread combines all those of a place.
template <class Combine, int LANES, class Stored>
DEVICE void scatter_sorted(Axis places, index_t count, const u64* sorted, const Stored* from, Stored* to) {
  launch_dependents();
  wait_for_inputs();
  const Update<LANES> update = {{places.outer, count, places.inner}};
  if (!update.is_real()) return;
  const auto* records = reinterpret_cast<const Record<uindex_t>*>(sorted);
  const uindex_t place = records[update.position].key;
  if (place == NOWHERE || (update.position > 0 && records[update.position - 1].key == place)) return;
  Stored* target = to + places.at(update.line, place);
  const Pack<Stored, LANES> old = load<LANES, LANES>(target);
  Value<Stored> totals[LANES];
  FOR_LANES(LANES) totals[lane] = old[lane];
  for (index_t rank = update.position; rank < count && records[rank].key == place; ++rank) {
    const Pack<Stored, LANES> next = load<LANES, LANES>(from + update.axis.at(update.line, records[rank].position));
    FOR_LANES(LANES) totals[lane] = Combine()(totals[lane], next[lane]);
  }
  store<LANES>(target, pack<Stored>(totals));
}

// A block scatters `count` updates into its own line of PLACES, in shared memory.
template <class Combine, int THREADS, int PLACES, class Stored, class Index>
DEVICE void scatter_line(index_t count, const Stored* data, const Stored* updates, const Index* indices, Stored* to,
                         const Fault& fault) {
  launch_dependents();
  __shared__ int claims[PLACES];
  const index_t line = blockIdx.x;
  data += line * PLACES, to += line * PLACES, updates += line * count, indices += line * count;
  for (int i = threadIdx.x; i < PLACES; i += THREADS) claims[i] = -1;
  wait_for_inputs();
  index_t place;
  if constexpr (is_same<Combine, Replace>) {
    __syncthreads();
    for (int update = threadIdx.x; update < count; update += THREADS)
      if (resolve(indices[update], PLACES, place, fault)) atomicMax(claims + place, update);
    __syncthreads();
    for (int i = threadIdx.x; i < PLACES; i += THREADS) to[i] = *(claims[i] < 0 ? data + i : updates + claims[i]);
  } else {
    __shared__ Value<Stored> totals[PLACES];
    __shared__ int last_busy_turn;
    for (int i = threadIdx.x; i < PLACES; i += THREADS) totals[i] = load_one(data + i);
    if (threadIdx.x == 0) last_busy_turn = 0;
    __syncthreads();
    // In each turn, the earliest waiting update of each place is applied.
    int turn = 0;
    const int priority = THREADS - threadIdx.x;
    for (index_t update = threadIdx.x; update - index_t(threadIdx.x) < count; update += THREADS) {
      const Value<Stored> value = load_one(updates + least(update, count - 1));
      bool waits = update < count && resolve(indices[update], PLACES, place, fault);
      do {
        const int claim = ++turn * THREADS + priority;
        if (waits) atomicMax(claims + place, claim);
        __syncthreads();
        if (waits && claims[place] == claim) totals[place] = Combine()(totals[place], value), waits = false;
        if (waits) last_busy_turn = turn;
        __syncthreads();
      } while (last_busy_turn == turn);
    }
    for (int i = threadIdx.x; i < PLACES; i += THREADS) store_one(to + i, totals[i]);
  }
}
