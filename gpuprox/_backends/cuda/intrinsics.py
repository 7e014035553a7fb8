"""The instructions that `cupyx.jit` has no word for, as functions that kernels call."""

from __future__ import annotations

from gpuprox._backends.cuda.transpile import Call

WARP = 32
VECTOR_BYTES = 16  # the widest load or store
MATRIX_BYTES = 32  # of each row, which one product on tensor cores takes

SOURCE = r"""
// What `math.inf` and `math.nan` become.
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fc00000)
#define CUDART_NAN double(CUDART_NAN_F)

// What `//` and `%` become. Kernels use them only on numbers that are not negative.
__device__ inline int _floor_divide(int a, int b) { return (unsigned)a / (unsigned)b; }
__device__ inline long long _floor_divide(long long a, long long b) { return a / b; }

__device__ inline int first_bit(unsigned long long bits) { return __ffsll(bits) - 1; }
__device__ inline long long next_place(long long *count) { return atomicAdd((unsigned long long *)count, 1ull); }
__device__ inline int next_place(int *count) { return atomicAdd(count, 1); }
__device__ inline long long latest(long long *count) { return *(volatile long long *)count; }
__device__ inline long long exchange(long long *at, long long value) {
  return atomicExch((unsigned long long *)at, value);
}
__device__ inline long long row_at(const long long *index, long long place) { return index ? index[place] : place; }

extern __shared__ uint4 shared_bytes[];
template <class T> __device__ inline T *shared_at(int offset) { return (T *)((char *)shared_bytes + offset); }

template <class T, int N> struct alignas(N * sizeof(T)) Vector { T values[N]; };

template <int N, class T> __device__ inline void load_vector(T *to, const T *from) {
  Vector<T, N> vector = *(const Vector<T, N> *)from;
  for (int k = 0; k < N; k++) to[k] = vector.values[k];
}

// Values that lie `step` apart, as one store. A result is not read again, so it is the first to leave the cache.
__device__ inline void store_vector(float *to, const float *from, int step) {
  __stcs((float4 *)to, float4{from[0], from[step], from[2 * step], from[3 * step]});
}
__device__ inline void store_vector(double *to, const double *from, int step) {
  __stcs((double2 *)to, double2{from[0], from[step]});
}

// From global to shared memory. From sm_80 the thread goes on meanwhile, and waits for its copies by groups.
template <int N, class T> __device__ inline void start_copy(T *to, long long row_address, long long column) {
  const T *from = (const T *)row_address + column;
#if __CUDA_ARCH__ >= 800
  unsigned offset = __cvta_generic_to_shared(to);
  if constexpr (N * sizeof(T) == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(offset), "l"(from));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(offset), "l"(from), "n"(N * sizeof(T)));
  }
#else
  *(Vector<T, N> *)to = *(const Vector<T, N> *)from;
#endif
}

__device__ inline void end_group_of_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int GROUPS_LEFT> __device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(GROUPS_LEFT) : "memory");
#endif
}
"""

# For float32 terms, where CUDA's own functions would take most of the time. Their errors are well within the tolerance.
QUICK_FUNCTIONS = ("sqrt", "pow")
QUICK_SOURCE = r"""
// Within one unit of the last place, with no branch.
__device__ inline float quick_sqrt(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __noinline__ float any_pow(float base, float p) { return base == 0 && p > 0 ? 0 : powf(base, p); }

// Within 2e-6. The base is taken as m · 2^e with m near 1, where the hardware's logarithm is within 2^−22. The whole
// part of p · e is split off exactly, and added to the bits of the result's exponent.
__device__ inline float quick_pow(float base, float p) {
  const unsigned ROOT_OF_HALF = 0x3f3504f3;
  const float SHIFT = 12582912;  // 1.5 · 2^23: adding it leaves a whole number in the lowest bits
  int e = int(__float_as_uint(base) - ROOT_OF_HALF) >> 23;
  float m = __uint_as_float(__float_as_uint(base) - (unsigned(e) << 23));
  float shifted = fmaf(p, e, SHIFT), whole = shifted - SHIFT, log_m, rest;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(log_m) : "f"(m));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(rest) : "f"(fmaf(p, log_m, fmaf(p, e, -whole))));
  float power = __uint_as_float(__float_as_uint(rest) + (__float_as_uint(shifted) << 23));
  bool is_in_range = fabsf(p) <= 8 && fabsf(e) <= 100 && fabsf(whole) <= 100;
  return is_in_range ? power : any_pow(base, p);
}
"""

# A matrix has 8 rows of 16 bytes, and is held by a warp: lane 4g + q has word q of row g.
TENSOR_SOURCE = r"""
// Four matrices from shared memory. Lane 8m + g points at row g of matrix m.
__device__ inline void load_matrices(int *words, const int *row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"((unsigned)__cvta_generic_to_shared(row)));
}

// Add the products of 16 rows of x with 8 of y, over 32 bytes. `a` is the upper and lower 8 rows over the first 16
// bytes, then the same over the others. Lane 4g + q sums row g of each half, against the rows 2q and 2q + 1 of y.
__device__ inline void multiply_bytes(int *upper, int *lower, const int *a, const int *b) {
#if __CUDA_ARCH__ >= 800
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
               "{%0, %1, %2, %3};"
               : "+r"(upper[0]), "+r"(upper[1]), "+r"(lower[0]), "+r"(lower[1])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  for (int k = 0; k < 4; k++) {
    int *sums = k % 2 ? lower : upper;
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(sums[0]), "+r"(sums[1])
                 : "r"(a[k]), "r"(b[k / 2]));
  }
#endif
}
"""

first_bit = Call("first_bit", "int32")
next_place = Call("next_place", "int64")
latest = Call("latest", "int64")
exchange = Call("exchange", "int64")
address_of = Call("(long long)", "int64")
row_at = Call("row_at", "int64")
count_in_block = Call("__syncthreads_count", "int32")
end_group_of_copies = Call("end_group_of_copies")
store_vector = Call("store_vector")
load_matrices = Call("load_matrices")
multiply_bytes = Call("multiply_bytes")

C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
    "float32": "float",
    "float64": "double",
}


def shared_at(dtype: str) -> Call:
    """`shared_at(dtype)(offset)` points at the block's shared memory, from that many bytes in."""
    return Call(f"shared_at<{C_TYPES[dtype]}>", f"{dtype}*")


def load_vector(count: int) -> Call:
    return Call(f"load_vector<{count}>")


def start_copy(count: int) -> Call:
    return Call(f"start_copy<{count}>")


def wait_for_copies(groups_left: int) -> Call:
    return Call(f"wait_for_copies<{groups_left}>")
