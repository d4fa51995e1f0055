// Inline PTX, parsed. Instructions are modelled from NVIDIA's PTX ISA document; whether a statement
// is well formed is left to the real compiler.
#pragma once

#include "machine/grid.h"

namespace emulator::ptx {

// The registers of one `asm` statement, in one thread.
struct Frame {
  static constexpr size_t MOST_LOCALS = 32;
  Word* operands;
  Word locals[MOST_LOCALS];
};

struct Register {
  enum Kind : uint8_t { CONSTANT, INPUT, OUTPUT, LOCAL, SPECIAL } kind;
  // An output's size.
  uint8_t bytes;
  // The value of a constant; else an index.
  Word number;

  Word get(const Frame& frame) const;
  // Writing to the sink `_`, a constant, does nothing.
  void set(Frame& frame, Word value) const;
};

// What stands between two commas: a register, `{a, b}`, `a|p`, `[a + 4]` or `[map, {x, y}]`.
struct Argument {
  std::vector<Register> parts;
  Register offset = {};

  Word get(const Frame& frame) const { return parts[0].get(frame); }
  void set(Frame& frame, Word value) const { parts[0].set(frame, value); }
  Word address(const Frame& frame) const { return get(frame) + int32_t(offset.get(frame)); }
};

struct Instruction {
  // With its modifiers: "cvt.rn.f16.f32".
  std::string opcode;
  std::vector<std::string> modifiers;
  std::vector<Argument> arguments;

  // Whether the opcode starts with these whole words.
  bool is(const std::string& prefix) const { return (opcode + ".").starts_with(prefix + "."); }
  bool has(const std::string& modifier) const { return std::ranges::count(modifiers, modifier); }
  // The modifier `count` places before the last.
  const std::string& from_end(size_t count) const {
    return modifiers.at(modifiers.size() - 1 - count);
  }
  bool in_shared() const { return has("shared") || has("shared::cta") || has("shared::cluster"); }
  // The width of the last type.
  unsigned type_bytes() const {
    return atoi(from_end(0).c_str() + from_end(0).find_first_of("123456789")) / 8;
  }
  const Argument& operator[](size_t index) const { return arguments[index]; }
};

// Does an instruction's work. It may refer to its `Instruction`, which lives for ever.
using Step = std::function<void(Frame&)>;

// Each gives the step of an instruction of its kind, or null.
Step arithmetic_step(const Instruction& instruction);
Step synchronisation_step(const Instruction& instruction);
Step memory_step(const Instruction& instruction);
Step matrix_step(const Instruction& instruction);

Word special_register(size_t index);

inline Word Register::get(const Frame& frame) const {
  switch (kind) {
    case CONSTANT: return number;
    case INPUT: return frame.operands[number];
    case LOCAL: return frame.locals[number];
    case SPECIAL: return special_register(number);
    case OUTPUT: break;
  }
  const void* at = reinterpret_cast<const void*>(frame.operands[number]);
  return bytes == 4   ? *static_cast<const uint32_t*>(at)
         : bytes == 8 ? *static_cast<const Word*>(at)
                      : *static_cast<const uint16_t*>(at);
}

inline void Register::set(Frame& frame, Word value) const {
  if (kind == LOCAL) frame.locals[number] = value;
  if (kind != OUTPUT) return;
  void* at = reinterpret_cast<void*>(frame.operands[number]);
  if (bytes == 4)
    *static_cast<uint32_t*>(at) = value;
  else
    memcpy(at, &value, bytes);
}

}  // namespace emulator::ptx
