// Runs a kernel's threads in turn, each on a stack of its own, up to its next barrier.
#include <setjmp.h>
#include <ucontext.h>
#include <xmmintrin.h>

using Kernel = void (*)(void* const* buffers, const unsigned* group, unsigned thread);

namespace {

constexpr unsigned kMostThreads = 1024, kStackBytes = 1 << 17;
constexpr unsigned kFlushSubnormals = 0x8040;  // In inputs and results, as Apple's GPUs do.

struct Thread {
  jmp_buf place;
  bool started, finished;
  alignas(64) char stack[kStackBytes];
} threads[kMostThreads];

jmp_buf scheduler;
Kernel kernel;
void* const* buffers;
unsigned group[3], current;

// `swapcontext` would make a system call at each barrier.
[[gnu::noinline]] void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

void serve() {
  for (;;) {
    kernel(buffers, group, current);
    threads[current].finished = true;
    jump(threads[current].place, scheduler);
  }
}

[[gnu::noinline]] void resume(Thread& thread) {
  if (thread.started) return jump(scheduler, thread.place);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {thread.stack, 0, kStackBytes};
  makecontext(&context, serve, 0);
  thread.started = true;
  if (!_setjmp(scheduler)) setcontext(&context);
}

// False if some threads end while others wait at a barrier, which Metal leaves undefined.
bool run_group(unsigned count) {
  for (;;) {
    unsigned finished = 0;
    for (current = 0; current < count; current++) {
      threads[current].finished = false;
      resume(threads[current]);
      finished += threads[current].finished;
    }
    if (finished == count) return true;
    if (!finished) continue;
    for (Thread& thread : threads) thread.started = false;
    return false;
  }
}

}  // namespace

extern "C" void wait_for_group() { jump(threads[current].place, scheduler); }

extern "C" bool dispatch(Kernel entry, void* const* bound, unsigned count, unsigned x, unsigned y,
                         unsigned z) {
  kernel = entry, buffers = bound;
  const unsigned saved = _mm_getcsr();
  _mm_setcsr(saved | kFlushSubnormals);
  bool uniform = true;
  for (group[2] = 0; group[2] < z; group[2]++) {
    for (group[1] = 0; group[1] < y; group[1]++) {
      for (group[0] = 0; group[0] < x; group[0]++) uniform &= run_group(count);
    }
  }
  _mm_setcsr(saved);
  return uniform;
}
