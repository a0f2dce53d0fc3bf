// Definitions that all kernel templates share. The host generates BLOCK_SIZE ahead of this file.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr int WARP_SIZE = 32;
constexpr u32 FULL_MASK = 0xffffffffu;
// This allows 128 registers. By default, the compiler spills a few to stay at 40 or 48.
constexpr int MIN_BLOCKS_PER_SM = (512 + BLOCK_SIZE - 1) / BLOCK_SIZE;
constexpr int FIELD_COUNT = 5;  // of a reduction's record: count, mean, std, minimum, maximum

