// Fibers: stacks that take turns on one host thread. Each CUDA thread runs on one.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>
#include <vector>

#include "abi.hpp"

#if defined(__x86_64__) && !defined(KB_PORTABLE_FIBERS)

// swapcontext makes a system call each time, which would be most of the cost of a barrier.
extern "C" void kb_switch_stacks(void** save, void* resume);
asm(R"(
  .text
  .hidden kb_switch_stacks
  .type kb_switch_stacks, @function
kb_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

struct Context {
  void* stack_pointer;

  // Lays the stack out so that kb_switch_stacks pops six registers, and returns into `entry`.
  void start(u8* stack, u64 size, void (*entry)()) {
    void** top = reinterpret_cast<void**>(stack + size);
    top[-1] = nullptr;  // The return address of `entry`, which never returns.
    top[-2] = reinterpret_cast<void*>(entry);
    stack_pointer = top - 8;
  }

  void switch_to(Context& other) { kb_switch_stacks(&stack_pointer, other.stack_pointer); }

  // A block's stacks do not fit in the L1 cache together.
  void prefetch() const {
    for (int line = 0; line < 4; ++line)
      __builtin_prefetch(static_cast<const u8*>(stack_pointer) + 64 * line);
  }
};

#else

#include <ucontext.h>

struct Context {
  ucontext_t state;

  void start(u8* stack, u64 size, void (*entry)()) {
    getcontext(&state);
    state.uc_stack.ss_sp = stack;
    state.uc_stack.ss_size = size;
    makecontext(&state, entry, 0);
  }

  void switch_to(Context& other) { swapcontext(&state, &other.state); }
  void prefetch() const {}
};

#endif

// Zeroed memory that costs nothing until it is touched.
struct LazyMemory {
  u8* data;
  u64 size;

  explicit LazyMemory(u64 bytes) : size(bytes ? bytes : 1) {
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    data = static_cast<u8*>(mapped);
  }
  LazyMemory(const LazyMemory&) = delete;
  ~LazyMemory() { munmap(data, size); }
};

// A host stack, followed by the CUDA thread's local memory, and a flag for each byte of that.
struct Fiber {
  static constexpr u64 stack_bytes = 256 << 10;
  static constexpr u64 local_bytes = 512 << 10;  // This is CUDA's limit.

  Context context;
  u8* stack;

  u8* local_memory() const { return stack + stack_bytes; }
  u8* is_local_written() const { return local_memory() + local_bytes; }
};

// Fibers are kept between launches, because touching a new stack costs a page fault.
class FiberPool {
 public:
  Fiber* take(void (*entry)()) {
    if (idle_.empty()) grow();
    Fiber* fiber = idle_.back();
    idle_.pop_back();
    // Stacks start at different offsets, or their tops would all share a few cache sets.
    const u64 stagger = reinterpret_cast<u64>(fiber->stack) / stride % 61 * 64;
    fiber->context.start(fiber->stack, Fiber::stack_bytes - stagger, entry);
    return fiber;
  }

  void give_back(Fiber* fiber) { idle_.push_back(fiber); }

  // Also takes back the fibers that an aborted launch left suspended.
  void reclaim_all() {
    idle_.clear();
    for (auto& fiber : fibers_) idle_.push_back(fiber.get());
  }

 private:
  static constexpr u64 stride = Fiber::stack_bytes + 2 * Fiber::local_bytes + 4096;
  static constexpr u64 batch = 32;

  void grow() {
    batches_.push_back(std::make_unique<LazyMemory>(stride * batch));
    madvise(batches_.back()->data, stride * batch, MADV_NOHUGEPAGE);
    for (u64 i = 0; i < batch; ++i) {
      fibers_.push_back(std::make_unique<Fiber>());
      fibers_.back()->stack = batches_.back()->data + i * stride;
      idle_.push_back(fibers_.back().get());
    }
  }

  std::vector<std::unique_ptr<LazyMemory>> batches_;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Fiber*> idle_;
};
