// Long rows on Hopper, each shared by a cluster of `Shape::RANKS` blocks. Small blocks can then hold
// a row between them, and several take turns on a multiprocessor at loading, summing and storing.

template <class Body, class Shape> struct ClusterPeers {
  static constexpr int RANKS = Shape::RANKS, SLOTS = Shape::THREADS / Shape::PARTS;
  union alignas(16) Parcel {
    typename Body::Totals totals;
    u32 chunks[(sizeof(typename Body::Totals) + 15) / 16][4];
  };
  // Each pass has its own, so that no block waits for another to have read.
  struct Inbox {
    Parcel parcels[RANKS][SLOTS];
    u64 filled;
  };

  static DEVICE Inbox& inbox(int pass) {
    __shared__ Inbox inboxes[Body::PASSES];
    return inboxes[pass];
  }

  DEVICE ClusterPeers() {
    if (threadIdx.x == 0) {
      UNROLL for (int pass = 0; pass < Body::PASSES; ++pass) {
        barrier_init(shared_address(&inbox(pass).filled), 1);
        barrier_expect(shared_address(&inbox(pass).filled), sizeof(Inbox::parcels));
      }
      barrier_publish();
    }
    __syncthreads();
    cluster_arrive();
  }

  // Every block merges in the order of the ranks, and so gets the same bits.
  template <int PASS, class Reduction> DEVICE void merge(Reduction& own) {
    Inbox& box = inbox(PASS);
    Parcel parcel = {};
    own.template copy<PASS>(parcel.totals, own.totals);
    if (PASS == 0) cluster_wait();
    for (int to = own.part; to < RANKS; to += Shape::PARTS) FOR_LANES(sizeof(Parcel) / 16) {
      send_to(to, shared_address(box.parcels[blockIdx.x % RANKS][own.slot].chunks[lane]), shared_address(&box.filled), parcel.chunks[lane]);
    }
    barrier_wait(shared_address(&box.filled), 0);
    own.template copy<PASS>(own.totals, box.parcels[0][own.slot].totals);
    UNROLL for (int rank = 1; rank < RANKS; ++rank) own.template merge<PASS>(own.totals, box.parcels[rank][own.slot].totals);
  }
};

template <class Body, class Shape> DEVICE void reduce_in_cluster(const Params& p) {
  launch_dependents();
  const int rank = blockIdx.x % Shape::RANKS;
  Reduction<Body, Shape, ClusterPeers<Body, Shape>> reduction(p, blockIdx.x / Shape::RANKS, rank, Shape::RANKS, [] { wait_for_inputs(); });
  reduction.template accumulate_through<Body::PASSES - 1>();
  reduction.finish(rank == 0);
}
