// Samples, evaluates and accumulates in one pass, without storing samples.
//
// A warp reduces one reduction block: REDUCTION_BLOCK_SIZE samples of one row. Each lane
// accumulates its own samples, and shuffles then combine the lanes in a fixed order, so no result
// depends on the launch configuration. Lane 0 writes records[row][output][block] for merge.cu.
//
// The sums are of d = scale * (value - shift), where shift is the block's first value.
//
// The host generates REDUCTION_BLOCK_SIZE, compute_block_scale() and compute_mean_and_std(), in
// addition to the definitions that sample.cuh lists.

constexpr int FLUSH_INTERVAL = 16;  // values summed as Output before the sum is added to a double
constexpr int FLUSH_UNROLL_FACTOR = UNROLL_FACTOR < FLUSH_INTERVAL ? UNROLL_FACTOR : FLUSH_INTERVAL;

// Not inlined, since its divisions and square root would be compiled once for each output.
__device__ __noinline__ void write_record(
    double* record, double count, double shift, double scale, double sum, double square_sum) {
    const double sums[] = {count, shift, scale, sum, square_sum};
    record[0] = count;
    compute_mean_and_std(sums, record + 1);
}

struct Accumulator {
    Output shift, scale, offset, partial_sum, square_sum, minimum, maximum;
    double sum;

    __device__ void reset() {
        offset = -(shift * scale);
        partial_sum = square_sum = 0;
        minimum = maximum = shift;
        sum = 0;
    }

    __device__ __forceinline__ void add(Output value) {
        const Output deviation = fma(value, scale, offset);
        partial_sum += deviation;
        square_sum = fma(deviation, deviation, square_sum);
        // For doubles, comparisons take fewer instructions than fmin and fmax.
        minimum = sizeof(Output) == 4 ? fmin(minimum, value) : value < minimum ? value : minimum;
        maximum = sizeof(Output) == 4 ? fmax(maximum, value) : value > maximum ? value : maximum;
    }

    __device__ __forceinline__ void flush() {
        sum += partial_sum;
        partial_sum = 0;
    }

    // Combines the warp's lanes and writes `record`. Returns, on every lane, whether the squares
    // left the range of Output, so that the block must be accumulated again with the new `scale`.
    __device__ bool finalize(int count, int lane, double* record) {
        double warp_square_sum = square_sum;
#pragma unroll 1
        for (int lane_mask = 1; lane_mask < WARP_SIZE; lane_mask *= 2) {
            sum += __shfl_xor_sync(FULL_MASK, sum, lane_mask);
            warp_square_sum += __shfl_xor_sync(FULL_MASK, warp_square_sum, lane_mask);
            minimum = fmin(minimum, __shfl_xor_sync(FULL_MASK, minimum, lane_mask));
            maximum = fmax(maximum, __shfl_xor_sync(FULL_MASK, maximum, lane_mask));
        }
        if (lane == 0) {
            write_record(record, count, shift, scale, sum, warp_square_sum);
            record[3] = minimum;
            record[4] = maximum;
        }
        const Output extremes[] = {minimum, maximum}, previous_scale = scale;
        compute_block_scale(extremes, &scale);
        return scale != previous_scale;
    }
};

// With XorShift64, each lane takes consecutive samples. Otherwise the lanes are interleaved, so
// that their array loads coalesce.
constexpr int SAMPLE_STRIDE = DRAW_COUNT ? 1 : WARP_SIZE;

__device__ __forceinline__ void accumulate_sample(
    const RowSampler& sampler, u64& state, u64& sample, Accumulator* accumulators) {
    Output values[OUTPUT_COUNT];
    sampler.generate_sample(state, sample, values);
    sample += SAMPLE_STRIDE;
#pragma unroll
    for (int output = 0; output < OUTPUT_COUNT; ++output) accumulators[output].add(values[output]);
}

__device__ __forceinline__ void accumulate_lane(
    const RowSampler& sampler, u64 state, u64 sample, int count, Accumulator* accumulators) {
#pragma unroll
    for (int output = 0; output < OUTPUT_COUNT; ++output) accumulators[output].reset();
#pragma unroll 1
    for (; count >= FLUSH_INTERVAL; count -= FLUSH_INTERVAL) {
#pragma unroll FLUSH_UNROLL_FACTOR
        for (int i = 0; i < FLUSH_INTERVAL; ++i) {
            accumulate_sample(sampler, state, sample, accumulators);
        }
#pragma unroll
        for (int output = 0; output < OUTPUT_COUNT; ++output) accumulators[output].flush();
    }
#pragma unroll 1
    for (; count > 0; --count) accumulate_sample(sampler, state, sample, accumulators);
#pragma unroll
    for (int output = 0; output < OUTPUT_COUNT; ++output) accumulators[output].flush();
}

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, MIN_BLOCKS_PER_SM) reduce(
    const Constants constants, const SampleRange range, const Row* rows, const u64* jump_tables,
    double* records) {
    const int lane = threadIdx.x % WARP_SIZE;
    const u64 warp = ((u64)blockIdx.x * BLOCK_SIZE + threadIdx.x) / WARP_SIZE;
    // From here on, "block" means a reduction block.
    const u64 block_count = (range.count + REDUCTION_BLOCK_SIZE - 1) / REDUCTION_BLOCK_SIZE;
    const u64 row = warp / block_count, block = warp % block_count;
    if (row >= range.row_count) return;  // The whole warp exits together.

    const u64 block_start = block * REDUCTION_BLOCK_SIZE;
    const int count = (int)min(range.count - block_start, (u64)REDUCTION_BLOCK_SIZE);
    const int max_lane_samples = (count + WARP_SIZE - 1) / WARP_SIZE;
    const int lane_start = DRAW_COUNT ? lane * max_lane_samples : lane;
    const int lane_samples =
        min(max_lane_samples, (count - lane_start + SAMPLE_STRIDE - 1) / SAMPLE_STRIDE);

    const RowSampler sampler(constants, range, rows, row);
    const u64 state = sampler.jump_to_sample(jump_tables, range.state, block_start + lane_start);

    Output first_values[OUTPUT_COUNT];
    u64 block_state = __shfl_sync(FULL_MASK, state, 0);
    sampler.generate_sample(block_state, block_start, first_values);
    Accumulator accumulators[OUTPUT_COUNT];
#pragma unroll
    for (int output = 0; output < OUTPUT_COUNT; ++output) {
        accumulators[output].shift = first_values[output];
        accumulators[output].scale = 1;
    }

    // The extremes do not depend on the scale, so this loop runs at most twice.
    for (bool needs_pass = true; needs_pass;) {
        accumulate_lane(sampler, state, block_start + lane_start, lane_samples, accumulators);
        needs_pass = false;
#pragma unroll
        for (int output = 0; output < OUTPUT_COUNT; ++output) {
            double* const record =
                records + ((row * OUTPUT_COUNT + output) * block_count + block) * FIELD_COUNT;
            needs_pass |= accumulators[output].finalize(count, lane, record);
        }
    }
}
