// Every instruction that needs PTX, with its stand-in for older GPUs. CAPABILITY is 75 or more.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
// A loop that is always unrolled, so that the arrays it indexes stay in registers.
#define UNROLL(i, count) _Pragma("unroll") for (int i = 0; i < int(count); i++)

extern __shared__ uint4 dynamic_shared[];

// From 9.0 on, a kernel may start while earlier ones run, and fetch its weights meanwhile.
DEVICE void release_next_kernel() {
#if CAPABILITY >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A kernel calls this before it reads what another kernel wrote, and before it writes anything.
DEVICE void await_previous_kernel() {
#if CAPABILITY >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A whole warp asks for a range to be brought into L2. Both ends are multiples of 16.
DEVICE void prefetch(const void* first, u32 bytes) {
#if CAPABILITY >= 90
  if (threadIdx.x % 32 == 0)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
#else
  for (u32 at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"((const u8*)first + at));
#endif
}

// For weights, which are read once. It is not volatile, so that equal loads merge.
DEVICE uint4 load_stream(const uint4* from) {
  uint4 v;
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
      : "l"(from));
  return v;
}

DEVICE void copy_to_shared(uint4* to, const uint4* from) {
#if CAPABILITY >= 80
  const u32 address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
#else
  *to = *from;
#endif
}

DEVICE void await_copies() {
#if CAPABILITY >= 80
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// From 9.0 on: copies to shared memory that one thread asks for, and that keep no thread waiting.
// They come in rounds, one at a time. Others may wait for a round once a barrier has followed
// `open`.
struct alignas(64) Delivery {
  u64 barrier;

  DEVICE u32 address() const { return __cvta_generic_to_shared(this); }

  DEVICE void open() {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address()) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  // Starts a round, whose copies must add up to `bytes`.
  DEVICE void expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  DEVICE void copy(void* to, const void* from, u32 bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
        :
        : "r"(u32(__cvta_generic_to_shared(to))), "l"(from), "r"(bytes), "r"(address())
        : "memory");
  }

  DEVICE void await(u32 round) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "  @!done bra again; }"
        :
        : "r"(address()), "r"(round % 2)
        : "memory");
  }
};

// Of the low 16 bits.
DEVICE float half_to_float(u32 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
  return value;
}

DEVICE float round_to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return half_to_float(bits);
}

// Tensor cores: sums[16 x 8] += a[16 x k] * b[8 x k], in signed bytes, wrapping at 32 bits.
// Lane 4g + t holds four bytes of a's rows g and g + 8 and of b's row g, for each 16 of k, and
// the sums (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
DEVICE void mma16(int (&sums)[4], u32 upper, u32 lower, u32 b) {
#if CAPABILITY >= 80
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(upper), "r"(lower), "r"(b));
#else
#pragma unroll
  for (int i = 0; i < 4; i += 2)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(sums[i]), "+r"(sums[i + 1])
        : "r"(i ? lower : upper), "r"(b));
#endif
}

DEVICE void mma32(int (&sums)[4], uint4 a, u32 b0, u32 b1) {
#if CAPABILITY >= 80
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
  mma16(sums, a.x, a.y, b0);
  mma16(sums, a.z, a.w, b1);
#endif
}

// The `a` of mma32 from shared memory. Lane i points at half i / 16 of row i % 16.
DEVICE uint4 load_operand(const uint4* half_row) {
  const u32 address = __cvta_generic_to_shared(half_row);
  uint4 a;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
               : "r"(address));
  return a;
}
