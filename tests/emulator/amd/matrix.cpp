// AMD's 16 x 16 matrix instructions. A lane holds part of row (or column) `lane % 16` of A (or B),
// and part of that column of D; `lane / 16` is its group.

#include "machine/sync.h"
#include "numbers.h"

namespace emulator {
namespace {

struct AmdProduct {
  Element element;
  unsigned depth;
  // How many neighbours along the depth a group holds before the next group's turn. With a run of
  // the whole depth, all groups hold all of it.
  unsigned run;
};

const std::map<std::string, AmdProduct, std::less<>> AMD_PRODUCTS = {
    {"mfma_f32_16x16x16f16", {Element::F16, 16, 4}},
    {"mfma_f32_16x16x16bf16_1k", {Element::BF16, 16, 4}},
    {"mfma_f32_16x16x4f32", {Element::F32, 4, 1}},
    {"mfma_f32_16x16x8_xf32", {Element::TF32, 8, 2}},
    {"mfma_i32_16x16x16i8", {Element::S8, 16, 4}},
    {"mfma_i32_16x16x32_i8", {Element::S8, 32, 8}},
    {"mfma_f32_16x16x32_fp8_fp8", {Element::E4M3, 32, 8}},
    {"mfma_f32_16x16x32_f16", {Element::F16, 32, 8}},
    {"mfma_f32_16x16x32_bf16", {Element::BF16, 32, 8}},
    {"mfma_i32_16x16x64_i8", {Element::S8, 64, 16}},
    {"wmma_f32_16x16x16_f16_w32", {Element::F16, 16, 16}},
    {"wmma_f32_16x16x16_bf16_w32", {Element::BF16, 16, 16}},
    {"wmma_i32_16x16x16_iu8_w32", {Element::S8, 16, 16}},
    {"wmma_f32_16x16x16_f16_w32_gfx12", {Element::F16, 16, 4}},
    {"wmma_f32_16x16x16_bf16_w32_gfx12", {Element::BF16, 16, 4}},
    {"wmma_i32_16x16x16_iu8_w32_gfx12", {Element::S8, 16, 8}},
    {"wmma_f32_16x16x16_fp8_fp8_w32_gfx12", {Element::E4M3, 16, 8}},
};

struct LaneRegisters {
  const void *a, *b;
  void* d;
};

void multiply_on_wave(const char* name, LaneRegisters* const* lanes) {
  // Stands for a card whose instructions are not what its name promises, or for a compiler that
  // spoils only kernels of several waves.
  static const unsigned broken = setting("HIPWRIGHT_EMULATOR_BROKEN_CORES", 0);
  const bool swaps_groups = broken == 1 || (broken == 2 && place->block_size.x > gpu.wave_size);
  auto [element, depth, run] = AMD_PRODUCTS.find(name)->second;
  if (element == Element::E4M3 && gpu.architecture == "gfx942") element = Element::E4M3_FNUZ;
  const unsigned groups = gpu.wave_size / 16;
  const bool is_replicated = run == depth;
  const unsigned held = is_replicated ? depth : depth / groups;
  float left[64][16], right[64][16];
  for (unsigned lane = 0; lane < gpu.wave_size; ++lane) {
    FAULT_UNLESS(lanes[lane], "%s needs a whole wave", name);
    if (is_replicated && lane >= 16) {
      const size_t bytes = held * size_of(element);
      FAULT_UNLESS(!memcmp(lanes[lane]->a, lanes[lane - 16]->a, bytes) &&
                       !memcmp(lanes[lane]->b, lanes[lane - 16]->b, bytes),
                   "the halves of a wave give %s different operands", name);
      continue;
    }
    float a[16], b[16];
    decode(element, lanes[lane]->a, held, a);
    decode(element, lanes[lane]->b, held, b);
    for (unsigned i = 0; i < held; ++i) {
      const unsigned step = (i / run * groups + lane / 16) * run + i % run;
      left[step][lane % 16] = a[i];
      right[step][lane % 16] = b[i];
    }
  }

  float products[16][16] = {};
  for (unsigned row = 0; row < 16; ++row)
    for (unsigned step = 0; step < depth; ++step)
      for (unsigned column = 0; column < 16; ++column)
        products[row][column] += left[step][row] * right[step][column];

  for (unsigned lane = 0; lane < gpu.wave_size; ++lane) {
    const unsigned group = lane / 16 ^ swaps_groups, sums = 16 / groups;
    for (unsigned i = 0; i < sums; ++i) {
      const float product = products[is_replicated ? 2 * i + group : group * sums + i][lane % 16];
      if (element == Element::S8)
        static_cast<uint32_t*>(lanes[lane]->d)[i] += int32_t(product);
      else
        static_cast<float*>(lanes[lane]->d)[i] += product;
    }
  }
}

}  // namespace

void run_amd_matrix(const char* name, const void* a, const void* b, void* d) {
  LaneRegisters registers = {a, b, d};
  meet(group_of(gpu.wave_size), name, &registers, [name](void* const* lanes) {
    multiply_on_wave(name, reinterpret_cast<LaneRegisters* const*>(lanes));
  });
}

}  // namespace emulator
