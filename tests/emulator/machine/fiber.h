// Stacks for emulated threads, and the switch between them.
#pragma once

#include "common.h"

// Saves this side's stack pointer in `*from` and continues where `to` was saved.
extern "C" void emulator_switch(void** from, void* to);

namespace emulator {

// The top of a stack with a guard page below it.
Byte* take_stack();
void return_stack(Byte* top);

// A stack pointer that, when switched to, calls `entry`, which must not return.
void* prepare_stack(Byte* top, void (*entry)());

// Offers the process's memory and arithmetic faults to `handler`. If it returns, the fault goes to
// whoever handled it before.
void intercept_signals(void (*handler)(int signal, void* address));

}  // namespace emulator
