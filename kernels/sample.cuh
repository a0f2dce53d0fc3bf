// Shared by fill.cu and reduce.cu: the launch arguments, and the generation of one sample.
//
// The host generates these definitions ahead of this file:
//   Output, OUTPUT_COUNT  the type and number of a sample's outputs
//   DRAW_COUNT            XorShift64 draws per sample; 0 for a counter-based sequence
//   MULTIPLIER            the factor that maps an XorShift64 state to a draw
//   Constants, Row        the formula's parameters and arrays; if IS_BATCHED, each row has a Row
//   evaluate()            the formula, traced from Python
//   BLOCK_SIZE            threads per block
//   UNROLL_FACTOR         the maximum number of samples in an unrolled loop, a power of two

// Samples `first` to `first + count - 1` of each row. `state` is the XorShift64 state before
// draw 0, and sample 0 of a row starts at draw `origin + Row::offset`.
struct SampleRange {
    u64 state, origin, first, count, row_count;
};

// Generates the samples of one row. A `sample` argument is an index relative to `range.first`.
struct RowSampler {
    const Constants& constants;
    Row row;
    u64 origin, first, first_element;

    __device__ RowSampler(
        const Constants& constants, const SampleRange& range, const Row* rows, u64 row_index)
        : constants(constants),
          row(IS_BATCHED ? rows[row_index] : Row{}),
          origin(range.origin + row.offset),
          first(range.first),
          first_element(row_index * range.count) {}

    // Returns the state before the first draw of `sample`.
    __device__ u64 jump_to_sample(const u64* jump_tables, u64 initial_state, u64 sample) const {
        const u64 distance = origin + (first + sample) * DRAW_COUNT;
        return DRAW_COUNT ? gpusample::jump(jump_tables, initial_state, distance) : 0;
    }

    // Writes the outputs of `sample` to `out`, and advances `state` past its draws.
    __device__ __forceinline__ void generate_sample(u64& state, u64 sample, Output* out) const {
        u64 draws[DRAW_COUNT ? DRAW_COUNT : 1];
#pragma unroll
        for (int i = 0; i < DRAW_COUNT; ++i) {
            state = gpusample::step(state);
            draws[i] = state * MULTIPLIER;
        }
        evaluate(constants, row, origin, first + sample, first_element + sample, draws, out);
    }
};
