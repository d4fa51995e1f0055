#include "machine/fiber.h"

#include <signal.h>
#include <sys/mman.h>

#ifndef __x86_64__
#error "the emulator's context switch is written for x86-64"
#endif

// `swapcontext` makes a system call for each switch; this saves the six callee-saved registers.
asm(R"(
  .pushsection .text
  .globl emulator_switch
  .hidden emulator_switch
emulator_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 256 << 10, STACK_GUARD_BYTES = 64 << 10;
std::vector<Byte*> idle_stacks;

void (*signal_handler)(int, void*);
struct sigaction earlier_actions[NSIG];

}  // namespace

Byte* take_stack() {
  if (!idle_stacks.empty()) return take(idle_stacks, idle_stacks.size() - 1);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
  void* base = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
  FAULT_UNLESS(base != MAP_FAILED, "the host has no room for another thread's stack");
  mprotect(base, STACK_GUARD_BYTES, PROT_NONE);
  // Tops at the same offset would all compete for the same cache sets.
  static size_t stacks_made;
  return static_cast<Byte*>(base) + STACK_BYTES - 320 * (stacks_made++ % 64);
}

void return_stack(Byte* top) { idle_stacks.push_back(top); }

void* prepare_stack(Byte* top, void (*entry)()) {
  // Six registers, the address that the switch returns to, and a null return address for `entry`.
  void** frame = reinterpret_cast<void**>(top) - 8;
  frame[6] = reinterpret_cast<void*>(entry);
  frame[7] = nullptr;
  return frame;
}

void intercept_signals(void (*handler)(int, void*)) {
  if (signal_handler) return;
  signal_handler = handler;
  struct sigaction action = {};
  action.sa_sigaction = [](int signal, siginfo_t* info, void*) {
    signal_handler(signal, info->si_addr);
    sigaction(signal, &earlier_actions[signal], nullptr);
  };
  // The handler leaves by a context switch, so the signal must not stay blocked.
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (int signal : {SIGSEGV, SIGBUS, SIGILL, SIGFPE})
    sigaction(signal, &action, &earlier_actions[signal]);
}

}  // namespace emulator
