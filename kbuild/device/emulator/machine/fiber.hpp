// Stacks that take turns on one host thread.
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
  void* pointer;
  void start(u8* stack, u64 size, void (*entry)()) {
    void** top = reinterpret_cast<void**>(stack + size);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(entry);
    pointer = top - 8;
  }
  void switch_to(Context& other) { kb_switch_stacks(&pointer, other.pointer); }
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
};

#endif

// Zeroed memory that costs nothing until it is touched.
struct Mapping {
  u8* data;
  u64 size;
  explicit Mapping(u64 bytes) : size(bytes ? bytes : 1) {
    void* made = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (made == MAP_FAILED) throw std::bad_alloc();
    data = static_cast<u8*>(made);
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data, size); }
};

struct Fiber {
  static constexpr u64 stack_bytes = 256 << 10,
                       local_bytes = 512 << 10;  // the latter is CUDA's limit
  Context context;
  u8* stack;
  u8* local() const { return stack + stack_bytes; }
};

// Fibers are kept between launches, because touching a new stack costs a page fault.
class FiberPool {
 public:
  Fiber* take(void (*entry)()) {
    if (idle_.empty()) grow();
    Fiber* fiber = idle_.back();
    idle_.pop_back();
    // Stacks start at different offsets, or their tops would all share a few cache sets.
    fiber->context.start(
        fiber->stack, Fiber::stack_bytes - reinterpret_cast<u64>(fiber->stack) / stride % 61 * 64,
        entry);
    return fiber;
  }
  void give_back(Fiber* fiber) { idle_.push_back(fiber); }
  void reclaim_all() {
    idle_.clear();
    for (auto& fiber : fibers_) idle_.push_back(fiber.get());
  }

 private:
  static constexpr u64 stride = Fiber::stack_bytes + Fiber::local_bytes + 4096, batch = 32;
  void grow() {
    mappings_.push_back(std::make_unique<Mapping>(stride * batch));
    madvise(mappings_.back()->data, stride * batch, MADV_NOHUGEPAGE);
    for (u64 i = 0; i < batch; ++i) {
      fibers_.push_back(std::make_unique<Fiber>());
      fibers_.back()->stack = mappings_.back()->data + i * stride;
      idle_.push_back(fibers_.back().get());
    }
  }
  std::vector<std::unique_ptr<Mapping>> mappings_;
  std::vector<std::unique_ptr<Fiber>> fibers_;
  std::vector<Fiber*> idle_;
};
