// Parses an `asm` statement when it first runs, and runs it.

#include "ptx/instruction.h"

namespace emulator::ptx {
namespace {

struct Special {
  const char* name;
  Word (*value)();
};

constexpr Special SPECIALS[] = {
    {"laneid", []() -> Word { return place->lane; }},
    {"globaltimer", nanoseconds},
    {"tid.x", []() -> Word { return place->thread.x; }},
    {"ctaid.x", []() -> Word { return place->block.x; }},
    {"cluster_ctarank", []() -> Word { return self->block->rank; }},
    {"cluster_nctarank", []() -> Word { return self->block->cluster->blocks.size(); }},
    {"clusterid.x", []() -> Word { return place->block.x / grid->launch.cluster.x; }},
    {"nclusterid.x", []() -> Word { return place->grid_size.x / grid->launch.cluster.x; }},
};

struct Statement {
  // It runs if `guard` differs from `skipped_on`.
  Register guard = {Register::CONSTANT, 0, 1};
  bool skipped_on = false;
  Instruction instruction;
  // A branch has a target and no step.
  Step step;
  std::string target;
};

struct Assembly {
  // A deque, because steps refer to their instructions.
  std::deque<Statement> statements;
  std::map<std::string, size_t> labels;
};

class Parser {
 public:
  Parser(const char* text, const char* constraints) : at(text), constraints(constraints) {}

  Assembly* parse() {
    auto assembly = std::make_unique<Assembly>();
    for (skip_blanks(); *at; skip_blanks()) {
      if (accept('{') || accept('}') || accept(';')) continue;
      Statement statement;
      if (accept('@')) {
        statement.skipped_on = accept('!');
        statement.guard = parse_register();
      }
      const std::string first = word();
      if (accept(':')) {
        assembly->labels[first] = assembly->statements.size();
      } else if (first.starts_with(".reg")) {
        if (first == ".reg") word();
        do locals.push_back(word());
        while (accept(','));
        FAULT_UNLESS(locals.size() <= Frame::MOST_LOCALS, "too many registers in one `asm`");
      } else {
        parse_instruction(first, assembly->statements.emplace_back(std::move(statement)));
      }
    }
    return assembly.release();
  }

 private:
  void skip_blanks() {
    while (isspace(Byte(*at))) ++at;
  }

  bool accept(char wanted) {
    skip_blanks();
    return *at == wanted && ++at;
  }

  std::string word() {
    skip_blanks();
    const char* start = at;
    while (isalnum(Byte(*at)) || (*at && strchr("_.%$=-", *at)) || (at[0] == ':' && at[1] == ':'))
      at += *at == ':' ? 2 : 1;
    FAULT_UNLESS(at > start, "the emulator cannot parse the PTX at `%s`", at);
    return {start, at};
  }

  Register parse_register() {
    const std::string name = word();
    if (name[0] == '%' && isdigit(Byte(name[1]))) {
      const size_t index = atoi(name.c_str() + 1);
      FAULT_UNLESS(2 * index < strlen(constraints), "the `asm` has no operand %zu", index);
      const char direction = constraints[2 * index], type = constraints[2 * index + 1];
      const uint8_t bytes = type == 'h' ? 2 : type == 'l' || type == 'd' ? 8 : 4;
      return {direction == ' ' ? Register::INPUT : Register::OUTPUT, bytes, index};
    }
    if (const auto local = std::ranges::find(locals, name); local != locals.end()) {
      return {Register::LOCAL, 0, Word(local - locals.begin())};
    }
    for (const Special& special : SPECIALS) {
      if (name.substr(name.rfind('%') + 1) == special.name)
        return {Register::SPECIAL, 0, Word(&special - SPECIALS)};
    }
    FAULT_UNLESS(name == "_" || name[0] == '-' || isdigit(Byte(name[0])),
                 "the emulator has no register `%s`", name.c_str());
    const bool is_float = name.starts_with("0f") || name.starts_with("0F");
    return {
        Register::CONSTANT, 0,
        is_float ? strtoull(name.c_str() + 2, nullptr, 16) : strtoull(name.c_str(), nullptr, 0)};
  }

  void parse_argument(Argument& argument) {
    if (accept('{') || accept('[')) {
      do parse_argument(argument);
      while (accept(','));
      FAULT_UNLESS(accept('}') || accept(']'), "the emulator cannot parse the PTX at `%s`", at);
      return;
    }
    do argument.parts.push_back(parse_register());
    while (accept('|'));
    if (accept('+')) argument.offset = parse_register();
  }

  void parse_instruction(const std::string& opcode, Statement& statement) {
    Instruction& instruction = statement.instruction;
    instruction.opcode = opcode;
    for (size_t start = 0, end; start < opcode.size(); start = end + 1) {
      end = std::min(opcode.find('.', start), opcode.size());
      instruction.modifiers.push_back(opcode.substr(start, end - start));
    }
    if (instruction.is("bra")) return void(statement.target = word());
    for (bool more = !accept(';'); more; more = accept(','))
      parse_argument(instruction.arguments.emplace_back());
    for (auto step_of : {synchronisation_step, memory_step, matrix_step, arithmetic_step}) {
      if ((statement.step = step_of(instruction))) return;
    }
    fail(LAUNCH_FAILED,
         "the emulator has no model of `" + opcode + "`: add one in tests/emulator/ptx");
  }

  const char* at;
  const char* constraints;
  std::vector<std::string> locals;
};

}  // namespace

Word special_register(size_t index) { return SPECIALS[index].value(); }

}  // namespace emulator::ptx

void emulator::run_ptx(void*& site, const char* text, const char* constraints, Word* operands) {
  if (!site) site = ptx::Parser(text, constraints).parse();
  const auto& assembly = *static_cast<const ptx::Assembly*>(site);
  ptx::Frame frame;
  frame.operands = operands;
  for (auto next = assembly.statements.begin(); next != assembly.statements.end();) {
    const ptx::Statement& statement = *next++;
    if (bool(statement.guard.get(frame)) == statement.skipped_on) continue;
    if (statement.step)
      statement.step(frame);
    else
      next = assembly.statements.begin() + assembly.labels.at(statement.target);
  }
}
