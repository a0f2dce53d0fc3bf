// Marsaglia's XorShift64 with shifts 13, 7 and 17, and jumps of any length.
#ifndef GPUSAMPLE_XORSHIFT64
#define GPUSAMPLE_XORSHIFT64

namespace gpusample {

typedef unsigned long long u64;

__device__ __forceinline__ u64 step(u64 state) {
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    return state;
}

// The step is linear over GF(2), so any number of steps is a bit matrix. It is stored as 16 x 16
// words: entry 16 i + v is the image of the nibble v at position i. The 16 entries of one position
// span the 32 banks of shared memory once, so no two lanes conflict.
constexpr int MATRIX_WORDS = 256;

__device__ __forceinline__ u64 apply_matrix(const u64* matrix, u64 state) {
    u64 image = 0;
#pragma unroll
    for (int position = 0; position < 16; ++position) {
        const unsigned int half = (unsigned int)(position < 8 ? state : state >> 32);
        image ^= matrix[16 * position + (half >> 4 * (position % 8) & 15)];
    }
    return image;
}

// Returns `state` advanced by `distance` steps. Matrix 16 d + v of `tables` is v * 16^d steps.
__device__ inline u64 jump(const u64* tables, u64 state, u64 distance) {
#pragma unroll 1
    for (; distance != 0; distance >>= 4, tables += 16 * MATRIX_WORDS) {
        if (distance & 15) state = apply_matrix(tables + (distance & 15) * MATRIX_WORDS, state);
    }
    return state;
}

// The same jump without tables, in about 50,000 instructions. The step S is a root of its
// characteristic polynomial p, so S^distance = (x^distance mod p)(S).
__device__ inline u64 jump(u64 state, u64 distance) {
    constexpr u64 P = 0x013ed4a358913201ull;  // p without its x^64
    u64 power = 1;
#pragma unroll 1
    for (int bit = 63; bit >= 0; --bit) {
        u64 square = 0;
#pragma unroll 1
        for (int term = 63; term >= 0; --term) {
            square = (square << 1) ^ (square >> 63 ? P : 0) ^ (power >> term & 1 ? power : 0);
        }
        power = distance >> bit & 1 ? (square << 1) ^ (square >> 63 ? P : 0) : square;
    }
    u64 image = 0;
#pragma unroll 1
    for (; power != 0; power >>= 1, state = step(state)) {
        if (power & 1) image ^= state;
    }
    return image;
}

}  // namespace gpusample

#endif
