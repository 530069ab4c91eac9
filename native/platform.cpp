#include "platform.h"

#ifdef _WIN32
#define NOMINMAX
#include <process.h>
#include <windows.h>
#else
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>
#include <system_error>

#ifdef QDIFF_AMX
#include <sys/syscall.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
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

namespace avx512vnni {
extern const Kernels kZenKernels, kAmxKernels;
}

#ifdef QDIFF_AMX
// Linux lends a process the tile registers only when it asks.
static bool may_use_amx() {
  constexpr unsigned kTilesOfBytes = 3 << 24;
  constexpr int kAskForState = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d & kTilesOfBytes) == kTilesOfBytes &&
         syscall(SYS_arch_prctl, kAskForState, kTileData) == 0;
}
#endif

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable{&scalar::kKernels};
#if defined(__x86_64__)
  // Asked directly: `__builtin_cpu_supports` needs a runtime library that Windows lacks.
  const auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d, saved;
  __cpuid(1, a, b, c, d);
  if (!all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return usable;
  asm("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // The registers that the system preserves.
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xE0;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return usable;
  if (!all(saved, kAvxRegisters) || !all(b, bit_AVX2)) return usable;
  usable.push_back(&avx2::kKernels);
  if (all(saved, kAvx512Registers) &&
      all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) {
    usable.push_back(&avx512::kKernels);
    if (!all(c, bit_AVX512VNNI)) return usable;
    usable.push_back(&avx512vnni::kKernels);
    __cpuid(0, a, b, c, d);
    if (b == signature_AMD_ebx) usable.push_back(&avx512vnni::kZenKernels);
#ifdef QDIFF_AMX
    if (may_use_amx()) usable.push_back(&avx512vnni::kAmxKernels);
#endif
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

#elif defined(_WIN32)

Memory::Memory(size_t bytes, bool) : bytes_(std::max<size_t>(bytes, 1)) {
  void* pages = VirtualAlloc(nullptr, bytes_, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
  if (!pages) throw std::bad_alloc();
  data_ = static_cast<uint8_t*>(pages);
}

Memory::~Memory() { VirtualFree(data_, 0, MEM_RELEASE); }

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

constexpr unsigned kStackBytes = 2 << 20;

#ifdef _WIN32

struct Thread::Handle {
  HANDLE value;
};

Thread::Thread(std::function<void()> body) : body_(std::move(body)), handle_(new Handle) {
  const auto start = [](void* self) -> unsigned {
    static_cast<Thread*>(self)->body_();
    return 0;
  };
  handle_->value = reinterpret_cast<HANDLE>(_beginthreadex(
      nullptr, kStackBytes, start, this, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr));
  if (!handle_->value) throw std::system_error(errno, std::generic_category());
}

Thread::~Thread() {
  WaitForSingleObject(handle_->value, INFINITE);
  CloseHandle(handle_->value);
}

int process_id() { return int(GetCurrentProcessId()); }

#else

struct Thread::Handle {
  pthread_t value;
};

Thread::Thread(std::function<void()> body) : body_(std::move(body)), handle_(new Handle) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, kStackBytes);
  const auto start = [](void* self) -> void* {
    static_cast<Thread*>(self)->body_();
    return nullptr;
  };
  const int error = pthread_create(&handle_->value, &attributes, start, this);
  pthread_attr_destroy(&attributes);
  if (error) throw std::system_error(error, std::generic_category());
}

Thread::~Thread() { pthread_join(handle_->value, nullptr); }

int process_id() { return getpid(); }

#endif

}  // namespace qdiff
