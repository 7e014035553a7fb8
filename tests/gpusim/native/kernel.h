// What a translated kernel sees: the driver's services, and PTX operations that C lacks.
// Every kernel is compiled with this file, so it includes no system header: they would slow each compilation.
#pragma once

// The types have PTX's names.
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned __int128 u128;
typedef signed char s8;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef __int128 s128;
typedef _Float16 f16;
typedef float f32;
typedef double f64;

enum { WARP_SIZE = 32 };

typedef struct {
    u32 x, y, z;
} Dim3;

// A variable in a module's .global or .const space.
typedef struct {
    const void *start;
    u64 size;
} Variable;

// A translated module exports one of these for each kernel, as entry_<name>.
typedef struct {
    const char *name;
    void (*body)(void **arguments);
    int synchronizes; // whether its threads ever wait for each other
    u32 static_shared_bytes;
    u32 narrowest_shared_access; // in bytes; races are tracked in units of this size
    const Variable *variables;   // ends with a null entry
} Kernel;

// PTX's special registers, for the thread that is running.
typedef struct {
    Dim3 tid, ntid, ctaid, nctaid;
    u32 rank; // the thread's linear index in its block
} Position;

typedef enum { READ, WRITE, ATOMIC } Access;
typedef enum { SHUFFLE_UP, SHUFFLE_DOWN, SHUFFLE_BFLY, SHUFFLE_IDX } ShuffleMode;
typedef enum { TO_NEAREST, TOWARD_ZERO, DOWNWARD, UPWARD } Rounding;
typedef enum { ADD, SUBTRACT, MULTIPLY, FUSED_MULTIPLY_ADD, DIVIDE, SQUARE_ROOT } Operation;

extern Position position;
extern char shared_memory[];

// Abandon the launch, which then returns an error with this text.
_Noreturn void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Each of these checks an access and returns the host address to use for it.
void *global_pointer(u64 address, u32 size, Access access);
void *shared_pointer(u32 offset, u32 size, Access access);
void *generic_pointer(u64 address, u32 size, Access access);

// Wait for the rest of the block, and return how many of its threads passed a true vote.
u32 block_barrier(int vote);
u32 warp_ballot(u32 vote, u32 mask);
u32 warp_shuffle(ShuffleMode mode, u32 value, u32 lane_operand, u32 bounds, u32 mask, int *in_range);

// cp.async: a copy from global to shared memory, which arrives only when its thread waits for its group.
void copy_async(u32 shared_offset, u64 address, u32 size);
void commit_copies(void);
void wait_for_copies(u32 groups_left);

// ldmatrix: each lane gives the address of a row of 16 bytes, and gets one word of each of `count` 8-row matrices.
void load_matrices(u32 *words, u32 count, u32 row_offset);
// mma on signed bytes, adding to `sums`. The shape is m16n8k32 if `halves` is 2, and m8n8k16 if it is 1.
void multiply_matrices(s32 *sums, const u32 *a, const u32 *b, u32 halves);

f32 rounded_f32(Operation operation, Rounding rounding, f32 a, f32 b, f32 c);
f64 rounded_f64(Operation operation, Rounding rounding, f64 a, f64 b, f64 c);
f32 convert_to_f32(Rounding rounding, long double value);
f64 convert_to_f64(Rounding rounding, long double value);
u64 clamp_to_integer(long double value, int bits, int is_signed, u64 nan_result);
u32 permute_bytes(u32 low, u32 high, u32 selectors);
u64 reverse_bits(u64 value, int bits);
u64 extract_bits(s128 value, u8 start, u8 length, int is_signed);
u64 insert_bits(u64 field, u64 base, u8 start, u8 length);

// Every register is a u64 that holds the bits of its value. These go between the two.
#define REINTERPRET(From, To, value) \
    (((union {                       \
         From from;                  \
         To to;                      \
     }){.from = (value)})            \
         .to)
#define INLINE static inline __attribute__((always_inline))

#define F32_SIGN 0x80000000u
#define F32_EXPONENT 0x7f800000u
#define F32_CANONICAL_NAN 0x7fffffffu

// Half precision is computed in single precision, and rounded when it is stored.
#define as_f16(bits) ((f32)REINTERPRET(u16, f16, bits))
#define as_f32(bits) REINTERPRET(u32, f32, bits)
#define as_f64(bits) REINTERPRET(u64, f64, bits)
#define f16_bits(value) REINTERPRET(f16, u16, value)
#define f64_bits(value) REINTERPRET(f64, u64, value)

// A card returns the same NaN from every single-precision operation, whatever went in.
INLINE u32 f32_bits(f32 value) {
    return value != value ? F32_CANONICAL_NAN : REINTERPRET(f32, u32, value);
}

INLINE u32 flush_to_zero(u32 bits) {
    return bits & F32_EXPONENT ? bits : bits & F32_SIGN;
}

// Clamp to [0, 1]. NaN becomes 0.
INLINE f64 saturate(f64 value) {
    if (value >= 1) {
        return 1;
    }
    return value > 0 ? value : 0;
}

// These ignore a NaN, as fmin and fmax do, but they also put -0 below +0.
f64 float_min(f64 a, f64 b);
f64 float_max(f64 a, f64 b);
