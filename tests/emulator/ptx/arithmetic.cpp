// Moves, conversions and arithmetic. Approximate instructions give the correctly rounded result.

#include <cmath>

#include "numbers.h"
#include "ptx/instruction.h"

namespace emulator::ptx {
namespace {

// A register's worth of floats: one f32, or one or two 16-bit ones.
struct FloatFormat {
  unsigned count, bits;
  float (*read)(Word);
  uint32_t (*write)(float);
};

const FloatFormat* float_format(const std::string& type) {
  static const std::map<std::string, FloatFormat> FORMATS = {
      {"f32", {1, 32, float_of, bits_of}},     {"f16", {1, 16, from_f16, to_f16}},
      {"f16x2", {2, 16, from_f16, to_f16}},    {"bf16", {1, 16, from_bf16, to_bf16}},
      {"bf16x2", {2, 16, from_bf16, to_bf16}},
  };
  const auto found = FORMATS.find(type);
  return found == FORMATS.end() ? nullptr : &found->second;
}

// `mov` also packs and unpacks, the first part lowest.
Step move_step(const Instruction& in) {
  const size_t parts = std::max(in[0].parts.size(), in[1].parts.size());
  if (parts == 1) return [&in](Frame& f) { in[0].set(f, in[1].get(f)); };
  const unsigned bits = 8 * in.type_bytes() / parts;
  const Word mask = (Word(1) << bits) - 1;
  return [=, &in](Frame& f) {
    Word whole = 0;
    if (in[1].parts.size() == 1) {
      whole = in[1].get(f);
      for (size_t i = 0; i < parts; ++i) in[0].parts[i].set(f, whole >> bits * i & mask);
    } else {
      for (size_t i = 0; i < parts; ++i) whole |= (in[1].parts[i].get(f) & mask) << bits * i;
      in[0].set(f, whole);
    }
  };
}

Step convert_step(const Instruction& in) {
  if (in.opcode == "cvt.rna.tf32.f32") {
    return [&in](Frame& f) {
      const Word bits = in[1].get(f);
      in[0].set(f, std::isfinite(float_of(bits)) ? (bits + 0x1000) & 0xffffe000 : bits);
    };
  }
  if (in.opcode == "cvt.rn.satfinite.e4m3x2.f32") {
    return [&in](Frame& f) {
      in[0].set(f, to_e4m3(float_of(in[1].get(f))) << 8 | to_e4m3(float_of(in[2].get(f))));
    };
  }
  const FloatFormat *to = float_format(in.from_end(1)), *from = float_format(in.from_end(0));
  if (!to || !from || in.modifiers.size() != 3u + in.has("rn")) return nullptr;
  // Of two sources, the first goes to the upper half.
  return [=, &in](Frame& f) {
    Word packed = 0;
    for (unsigned i = 1; i <= to->count; ++i)
      packed = packed << to->bits | to->write(from->read(in[i].get(f)));
    in[0].set(f, packed);
  };
}

Step float_step(const Instruction& in, const FloatFormat& format) {
  using Formula = float (*)(float, float, float);
  static const std::map<std::string, Formula> FORMULAS = {
      {"add", [](float a, float b, float) { return a + b; }},
      {"sub", [](float a, float b, float) { return a - b; }},
      {"mul", [](float a, float b, float) { return a * b; }},
      {"div", [](float a, float b, float) { return a / b; }},
      {"fma", [](float a, float b, float c) { return std::fma(a, b, c); }},
      {"min", [](float a, float b, float) { return std::fmin(a, b); }},
      {"max", [](float a, float b, float) { return std::fmax(a, b); }},
      {"ex2", [](float a, float, float) { return std::exp2(a); }},
      {"lg2", [](float a, float, float) { return std::log2(a); }},
      {"rcp", [](float a, float, float) { return 1 / a; }},
      {"sqrt", [](float a, float, float) { return std::sqrt(a); }},
      {"rsqrt", [](float a, float, float) { return 1 / std::sqrt(a); }},
      {"tanh", [](float a, float, float) { return std::tanh(a); }},
  };
  const auto found = FORMULAS.find(in.modifiers[0]);
  const bool flushes = in.has("ftz"), keeps_nan = in.has("NaN");
  const size_t understood = 2 + flushes + keeps_nan + in.has("rn") + in.has("approx");
  if (found == FORMULAS.end() || in.modifiers.size() != understood) return nullptr;
  return [=, &in, formula = found->second](Frame& f) {
    const auto flush = [&](float x) {
      return flushes && std::abs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x;
    };
    Word packed = 0;
    for (unsigned shift = 0; shift < format.count * format.bits; shift += format.bits) {
      float x[3] = {};
      for (size_t i = 1; i < in.arguments.size(); ++i)
        x[i - 1] = flush(format.read(in[i].get(f) >> shift));
      const float result =
          keeps_nan && std::isunordered(x[0], x[1]) ? NAN : formula(x[0], x[1], x[2]);
      packed |= Word(format.write(flush(result))) << shift;
    }
    in[0].set(f, packed);
  };
}

Step integer_step(const Instruction& in) {
  using Wide = __int128;
  using Formula = Wide (*)(Wide, Wide, Wide);
#define FORMULA(name, expression) \
  { \
    name, [](Wide a, Wide b, [[maybe_unused]] Wide c) -> Wide { return expression; } \
  }
  static const std::map<std::string, Formula> FORMULAS = {
      FORMULA("add", a + b),
      FORMULA("sub", a - b),
      FORMULA("mul.lo", a * b),
      FORMULA("and", a & b),
      FORMULA("or", a | b),
      FORMULA("xor", a ^ b),
      FORMULA("shl", b < 64 ? a << b : 0),
      FORMULA("shr", a >> std::min<Wide>(b, 64)),
      FORMULA("selp", c ? a : b),
      FORMULA("setp.eq", a == b),
      FORMULA("setp.ne", a != b),
      FORMULA("setp.lt", a < b),
      FORMULA("setp.le", a <= b),
      FORMULA("setp.gt", a > b),
      FORMULA("setp.ge", a >= b),
  };
#undef FORMULA
  const auto found = FORMULAS.find(in.opcode.substr(0, in.opcode.rfind('.')));
  const char kind = in.from_end(0)[0];
  if (found == FORMULAS.end() || !(strchr("bsu", kind) || in.is("selp"))) return nullptr;
  return [&in, formula = found->second, is_signed = kind == 's',
          unused = 64 - 8 * in.type_bytes()](Frame& f) {
    Wide x[3] = {};
    for (size_t i = 1; i < in.arguments.size(); ++i) {
      const Word top = in[i].get(f) << unused;
      x[i - 1] = is_signed ? Wide(int64_t(top) >> unused) : Wide(top >> unused);
    }
    in[0].set(f, Word(formula(x[0], x[1], x[2])) << unused >> unused);
  };
}

}  // namespace

Step arithmetic_step(const Instruction& in) {
  if (in.is("mov")) return move_step(in);
  if (in.is("cvt")) return convert_step(in);
  const FloatFormat* format = float_format(in.from_end(0));
  return format && !in.is("selp") ? float_step(in, *format) : integer_step(in);
}

}  // namespace emulator::ptx
