// Hopper's assembly: barriers in shared memory, the copy engine, clusters and warpgroup matrix
// instructions. Shared memory is named by 32-bit addresses.

constexpr int WARPGROUP = 128;
// Matrices lie in shared memory as rows of 128 bytes. Chunk c of 16 bytes in row r is at place
// c ^ (r % 8), so a matrix starts at a multiple of 1024 bytes.
constexpr int ROW_BYTES = 128;

DEVICE u32 swizzled(u32 row, u32 chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// Describes a swizzled matrix to `multiply`. Adding `bytes / 16` moves it by `bytes`.
// `next_panel` is the distance between 64-column panels of a transposed operand.
// Rows of only 64 bytes have a swizzle of their own.
template <int ROW = ROW_BYTES> DEVICE u64 matrix_descriptor(u32 address, u32 next_panel = 16) {
  constexpr u64 EIGHT_ROWS = 8 * ROW, SWIZZLE = ROW == ROW_BYTES ? 1 : 2;
  return (address & 0x3ffff) >> 4 | u64(next_panel >> 4) << 16 | (EIGHT_ROWS >> 4) << 32 | SWIZZLE << 62;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// ---- Barriers. A phase ends once all arrivals and all expected bytes are in.

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Shows new barriers to the copy engine and the cluster. A block or cluster barrier must follow.
DEVICE void barrier_publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the same barrier in block `rank` of the cluster.
DEVICE void barrier_arrive_at(u32 barrier, u32 rank) {
  asm volatile("{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier), "r"(rank) : "memory");
}

// Arrives, and makes the phase wait for `bytes` more bytes.
DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "@!done bra again;}" ::"r"(barrier), "r"(parity) : "memory");
}

// A slot of a ring of stages, and the parity of the lap.
template <int STAGES> struct RingPlace {
  u32 slot = 0, lap = 0;

  DEVICE void advance() {
    if (++slot == STAGES) slot = 0, lap ^= 1;
  }
  DEVICE void advance(u32 steps) {
    if (steps > 0) slot += steps, lap ^= slot / STAGES % 2, slot %= STAGES;
  }
};

// Hardware barrier `name`, from 1 to 15, among `threads` threads: `named_arrive` does not wait.
DEVICE void named_sync(u32 name, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
DEVICE void named_arrive(u32 name, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

// ---- Clusters.

// Every thread of the cluster that has not exited arrives, then waits. Memory is not ordered.
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Writes 16 bytes to the shared memory of block `rank`, and counts them at its `barrier`.
DEVICE void send_to(u32 rank, u32 address, u32 barrier, const u32 (&words)[4]) {
  asm volatile("{.reg .b32 to, counted; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 counted, %2, %0;"
               "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [counted];}"
               ::"r"(rank), "r"(address), "r"(barrier), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}

// ---- Copies. Coordinates are in elements, innermost first.

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

DEVICE void load_tile(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z) : "memory");
}

DEVICE void load_tile(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
}

// Loads to the same address, counted at the same barrier, in each block of the cluster in `mask`.
DEVICE void multicast_tile(u16 mask, u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4, %5}], [%2], %6;"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(mask) : "memory");
}

// A policy for data that is read once, and so should be the first to leave the L2 cache.
DEVICE u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

DEVICE void prefetch_bytes(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// Brings a tile into the L2 cache.
DEVICE void prefetch_tile(const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x), "r"(y), "r"(z) : "memory");
}

// Starts to copy 16 bytes, or zeros without reading `from`. `KEEP` leaves them in the L1 cache.
template <bool KEEP> DEVICE void copy_chunk(u32 to, const void* from, bool present) {
  const u32 bytes = present ? 16 : 0;
  if constexpr (KEEP) asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

// Arrives at a barrier once this thread's `copy_chunk`s so far have landed.
DEVICE void barrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Shows ordinary writes to shared memory to the matrix cores and the copy engine.
DEVICE void fence_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Loads four matrices of 8 rows of 16 bytes. Lane l names row l % 8 of matrix l / 8, and receives
// word l % 4 of row l / 4 of each.
DEVICE void load_fragments(u32 (&words)[4], u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row_address) : "memory");
}

// A warp's product. One step of 32 bytes' depth: `a[2 c + h]` and `b[c]` hold word `4 c + l % 4` of their row and column.
template <class Element> DEVICE void multiply_warp(f32* sums, const u32 (&a)[4], const u32 (&b)[2]) {
#define MMA(form) \
  asm("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (is_same<Element, f16>) MMA("m16n8k16.row.col.f32.f16.f16.f32");
  else if constexpr (is_same<Element, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  else MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

// ---- Warpgroups.

// Each thread of a warpgroup gives up registers, or waits to take more.
template <int COUNT> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

DEVICE void sync_warp() { __syncwarp(); }

// The warp's position in its block, in a form that the compiler knows to be the same in all lanes.
DEVICE int uniform_warp() { return __shfl_sync(0xffffffffu, int(threadIdx.x / WARP), 0); }

// What another lane of the warp holds in a struct of `Pack`s. All lanes must call it.
template <class Packs> DEVICE Packs from_lane(Packs packs, int source) {
  UNROLL for (int i = 0; i < sizeof(Packs) / 4; ++i) {
    u32& word = reinterpret_cast<u32*>(&packs)[i];
    word = __shfl_sync(0xffffffffu, word, source);
  }
  return packs;
}

// True in one lane of the warp, all of which must call it. The compiler then knows that the lane is
// alone, and issues its copies without a loop over lanes.
DEVICE bool elect() {
  u32 elected;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
  return elected != 0;
}

// Comes before a batch of `multiply`s, and after every barrier wait, or ptxas serialises them.
DEVICE void multiply_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void multiply_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Waits until at most `PENDING` committed batches are unfinished.
template <int PENDING> DEVICE void multiply_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of these registers across `multiply_begin` or `multiply_wait`.
template <int COUNT> DEVICE void pin(f32 (&values)[COUNT]) {
  FOR_LANES(COUNT) asm volatile("" : "+f"(values[lane])::"memory");
}
template <class Word, int COUNT> DEVICE void pin(Word (&words)[COUNT]) {
  FOR_LANES(COUNT) asm volatile("" : "+r"(words[lane])::"memory");
}

// Ends a stretch of code that the assembler schedules as one. Within a stretch it leaves all stores
// to the end. This is a loop that never repeats, since grids have one dimension; each needs a
// `number` of its own, above one.
DEVICE void end_stretch(u32 number) {
  asm volatile("{.reg .pred never; again: setp.eq.u32 never, %0, %1; @never nanosleep.u32 0; @never bra again;}"
               ::"r"(gridDim.y), "r"(number) : "memory");
}

// An instruction has to spell out its registers. For each width: its sums' places in the text, their
// operands, and the numbers of the operands that follow them.
#define SUM(i) "+f"(sums[i])
#define EIGHT_SUMS(i) SUM(i), SUM(i + 1), SUM(i + 2), SUM(i + 3), SUM(i + 4), SUM(i + 5), SUM(i + 6), SUM(i + 7)
#define PLACES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define PLACES_32 PLACES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define PLACES_48 PLACES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define PLACES_64 PLACES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define PLACES_80 PLACES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define PLACES_96 PLACES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define PLACES_112 PLACES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define PLACES_128 PLACES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define PLACES_144 PLACES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define PLACES_160 PLACES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define PLACES_176 PLACES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define PLACES_192 PLACES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define PLACES_208 PLACES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define PLACES_224 PLACES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define PLACES_240 PLACES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define PLACES_256 PLACES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_16 EIGHT_SUMS(0)
#define SUMS_32 SUMS_16, EIGHT_SUMS(8)
#define SUMS_48 SUMS_32, EIGHT_SUMS(16)
#define SUMS_64 SUMS_48, EIGHT_SUMS(24)
#define SUMS_80 SUMS_64, EIGHT_SUMS(32)
#define SUMS_96 SUMS_80, EIGHT_SUMS(40)
#define SUMS_112 SUMS_96, EIGHT_SUMS(48)
#define SUMS_128 SUMS_112, EIGHT_SUMS(56)
#define SUMS_144 SUMS_128, EIGHT_SUMS(64)
#define SUMS_160 SUMS_144, EIGHT_SUMS(72)
#define SUMS_176 SUMS_160, EIGHT_SUMS(80)
#define SUMS_192 SUMS_176, EIGHT_SUMS(88)
#define SUMS_208 SUMS_192, EIGHT_SUMS(96)
#define SUMS_224 SUMS_208, EIGHT_SUMS(104)
#define SUMS_240 SUMS_224, EIGHT_SUMS(112)
#define SUMS_256 SUMS_240, EIGHT_SUMS(120)
#define EACH_WIDTH(FORM, shape, tail) \
  FORM(16, shape, tail, 8, 9, 10, 11, 12, 13, 14) \
  FORM(32, shape, tail, 16, 17, 18, 19, 20, 21, 22) \
  FORM(48, shape, tail, 24, 25, 26, 27, 28, 29, 30) \
  FORM(64, shape, tail, 32, 33, 34, 35, 36, 37, 38) \
  FORM(80, shape, tail, 40, 41, 42, 43, 44, 45, 46) \
  FORM(96, shape, tail, 48, 49, 50, 51, 52, 53, 54) \
  FORM(112, shape, tail, 56, 57, 58, 59, 60, 61, 62) \
  FORM(128, shape, tail, 64, 65, 66, 67, 68, 69, 70) \
  FORM(144, shape, tail, 72, 73, 74, 75, 76, 77, 78) \
  FORM(160, shape, tail, 80, 81, 82, 83, 84, 85, 86) \
  FORM(176, shape, tail, 88, 89, 90, 91, 92, 93, 94) \
  FORM(192, shape, tail, 96, 97, 98, 99, 100, 101, 102) \
  FORM(208, shape, tail, 104, 105, 106, 107, 108, 109, 110) \
  FORM(224, shape, tail, 112, 113, 114, 115, 116, 117, 118) \
  FORM(240, shape, tail, 120, 121, 122, 123, 124, 125, 126) \
  FORM(256, shape, tail, 128, 129, 130, 131, 132, 133, 134)

#define FROM_SHARED(n, shape, tail, A, B, ADD, TRANSPOSE, TRANSPOSE_A, ...) if constexpr (N == n) asm volatile( \
  "{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #n shape \
  " {" PLACES_##n "}, %" #A ", %" #B ", add, 1, 1, %" #TRANSPOSE_A ", %" #TRANSPOSE ";}" \
  : SUMS_##n : "l"(a), "l"(b), "r"(int(add)), "n"(int(TRANSPOSED)), "n"(int(A_TRANSPOSED)));
#define FROM_REGISTERS(n, shape, tail, A0, A1, A2, A3, B, ADD, TRANSPOSE) if constexpr (N == n) asm volatile( \
  "{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #n shape \
  " {" PLACES_##n "}, {%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", add, 1, 1" tail(TRANSPOSE) ";}" \
  : SUMS_##n : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(TRANSPOSED)));
#define WITH_TRANSPOSE(number) ", %" #number
#define WITHOUT_TRANSPOSE(number)

// In hopper_bytes.hip.
template <int N> DEVICE void multiply_tf32(f32 (&sums)[N / 2], u64 a, u64 b, bool add);
template <int N> DEVICE void multiply_bytes(f32 (&sums)[N / 2], u64 a, u64 b, bool add);
template <int N> DEVICE void multiply_bytes(i32 (&sums)[N / 2], u64 a, u64 b, bool add);

// Starts `sums = a * b + (add ? sums : 0)` for 64 rows, N columns and 32 bytes of depth.
// Rows of `b` in shared memory are its columns, or with `TRANSPOSED` its steps of depth; `a` likewise.
// Lane l of warp w holds in sums[4 j + 2 h + e] row 16 w + 8 h + l / 4, column 8 j + 2 (l % 4) + e.
template <class Element, int N, bool TRANSPOSED = false, bool A_TRANSPOSED = false, class Sum>
DEVICE void multiply(Sum (&sums)[N / 2], u64 a, u64 b, bool add) {
  if constexpr (sizeof(Element) == 1) multiply_bytes<N>(sums, a, b, add);
  else if constexpr (is_same<Element, tf32>) multiply_tf32<N>(sums, a, b, add);
  else if constexpr (is_same<Element, f16>) { EACH_WIDTH(FROM_SHARED, "k16.f32.f16.f16", WITH_TRANSPOSE) }
  else { EACH_WIDTH(FROM_SHARED, "k16.f32.bf16.bf16", WITH_TRANSPOSE) }
}

// The same with `a` in registers: a[2 c + h] is word 4 c + l % 4 of row 16 w + 8 h + l / 4.
template <class Element, int N, bool TRANSPOSED = false>
DEVICE void multiply(f32 (&sums)[N / 2], const u32 (&a)[4], u64 b, bool add) {
  if constexpr (is_same<Element, f16>) { EACH_WIDTH(FROM_REGISTERS, "k16.f32.f16.f16", WITH_TRANSPOSE) }
  else if constexpr (is_same<Element, bf16>) { EACH_WIDTH(FROM_REGISTERS, "k16.f32.bf16.bf16", WITH_TRANSPOSE) }
  else { EACH_WIDTH(FROM_REGISTERS, "k8.f32.tf32.tf32", WITHOUT_TRANSPOSE) }
}

// Splits an f32 for products of f32 accuracy on the matrix cores. With x = head + tail,
//   x * y = head(x) * head(y) + tail(x) * y + x * tail(y),
// where the first product is exact in tf32, and the other two are so small that bf16 serves. Both
// types have the range of f32. The two bf16 factors share a word, so one instruction does both.
struct SplitFloat {
  u32 head, corrections;
};

// For a value that is known to be far from overflow.
template <bool LEFT> DEVICE SplitFloat split_ordinary(f32 x) {
  const u32 head = (reinterpret<u32>(x) + 0x1000) & 0xffffe000;
  const f32 tail = x - reinterpret<f32>(head);
  return {head, LEFT ? pack_bf16(tail, x) : pack_bf16(x, tail)};
}

template <bool LEFT> DEVICE SplitFloat split_float(f32 x) {
  const SplitFloat split = split_ordinary<LEFT>(x);
  // Corrections would turn an infinity into NaN, and so would a value that rounds up to one.
  const bool is_ordinary = fabsf(x) < 0x1.fep127f;
  return {is_ordinary ? split.head : reinterpret<u32>(x + 0.0f), is_ordinary ? split.corrections : 0};
}

// The corrections in bf16 err by about 7e-7, as a long sum in f32 does. A short sum is better than
// that, so it takes its tails in tf32, and both cross products with the other side's head.
template <bool LEFT> DEVICE SplitFloat split_finely(f32 x) {
  if constexpr (LEFT) {
    const u32 head = split_float<true>(x).head;
    return {head, fabsf(x) < 0x1.fep127f ? reinterpret<u32>(x - reinterpret<f32>(head)) : 0};
  }
  // An infinity on the left meets both parts, so they have the value's sign and neither is zero.
  // One on the right goes in the tail, where it meets only the left's head.
  const u32 bits = reinterpret<u32>(x), head = bits & 0xffffe000, least_normal = (bits & 0x80000000) | 0x00800000;
  const f32 tail = fmaf(x, 0x1p-60f, x - reinterpret<f32>(head));
  if (tail != tail) return {least_normal, reinterpret<u32>(x + 0.0f)};
  return {head, split_ordinary<false>(tail).head};
}

template <bool LEFT, bool FINELY> DEVICE SplitFloat split_operand(f32 x) { return FINELY ? split_finely<LEFT>(x) : split_float<LEFT>(x); }

// Splits a chunk of the right operand.
template <bool FINELY> DEVICE void store_planes(f32* head_plane, f32* correction_plane, const f32 (&values)[4]) {
  f32 heads[4], corrections[4];
  FOR_LANES(4) {
    const SplitFloat parts = split_operand<false, FINELY>(values[lane]);
    heads[lane] = reinterpret<f32>(parts.head), corrections[lane] = reinterpret<f32>(parts.corrections);
  }
  store<4>(head_plane, pack<f32>(heads));
  store<4>(correction_plane, pack<f32>(corrections));
}
