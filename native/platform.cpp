#include "platform.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>
#include <system_error>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace qdiff {

#define DECLARE_KERNELS(isa)     \
  namespace isa {                \
  extern const Kernels kKernels; \
  }
DECLARE_KERNELS(scalar)
DECLARE_KERNELS(avx2)
DECLARE_KERNELS(avx512)
DECLARE_KERNELS(avx512vnni)
DECLARE_KERNELS(neon)
DECLARE_KERNELS(i8mm)

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable{&scalar::kKernels};
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return usable;
  usable.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    usable.push_back(&avx512::kKernels);
    if (__builtin_cpu_supports("avx512vnni")) usable.push_back(&avx512vnni::kKernels);
  }
#elif defined(__aarch64__) && defined(__APPLE__)
  usable.push_back(&neon::kKernels);  // Every Apple-silicon Mac has `sdot`.
#elif defined(__aarch64__) && defined(__linux__)
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return usable;
  usable.push_back(&neon::kKernels);
  constexpr unsigned long kI8mm = 1 << 13;  // HWCAP2_I8MM, which older C libraries lack.
  if (getauxval(AT_HWCAP2) & kI8mm) usable.push_back(&i8mm::kKernels);
#endif
  return usable;
}

#ifdef QDIFF_SANITIZE

// AddressSanitizer guards only the heap.
Memory::Memory(size_t bytes, bool) : bytes_(std::max<size_t>(bytes, 1)) {
  if (posix_memalign(reinterpret_cast<void**>(&data_), 64, bytes_)) throw std::bad_alloc();
  std::memset(data_, 0, bytes_);
}

Memory::~Memory() { std::free(data_); }

#else

Memory::Memory(size_t bytes, bool sparse) : bytes_(std::max<size_t>(bytes, 1)) {
  const int flags = MAP_PRIVATE | MAP_ANON | (sparse ? MAP_NORESERVE : 0);
  void* mapped = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(mapped);
#ifdef MADV_HUGEPAGE
  madvise(mapped, bytes_, MADV_HUGEPAGE);
#endif
}

Memory::~Memory() { munmap(data_, bytes_); }

#endif

#if defined(__x86_64__)
DefaultFloats::DefaultFloats() : saved_(_mm_getcsr()) { _mm_setcsr(0x1F80); }
DefaultFloats::~DefaultFloats() { _mm_setcsr(saved_); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
DefaultFloats::DefaultFloats() { asm volatile("mrs %0, fpcr\nmsr fpcr, xzr" : "=r"(saved_)); }
DefaultFloats::~DefaultFloats() { asm volatile("msr fpcr, %0" : : "r"(saved_)); }
void relax() { asm volatile("yield"); }
#else
DefaultFloats::DefaultFloats() : saved_(0) {}
DefaultFloats::~DefaultFloats() {}
void relax() {}
#endif

Thread::Thread(std::function<void()> body) : body_(std::move(body)) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 2 << 20);
  const auto start = [](void* self) -> void* {
    static_cast<Thread*>(self)->body_();
    return nullptr;
  };
  const int error = pthread_create(&handle_, &attributes, start, this);
  pthread_attr_destroy(&attributes);
  if (error) throw std::system_error(error, std::generic_category());
}

Thread::~Thread() { pthread_join(handle_, nullptr); }

int process_id() { return getpid(); }

}  // namespace qdiff
