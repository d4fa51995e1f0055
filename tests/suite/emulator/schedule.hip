// Reports the addresses and the numbering that kernels/cores.hip gives. It follows that file.

// The chunk of shared memory that each lane reads for a panel's first rows.
template <int CHUNKS> DEVICE u32 chunk_read() {
  __shared__ Panel<16, CHUNKS> panel;
  Chunk* read = nullptr;
  Core<f16>::load_rows([&](u32 line, u32 chunk) { return read = panel.at(line, chunk); });
  return read - panel.chunks[0];
}

extern "C" __global__ void banks(u32* words) {
  words[threadIdx.x] = chunk_read<4>();
  words[64 + threadIdx.x] = chunk_read<8>();
  words[128 + threadIdx.x] = chunk_read<16>();
}

// The first two words give the tiles down and across; each block writes its own after them.
extern "C" __global__ void tiles(u32* words) {
  const TilePlace place = place_of_block<8>(words[0], words[1]);
  words[2 + blockIdx.x] = (place.batch * words[0] + place.down) * words[1] + place.across;
}
