#include "backends/emu/fiber.hpp"

#include <algorithm>

#ifndef __has_feature
#define __has_feature(feature) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define SMALT_ASAN
#include <sanitizer/asan_interface.h>
#endif
#if defined(__SANITIZE_THREAD__) || __has_feature(thread_sanitizer)
#define SMALT_TSAN
#include <sanitizer/tsan_interface.h>
#endif

#ifndef SMALT_EMU_UCONTEXT
// Saves the registers that a call must preserve, and restores those on another stack.
extern "C" void emu_switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .p2align 4
  .hidden emu_switch_stack
  .globl emu_switch_stack
  .type emu_switch_stack, @function
emu_switch_stack:
  .irp name, rbp, rbx, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbx, rbp
  pop %\name
  .endr
  ret
  .size emu_switch_stack, . - emu_switch_stack
  .popsection
)");
#endif

namespace smalt::emu {
namespace {

constexpr i64 kStackBytes = 1 << 20;  // Twice the most that a CUDA thread can have.
constexpr i64 kGuardBytes = 64 << 10;

// The two ends of the switch in progress. The device's lock lets one launch run at a time.
Fiber* leaving = nullptr;
Fiber* arriving = nullptr;

}  // namespace

Fiber::Fiber(int number) : stack_(std::in_place, kGuardBytes + kStackBytes) {
  if (mprotect(stack_->data(), kGuardBytes, PROT_NONE) != 0) {
    throw OutOfMemory("emu cannot guard a tile's stack; use fewer tiles");
  }
  bottom_ = stack_->data() + kGuardBytes;
  bytes_ = kStackBytes - number % 64 * 832;
}

Fiber::~Fiber() {
  if (!stack_) return;
#ifdef SMALT_ASAN
  __asan_unpoison_memory_region(bottom_, bytes_);
#elif defined(SMALT_TSAN)
  if (sanitizer_state_ != nullptr) __tsan_destroy_fiber(sanitizer_state_);
#endif
}

void Fiber::restart(Body body, void* argument) {
  body_ = body;
  argument_ = argument;
  u8* const bottom = static_cast<u8*>(const_cast<void*>(bottom_));
#ifdef SMALT_ASAN
  __asan_unpoison_memory_region(bottom, bytes_);
#elif defined(SMALT_TSAN)
  if (sanitizer_state_ != nullptr) __tsan_destroy_fiber(sanitizer_state_);
  sanitizer_state_ = __tsan_create_fiber(0);
#endif
#ifdef SMALT_EMU_UCONTEXT
  getcontext(&context_);
  context_.uc_stack = {.ss_sp = bottom, .ss_size = bytes_};
  makecontext(&context_, enter, 0);
#else
  // Six registers, where to resume, and a null return address that ends a debugger's backtrace.
  void** const frame = reinterpret_cast<void**>(bottom + bytes_) - 8;
  std::fill_n(frame, 8, nullptr);
  frame[6] = reinterpret_cast<void*>(enter);
  stack_pointer_ = frame;
#endif
}

void Fiber::switch_to(Fiber& next) {
  leaving = this;
  arriving = &next;
#ifdef SMALT_ASAN
  __sanitizer_start_switch_fiber(&sanitizer_state_, next.bottom_, next.bytes_);
#elif defined(SMALT_TSAN)
  sanitizer_state_ = __tsan_get_current_fiber();
  __tsan_switch_to_fiber(next.sanitizer_state_, 0);
#endif
#ifdef SMALT_EMU_UCONTEXT
  swapcontext(&context_, &next.context_);
#else
  emu_switch_stack(&stack_pointer_, next.stack_pointer_);
#endif
  announce_arrival();
}

void Fiber::announce_arrival() {
#ifdef SMALT_ASAN
  // This is also how we learn the bounds of a thread's own stack.
  __sanitizer_finish_switch_fiber(sanitizer_state_, &leaving->bottom_, &leaving->bytes_);
#endif
}

void Fiber::enter() {
  Fiber& self = *arriving;
  self.announce_arrival();
  self.body_(self.argument_);
  __builtin_unreachable();
}

}  // namespace smalt::emu
