// PTX arithmetic that takes more than one C expression.
#include "kernel.h"
#include <fenv.h>
#include <tgmath.h>

static const int rounding_modes[] = {
    [TO_NEAREST] = FE_TONEAREST,
    [TOWARD_ZERO] = FE_TOWARDZERO,
    [DOWNWARD] = FE_DOWNWARD,
    [UPWARD] = FE_UPWARD,
};

// The volatile variables keep the compiler from moving the arithmetic outside the change of rounding mode.
#define DEFINE_ROUNDED_FUNCTIONS(Type)                                                                 \
    Type rounded_##Type(Operation operation, Rounding rounding, Type first, Type second, Type third) { \
        volatile Type a = first, b = second, c = third, result = 0;                                    \
        fesetround(rounding_modes[rounding]);                                                          \
        switch (operation) {                                                                           \
        case ADD:                                                                                      \
            result = a + b;                                                                            \
            break;                                                                                     \
        case SUBTRACT:                                                                                 \
            result = a - b;                                                                            \
            break;                                                                                     \
        case MULTIPLY:                                                                                 \
            result = a * b;                                                                            \
            break;                                                                                     \
        case FUSED_MULTIPLY_ADD:                                                                       \
            result = fma(a, b, c);                                                                     \
            break;                                                                                     \
        case DIVIDE:                                                                                   \
            result = a / b;                                                                            \
            break;                                                                                     \
        case SQUARE_ROOT:                                                                              \
            result = sqrt(a);                                                                          \
            break;                                                                                     \
        }                                                                                              \
        fesetround(FE_TONEAREST);                                                                      \
        return result;                                                                                 \
    }                                                                                                  \
                                                                                                       \
    Type convert_to_##Type(Rounding rounding, long double value) {                                     \
        volatile long double exact = value;                                                            \
        fesetround(rounding_modes[rounding]);                                                          \
        volatile Type result = exact;                                                                  \
        fesetround(FE_TONEAREST);                                                                      \
        return result;                                                                                 \
    }

DEFINE_ROUNDED_FUNCTIONS(f32)
DEFINE_ROUNDED_FUNCTIONS(f64)

f64 float_min(f64 a, f64 b) {
    if (a == b) {
        return signbit(a) ? a : b;
    }
    return a < b || isnan(b) ? a : b;
}

f64 float_max(f64 a, f64 b) {
    if (a == b) {
        return signbit(a) ? b : a;
    }
    return a > b || isnan(b) ? a : b;
}

// A long double holds every 64-bit integer exactly.
u64 clamp_to_integer(long double value, int bits, int is_signed, u64 nan_result) {
    u64 highest = ~0ull >> (64 - bits + is_signed);
    s64 lowest = is_signed ? -(s64)highest - 1 : 0;
    if (isnan(value)) {
        return nan_result;
    }
    if (value <= lowest) {
        return lowest;
    }
    if (value >= highest) {
        return highest;
    }
    return is_signed ? (u64)(s64)value : (u64)value;
}

// Each 4-bit selector picks one of the 8 bytes. If its top bit is set, that byte's sign fills the result byte.
u32 permute_bytes(u32 low, u32 high, u32 selectors) {
    u64 bytes = (u64)high << 32 | low;
    u32 result = 0;
    for (int index = 0; index < 4; index++) {
        u32 selector = selectors >> (4 * index);
        u8 byte = bytes >> (8 * (selector & 7));
        if (selector & 8) {
            byte = (s8)byte >> 7;
        }
        result |= (u32)byte << (8 * index);
    }
    return result;
}

u64 reverse_bits(u64 value, int bits) {
    u64 result = 0;
    for (int bit = 0; bit < bits; bit++) {
        result = result << 1 | ((value >> bit) & 1);
    }
    return result;
}

// Starts and lengths beyond 64 act as 64 does, and C's shifts are undefined for the largest of them.
static int limit_to_64(int count) {
    return count < 64 ? count : 64;
}

u64 extract_bits(s128 value, u8 start, u8 length, int is_signed) {
    if (length == 0) {
        return 0;
    }
    int unused_bits = 128 - limit_to_64(length);
    u128 at_top = (u128)(value >> limit_to_64(start)) << unused_bits;
    return is_signed ? (u64)((s128)at_top >> unused_bits) : (u64)(at_top >> unused_bits);
}

u64 insert_bits(u64 field, u64 base, u8 start, u8 length) {
    int shift = limit_to_64(start);
    u128 mask = (((u128)1 << limit_to_64(length)) - 1) << shift;
    return (base & ~mask) | (((u128)field << shift) & mask);
}
