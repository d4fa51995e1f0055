// Matrix loads and products. In every fragment, lane l belongs to row group l / 4 and holds the
// (l % 4)th word of a run of four.

#include <optional>

#include "machine/shared.h"
#include "machine/sync.h"
#include "numbers.h"
#include "ptx/instruction.h"
#include "ptx/tensor_map.h"

namespace emulator::ptx {
namespace {

constexpr unsigned WARP = 32, WARPGROUP = 128;

// A step that `count` threads take together, with all their frames at hand.
template <class Work> Step collective_step(const Instruction& in, unsigned count, Work work) {
  const Collective checked_work = [=, &in](void* const* contributions) {
    FAULT_UNLESS(!std::count(contributions, contributions + count, nullptr),
                 "`%s` needs %u threads", in.opcode.c_str(), count);
    work(reinterpret_cast<Frame* const*>(contributions));
  };
  return [=, &in](Frame& f) { meet(group_of(count), in.opcode.c_str(), &f, checked_work); };
}

// Lane 8 m + r names row r of matrix m, whose rows have eight 16-bit elements.
Step fragment_step(const Instruction& in) {
  if (!in.has("m8n8") || !in.in_shared()) return nullptr;
  const bool loads = in.is("ldmatrix"), transposes = in.has("trans");
  return collective_step(
      in, WARP, [=, &words = in[!loads].parts, &address = in[loads]](Frame* const* lanes) {
        for (unsigned matrix = 0; matrix < words.size(); ++matrix) {
          uint16_t* rows[8];
          for (unsigned row = 0; row < 8; ++row) {
            rows[row] = reinterpret_cast<uint16_t*>(
                shared_bytes(address.address(*lanes[8 * matrix + row]), 16, 16));
          }
          for (unsigned lane = 0; lane < WARP; ++lane) {
            const unsigned row = lane / 4, column = lane % 4 * 2;
            uint16_t& low = transposes ? rows[column][row] : rows[row][column];
            uint16_t& high = transposes ? rows[column + 1][row] : rows[row][column + 1];
            if (loads) {
              words[matrix].set(*lanes[lane], low | Word(high) << 16);
            } else {
              low = words[matrix].get(*lanes[lane]);
              high = words[matrix].get(*lanes[lane]) >> 16;
            }
          }
        }
      });
}

// The shape and types in an opcode: `...m16n8k16...f32.f16.f16`.
struct Product {
  unsigned m, n, k;
  bool is_integer;
  Element a, b;

  static std::optional<Product> of(const Instruction& in) {
    static const std::map<std::string, Element> ELEMENTS = {{"f16", Element::F16},
                                                            {"bf16", Element::BF16},
                                                            {"tf32", Element::TF32},
                                                            {"e4m3", Element::E4M3},
                                                            {"s8", Element::S8},
                                                            {"u8", Element::U8}};
    Product product = {};
    for (size_t i = 0; i + 2 < in.modifiers.size(); ++i) {
      const std::string& word = in.modifiers[i];
      sscanf(word.c_str(), "m%un%uk%u", &product.m, &product.n, &product.k);
      if (word != "f32" && word != "s32") continue;
      const auto a = ELEMENTS.find(in.modifiers[i + 1]), b = ELEMENTS.find(in.modifiers[i + 2]);
      if (a == ELEMENTS.end() || b == ELEMENTS.end() || product.m % 16 != 0) break;
      return Product{product.m, product.n, product.k, word == "s32", a->second, b->second};
    }
    return std::nullopt;
  }

  // Rows of A from registers: word 2 c + h is in row group + 8 h, in the c-th run of four words.
  void read_a(const Argument& words, Frame* const* threads, unsigned count, float* rows) const {
    const unsigned per_word = 4 / size_of(a);
    for (unsigned thread = 0; thread < count; ++thread) {
      for (unsigned i = 0; i < words.parts.size(); ++i) {
        const Word word = words.parts[i].get(*threads[thread]);
        decode(a, &word, per_word,
               rows + row_of(thread, i % 2) * k + (i / 2 * 4 + thread % 4) * per_word);
      }
    }
  }

  static unsigned row_of(unsigned thread, unsigned half) {
    return thread / WARP * 16 + half * 8 + thread % WARP / 4;
  }

  // Where a thread's `index`-th sum lies in the m x n result.
  unsigned place_of_sum(unsigned thread, unsigned index) const {
    return row_of(thread, index / 2 % 2) * n + index / 4 * 8 + thread % 4 * 2 + index % 2;
  }

  // `left` is m x k and `right` k x n.
  void multiply(const float* left, const float* right, float* __restrict products) const {
    using Run [[gnu::vector_size(32), gnu::aligned(4)]] = float;
    for (unsigned row = 0; row < m; row += 4) {
      for (unsigned column = 0; column < n; column += 8) {
        Run sums[4] = {};
        for (unsigned step = 0; step < k; ++step) {
#pragma GCC unroll 4
          for (unsigned i = 0; i < 4; ++i)
            sums[i] += left[(row + i) * k + step] *
                       *reinterpret_cast<const Run*>(right + step * n + column);
        }
        for (unsigned i = 0; i < 4; ++i)
          *reinterpret_cast<Run*>(products + (row + i) * n + column) = sums[i];
      }
    }
  }

  // NVIDIA's matrix cores round their running sums toward zero.
  uint32_t accumulate(uint32_t sum, float product) const {
    if (is_integer) return sum + int32_t(product);
    const double exact = double(float_of(sum)) + product;
    return bits_of(std::bit_cast<double>(std::bit_cast<Word>(exact) >> 29 << 29));
  }
};

// mma d, a, b, c. Word i of B is in column `group`, in the i-th run of four words of depth.
Step warp_product_step(const Instruction& in, const Product p) {
  return collective_step(in, WARP, [=, &in](Frame* const* lanes) {
    float left[16 * 32], right[32 * 8], products[16 * 8], run[4];
    p.read_a(in[1], lanes, WARP, left);
    const unsigned per_word = 4 / size_of(p.b);
    for (unsigned lane = 0; lane < WARP; ++lane) {
      for (unsigned i = 0; i < in[2].parts.size(); ++i) {
        const Word word = in[2].parts[i].get(*lanes[lane]);
        decode(p.b, &word, per_word, run);
        for (unsigned e = 0; e < per_word; ++e)
          right[((i * 4 + lane % 4) * per_word + e) * p.n + lane / 4] = run[e];
      }
    }
    p.multiply(left, right, products);
    for (unsigned lane = 0; lane < WARP; ++lane) {
      for (unsigned i = 0; i < 4; ++i) {
        in[0].parts[i].set(*lanes[lane], p.accumulate(in[3].parts[i].get(*lanes[lane]),
                                                      products[p.place_of_sum(lane, i)]));
      }
    }
  });
}

// The same for doubles, four deep: a lane holds one of each eight rows of A, and one of B.
Step double_product_step(const Instruction& in) {
  return collective_step(in, WARP, [&in](Frame* const* lanes) {
    const auto number = [&](unsigned argument, unsigned index, unsigned lane) {
      return std::bit_cast<double>(in[argument].parts[index].get(*lanes[lane]));
    };
    for (unsigned lane = 0; lane < WARP; ++lane) {
      for (unsigned i = 0; i < in[0].parts.size(); ++i) {
        const unsigned row = lane / 4, column = lane % 4 * 2 + i % 2;
        double sum = number(3, i, lane);
        for (unsigned step = 0; step < 4; ++step)
          sum += number(1, i / 2, 4 * row + step) * number(2, 0, 4 * column + step);
        in[0].parts[i].set(*lanes[lane], std::bit_cast<Word>(sum));
      }
    }
  });
}

// An operand of `wgmma` in shared memory: `extent` rows or columns, each with 32 bytes of depth.
class SharedOperand {
 public:
  SharedOperand() = default;

  // The canonical layouts of the PTX document's "Shared Memory Matrix Layout".
  SharedOperand(Word descriptor, unsigned extent, bool transposed)
      : extent(extent), transposed(transposed) {
    const auto field = [&](unsigned shift) { return unsigned(descriptor >> shift & 0x3fff) << 4; };
    const unsigned start = field(0), leading = field(16), stride = field(32);
    const unsigned span = descriptor >> 62 ? 256 >> (descriptor >> 62) : 0, pitch = span ?: 16,
                   per_span = pitch / 16;
    FAULT_UNLESS((descriptor >> 49 & 7) == 0,
                 "the emulator has no model of a descriptor's base offset");
    for (unsigned chunk = 0; chunk < 2 * extent; ++chunk) {
      unsigned offset;
      if (transposed) {
        // Eight neighbours along the extent, at one of 16 steps of depth.
        const unsigned step = chunk / (extent / 8), along = chunk % (extent / 8);
        const auto [next_span, next_steps] =
            span ? std::pair(leading, stride) : std::pair(stride, leading);
        offset = along / per_span * next_span + along % per_span * 16 + step / 8 * next_steps +
                 step % 8 * pitch;
      } else {
        const unsigned row = chunk / 2;
        offset = row / 8 * stride + row % 8 * pitch + chunk % 2 * (span ? 16 : leading);
      }
      Byte* base = self->block->shared.get();
      sources.push_back(
          shared_bytes(*self->block, swizzled(base + start + offset, span) - base, 16, 16));
      contents.insert(contents.end(), sources.back(), sources.back() + 16);
    }
  }

  bool is_unchanged() const {
    for (size_t chunk = 0; chunk < sources.size(); ++chunk)
      if (memcmp(sources[chunk], &contents[16 * chunk], 16) != 0) return false;
    return true;
  }

  // As depth x extent if `depth_first`, else as extent x depth.
  std::vector<float> values(Element type, bool depth_first) const {
    std::vector<float> stored(contents.size() / size_of(type));
    decode(type, contents.data(), stored.size(), stored.data());
    if (depth_first == transposed) return stored;
    const size_t depth = stored.size() / extent, rows = transposed ? depth : extent,
                 columns = stored.size() / rows;
    std::vector<float> turned(stored.size());
    for (size_t row = 0; row < rows; ++row)
      for (size_t column = 0; column < columns; ++column)
        turned[column * rows + row] = stored[row * columns + column];
    return turned;
  }

 private:
  unsigned extent;
  bool transposed;
  std::vector<const Byte*> sources;
  std::vector<Byte> contents;
};

AsyncQueue& products_in_flight() {
  return queue_in(self->block->matrix_products[self->index / WARPGROUP]);
}

// wgmma d, a, b, scale-d, [scale-a, scale-b, [[transpose-a,] transpose-b]]. The sums change only
// when the product is waited for, and its operands in shared memory must not change until then.
Step warpgroup_product_step(const Instruction& in, const Product p) {
  for (const Register& sum : in[0].parts)
    if (sum.kind != Register::OUTPUT) return nullptr;
  return collective_step(in, WARPGROUP, [=, &in](Frame* const* threads) {
    const auto uniform = [&](size_t index) {
      const Word value = in[index].get(*threads[0]);
      for (unsigned thread = 1; thread < WARPGROUP; ++thread) {
        FAULT_UNLESS(in[index].get(*threads[thread]) == value,
                     "argument %zu of a wgmma differs between threads", index);
      }
      return value;
    };
    const size_t count = in.arguments.size();
    const bool a_is_shared = in[1].parts.size() == 1, adds = uniform(3);
    const float sign = count > 4 ? int(uniform(4)) * int(uniform(5)) : 1;
    SharedOperand a, b(uniform(2), p.n, count > 6 && uniform(count - 1));
    if (a_is_shared) a = SharedOperand(uniform(1), p.m, count > 7 && uniform(6));
    std::vector<float> left = a_is_shared ? a.values(p.a, false) : std::vector<float>(p.m * p.k);
    if (!a_is_shared) p.read_a(in[1], threads, WARPGROUP, left.data());
    std::vector<uint32_t*> sums(p.m * p.n);
    for (unsigned thread = 0; thread < WARPGROUP; ++thread) {
      for (unsigned i = 0; i < p.n / 2; ++i) {
        sums[p.place_of_sum(thread, i)] =
            reinterpret_cast<uint32_t*>(threads[thread]->operands[in[0].parts[i].number]);
      }
    }
    products_in_flight().push(
        [=, a = std::move(a), b = std::move(b), left = std::move(left), sums = std::move(sums)] {
          FAULT_UNLESS(a.is_unchanged() && b.is_unchanged(),
                       "shared memory changed while a wgmma was reading it");
          std::vector<float> products(sums.size());
          p.multiply(left.data(), b.values(p.b, true).data(), products.data());
          for (size_t i = 0; i < sums.size(); ++i)
            *sums[i] = p.accumulate(adds ? *sums[i] : 0, sign * products[i]);
        });
  });
}

}  // namespace

Step matrix_step(const Instruction& in) {
  if (in.is("ldmatrix") || in.is("stmatrix")) return fragment_step(in);
  if (in.is("wgmma.fence")) return [](Frame&) {};
  if (in.is("wgmma.commit_group"))
    return collective_step(in, WARPGROUP, [](Frame* const*) { products_in_flight().commit(); });
  if (in.is("wgmma.wait_group")) {
    return collective_step(in, WARPGROUP, [&in](Frame* const* threads) {
      products_in_flight().wait(in[0].get(*threads[0]));
    });
  }
  if (in.is("mma.sync") && in.has("f64") && (in.has("m8n8k4") || in.has("m16n8k4")))
    return double_product_step(in);
  const auto product = Product::of(in);
  if (product && in.is("mma.sync")) return warp_product_step(in, *product);
  if (product && in.is("wgmma.mma_async")) return warpgroup_product_step(in, *product);
  return nullptr;
}

}  // namespace emulator::ptx
