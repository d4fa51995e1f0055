#include "library/rewrite.h"

namespace emulator {
namespace {

// A token, with the blanks and preprocessor lines before it.
struct Token {
  std::string before, text;
};

bool is_word_character(char c) { return isalnum(Byte(c)) || c == '_'; }

std::vector<Token> tokenize(const std::string& source) {
  std::vector<Token> tokens;
  for (size_t at = 0; at < source.size();) {
    const size_t blanks = at;
    while (at < source.size() && (isspace(Byte(source[at])) || source[at] == '#')) {
      at = source[at] == '#' ? std::min(source.find('\n', at), source.size()) : at + 1;
    }
    const size_t start = at;
    if (at == source.size()) break;
    const char first = source[at++];
    if (is_word_character(first)) {
      while (is_word_character(source[at]) || (isdigit(Byte(first)) && source[at] == '\'')) ++at;
    } else if (first == '"' || first == '\'') {
      while (at < source.size() && source[at] != first) at += source[at] == '\\' ? 2 : 1;
      ++at;
    }
    tokens.push_back({source.substr(blanks, start - blanks), source.substr(start, at - start)});
  }
  return tokens;
}

class Rewriter {
 public:
  explicit Rewriter(const std::string& source) : tokens(tokenize(source)) {}

  std::string run() {
    for (size_t at = 0; at < tokens.size(); ++at) {
      if (text(at) == "asm" || text(at) == "__asm__") rewrite_assembly(at);
      if (text(at) == "__shared__") rewrite_shared(at);
      if (text(at) == "__global__") rewrite_kernel(at);
    }
    std::string result;
    for (const Token& token : tokens) result += token.before + token.text;
    return result + "\n" + exports;
  }

 private:
  std::string& text(size_t at) {
    REQUIRE(at < tokens.size(), INVALID_VALUE, "the source ends within a declaration");
    return tokens[at].text;
  }

  size_t find(size_t at, const char* wanted) {
    while (text(at) != wanted) ++at;
    return at;
  }

  // The bracket that closes the one at `open`.
  size_t closing(size_t open) {
    const std::string opener = text(open), closer = opener == "(" ? ")" : opener == "[" ? "]" : ">";
    size_t at = open + 1;
    for (; text(at) != closer; ++at)
      if (text(at) == opener || text(at) == "(") at = closing(at);
    return at;
  }

  // The tokens from `first` to `last`, on one line.
  std::string copy(size_t first, size_t last) {
    std::string joined;
    for (size_t at = first; at <= last; ++at)
      joined += (tokens[at].before.empty() ? "" : " ") + text(at);
    return joined;
  }

  void replace(size_t first, size_t last, const std::string& replacement) {
    for (size_t at = first; at <= last; ++at) text(at).clear();
    text(first) = replacement;
  }

  size_t start_of_statement(size_t at) {
    const auto ends_statement = [](const std::string& text) {
      return text.ends_with(';') || text == "{" || text == "}";
    };
    while (at > 0 && !text(at - 1).empty() && !ends_statement(text(at - 1))) --at;
    return at;
  }

  // asm("..." : "=r"(x) : "l"(y))  =>  run_ptx(site, "...", "=r l", {&x, bits(y)})
  void rewrite_assembly(size_t first) {
    const size_t open = find(first, "("), close = closing(open);
    std::string code, constraints, operands;
    size_t at = open + 1;
    for (; text(at)[0] == '"'; ++at) code += text(at);
    // An empty statement only restrains the compiler, and the host's reads and writes are in order.
    if (code == "\"\"") return replace(first, close, "asm volatile(\"\" ::: \"memory\")");
    for (; at < close; ++at) {
      if (text(at)[0] != '"' || text(at + 1) != "(") continue;
      const std::string constraint = text(at), value = copy(at + 1, closing(at + 1));
      const bool is_output = constraint[1] == '=' || constraint[1] == '+';
      constraints += {is_output ? constraint[1] : ' ', constraint[constraint.size() - 2]};
      operands += (is_output ? "::emulator::Word(&" : "::emulator::bits(") + value + "), ";
      at = closing(at + 1);
    }
    replace(first, close,
            "({ static void* asm_site; ::emulator::Word asm_operands[] = {" + operands + "0}; " +
                "::emulator::run_ptx(asm_site, " + code + ", \"" + constraints +
                "\", asm_operands); })");
  }

  // __shared__ float a[4];  =>  struct S { float a[4]; }; auto& a = shared<S>()->a;
  void rewrite_shared(size_t keyword) {
    const size_t first = start_of_statement(keyword), last = find(keyword, ";");
    const std::string holder = "Shared" + std::to_string(keyword);
    std::vector<std::string> names;
    bool is_dynamic = false;
    for (size_t at = first; at < last; ++at) {
      is_dynamic |= text(at) == "extern";
      if (text(at) == "extern" || text(at) == "static" || text(at) == "__shared__") text(at) = " ";
      const bool ends_name = text(at + 1) == "[" || text(at + 1) == "," || text(at + 1) == ";";
      if (is_word_character(text(at)[0]) && ends_name) names.push_back(text(at));
      if (text(at) == "(" || text(at) == "[" || text(at) == "<") at = closing(at);
    }
    std::string members = copy(first, last);
    if (is_dynamic) members.replace(members.rfind("[]"), 2, "[1 << 18]");
    const std::string instance = is_dynamic
                                     ? "static_cast<" + holder + "*>(::emulator::dynamic_shared())"
                                     : "::emulator::shared<" + holder + ">()";
    std::string replacement = "struct " + holder + " {" + members + "};";
    for (const std::string& name : names)
      replacement += " auto& " + name + " = " + instance + "->" + name + ";";
    replace(first, last, replacement);
  }

  // Moves a kernel's attributes into an exported `Kernel`.
  void rewrite_kernel(size_t keyword) {
    std::string bounds = "()", cluster = "()";
    size_t open = find(start_of_statement(keyword), "(");
    for (; text(open - 1).starts_with("__"); open = find(open, "(")) {
      const size_t close = closing(open);
      if (text(open - 1) == "__launch_bounds__") bounds = copy(open, close);
      if (text(open - 1) == "__cluster_dims__") cluster = copy(open, close);
      replace(open - 1, close, "");
    }
    text(keyword).clear();
    // All threads see a grid constant at one address.
    const size_t close = closing(open);
    for (size_t at = open; at < close; ++at) {
      if (text(at) != "__grid_constant__") continue;
      text(at).clear();
      text(close - 1).insert(0, "&");
    }
    const std::string name = text(open - 1);
    exports += "extern \"C\" const ::emulator::Kernel emulator_kernel_" + name +
               " = ::emulator::describe<" + name + ">(::emulator::most_threads" + bounds +
               ", ::emulator::cluster" + cluster + ");\n";
  }

  std::vector<Token> tokens;
  std::string exports;
};

}  // namespace

std::string rewrite_for_host(const std::string& source) { return Rewriter(source).run(); }

}  // namespace emulator
