// Writes samples into out[row][sample][OUTPUT_COUNT].
//
// A thread generates ITEMS_PER_THREAD consecutive samples, so that its generator only steps. Its
// warp stages them in shared memory and stores them as coalesced 16-byte vectors. The thread then
// jumps one grid stride ahead.
//
// The host generates these constants, in addition to those that sample.cuh lists:
//   ITEMS_PER_THREAD  consecutive samples of one thread
//   ITEMS_PER_GROUP   samples that fill a whole number of vectors; it divides ITEMS_PER_THREAD
//   IS_STAGED         false if a sample is too wide for shared memory; ITEMS_PER_THREAD is then 1

constexpr int WORDS_PER_VECTOR = 16 / sizeof(Output);
struct alignas(16) Vector128 {
    Output words[WORDS_PER_VECTOR];
};

constexpr int GROUPS_PER_THREAD = ITEMS_PER_THREAD / ITEMS_PER_GROUP;
constexpr int VECTORS_PER_GROUP = IS_STAGED ? ITEMS_PER_GROUP * OUTPUT_COUNT / WORDS_PER_VECTOR : 1;
constexpr int VECTORS_PER_THREAD = GROUPS_PER_THREAD * VECTORS_PER_GROUP;
// The pitch is odd, so that the vectors of 8 adjacent lanes occupy 32 different banks.
constexpr int PITCH = VECTORS_PER_THREAD | 1;
constexpr int GROUP_UNROLL_FACTOR = ITEMS_PER_THREAD <= UNROLL_FACTOR ? GROUPS_PER_THREAD : 1;

// Stages one thread's samples. Only the first `valid_count` are in range. The others use the index
// of the row's last sample, so that no array is read out of bounds, and are never stored.
__device__ __forceinline__ void stage_samples(
    const RowSampler& sampler, u64& state, u64 start, int valid_count, Vector128* thread_buffer) {
#pragma unroll GROUP_UNROLL_FACTOR
    for (int group = 0; group < GROUPS_PER_THREAD; ++group) {
        Output words[ITEMS_PER_GROUP * OUTPUT_COUNT];
#pragma unroll
        for (int i = 0; i < ITEMS_PER_GROUP; ++i) {
            const u64 sample = start + min(group * ITEMS_PER_GROUP + i, valid_count - 1);
            sampler.generate_sample(state, sample, words + i * OUTPUT_COUNT);
        }
#pragma unroll
        for (int i = 0; i < VECTORS_PER_GROUP; ++i) {
            Vector128 vector;
#pragma unroll
            for (int word = 0; word < WORDS_PER_VECTOR; ++word) {
                vector.words[word] = words[i * WORDS_PER_VECTOR + word];
            }
            thread_buffer[group * VECTORS_PER_GROUP + i] = vector;
        }
    }
}

// The index in a warp's padded buffer of vector `index` of its output.
__device__ __forceinline__ int get_padded_index(unsigned int index) {
    return PITCH == VECTORS_PER_THREAD ? index : index + index / VECTORS_PER_THREAD;
}

__device__ __forceinline__ void store_samples(
    const Vector128* warp_buffer, int sample_count, int lane, Output* out) {
    if (sample_count == WARP_SIZE * ITEMS_PER_THREAD && (u64)out % sizeof(Vector128) == 0) {
#pragma unroll
        for (int i = 0; i < VECTORS_PER_THREAD; ++i) {
            const int index = i * WARP_SIZE + lane;
            reinterpret_cast<Vector128*>(out)[index] = warp_buffer[get_padded_index(index)];
        }
        return;
    }
    // The tail of a row, or an array that is not 16-byte aligned.
#pragma unroll 1
    for (int word = lane; word < sample_count * OUTPUT_COUNT; word += WARP_SIZE) {
        const Vector128& vector = warp_buffer[get_padded_index(word / WORDS_PER_VECTOR)];
        out[word] = vector.words[word % WORDS_PER_VECTOR];
    }
}

// `stride_jump_matrix` advances a state from the end of a thread's samples to the start of its
// samples in the next grid stride. It is null if DRAW_COUNT is 0, or if one stride covers the row.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, MIN_BLOCKS_PER_SM) fill(
    const Constants constants, const SampleRange range, const Row* rows, const u64* jump_tables,
    Output* out, const u64* stride_jump_matrix) {
    __shared__ Vector128 block_buffer[BLOCK_SIZE * PITCH];
    __shared__ u64 shared_matrix[gpusample::MATRIX_WORDS];

    const int lane = threadIdx.x % WARP_SIZE;
    const u64 stride = (u64)gridDim.x * BLOCK_SIZE * ITEMS_PER_THREAD;
    if (DRAW_COUNT && stride_jump_matrix) {
        for (int i = threadIdx.x; i < gpusample::MATRIX_WORDS; i += BLOCK_SIZE) {
            shared_matrix[i] = stride_jump_matrix[i];
        }
        __syncthreads();
    }

    Vector128* const warp_buffer = block_buffer + (threadIdx.x - lane) * PITCH;
    const u64 warp_start = ((u64)blockIdx.x * BLOCK_SIZE + (threadIdx.x - lane)) * ITEMS_PER_THREAD;
    if (warp_start >= range.count) return;

    for (u64 row = blockIdx.y; row < range.row_count; row += gridDim.y) {
        const RowSampler sampler(constants, range, rows, row);
        const int lane_offset = lane * ITEMS_PER_THREAD;
        u64 state = sampler.jump_to_sample(jump_tables, range.state, warp_start + lane_offset);
        for (u64 start = warp_start;;) {
            const int count = (int)min(range.count - start, (u64)(WARP_SIZE * ITEMS_PER_THREAD));
            Output* const target = out + (row * range.count + start) * OUTPUT_COUNT;
            if constexpr (IS_STAGED) {
                stage_samples(sampler, state, start + lane_offset, count - lane_offset,
                              warp_buffer + lane * PITCH);
                __syncwarp();  // All lanes have written the buffer.
                store_samples(warp_buffer, count, lane, target);
                __syncwarp();  // All lanes have read the buffer, so it can be overwritten.
            } else if (lane < count) {
                sampler.generate_sample(state, start + lane, target + lane * OUTPUT_COUNT);
            }
            start += stride;
            if (start >= range.count) break;
            if (DRAW_COUNT) state = gpusample::apply_matrix(shared_matrix, state);
        }
    }
}
