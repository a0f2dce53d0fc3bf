// Runs a loop for each item, such as a random walk: start_item(), then step_item() until it ends.
//
// A thread block serves one row. Its warps claim ranges of items from the row's counter, and a lane
// whose item has ended starts the next one, so every warp runs one flat loop. Writes commute, so no
// result depends on which lane ran an item.
//
// Every vote and shuffle is reached by all 32 lanes: the branches around them depend only on
// values that are equal in all lanes, and no thread exits early.
//
// The host generates these definitions ahead of this file:
//   Constants, Row            the parameters and tables, and those of one row
//   State, Step               an item's variables, and the other results of one step
//   start_item(), step_item() the loop, traced from Python
//   apply_writes()            calls writer.write() for each enabled write of a Step
//   ACCUMULATES               whether writes add to one int64 array, or store to an array each
//   OUTPUT_COUNT              the number of those arrays, at least 1
//   BLOCK_SIZE                threads per block
//   SHARED_CELL_COUNT         the leading cells of a row that a block sums in shared memory
//   BUFFERED_WRITE_COUNT      the leading writes that each lane sums in registers, at least 1

constexpr u32 ABORT_POLL_INTERVAL = 128;  // iterations between two reads of the abort flag

// Items 0 to `count - 1` of each row, claimed `claim_size` at a time. A row of the accumulator has
// `cell_count` cells.
struct ItemRange {
    u64 origin, count, row_count, claim_size, cell_count;
};

struct Outputs {
    void* arrays[OUTPUT_COUNT];
};

struct StoringWriter {
    const Outputs& outputs;

    __device__ StoringWriter(const Outputs& outputs, u32, u64) : outputs(outputs) {}

    template <class T> __device__ __forceinline__ void write(int index, u64 offset, T value) {
        static_cast<T*>(outputs.arrays[index])[offset] = value;
    }

    __device__ void finalize() {}
};

// 64-bit cells as two words, since only 32-bit atomic additions are native in shared memory.
__shared__ u32 low_words[SHARED_CELL_COUNT], high_words[SHARED_CELL_COUNT];

// Sums modulo 2^64 at three levels: registers, shared memory and global memory. All threads of the
// block must call the constructor and finalize().
struct AccumulatingWriter {
    u64* cells;
    u32 shared_cell_count;
    // Each write's sum since its offset last changed. So a scalar tally needs few atomics.
    u32 buffered_offsets[BUFFERED_WRITE_COUNT] = {};
    u64 buffered_sums[BUFFERED_WRITE_COUNT] = {};

    __device__ AccumulatingWriter(const Outputs& outputs, u32 row_index, u64 cell_count)
        : cells(static_cast<u64*>(outputs.arrays[0]) + row_index * cell_count),
          shared_cell_count((u32)min(cell_count, (u64)SHARED_CELL_COUNT)) {
#pragma unroll 1
        for (u32 i = threadIdx.x; i < shared_cell_count; i += BLOCK_SIZE) {
            low_words[i] = high_words[i] = 0;
        }
        __syncthreads();
    }

    __device__ __forceinline__ void add_to_cell(u32 offset, u64 addend) {
        if (addend == 0) return;
        if (offset >= SHARED_CELL_COUNT) {
            atomicAdd(cells + offset, addend);
            return;
        }
        // Exactly one addition sees each overflow of the low word, and carries it.
        const u32 previous = atomicAdd(&low_words[offset], (u32)addend);
        const u32 high_addend = (u32)((addend + previous) >> 32);
        if (high_addend != 0) atomicAdd(&high_words[offset], high_addend);
    }

    // `index` is a literal, so the buffers stay in registers.
    __device__ __forceinline__ void write(int index, u32 offset, long long value) {
        if (index >= BUFFERED_WRITE_COUNT) return add_to_cell(offset, value);
        if (offset != buffered_offsets[index]) {
            add_to_cell(buffered_offsets[index], buffered_sums[index]);
            buffered_offsets[index] = offset;
            buffered_sums[index] = 0;
        }
        buffered_sums[index] += value;
    }

    __device__ __forceinline__ void finalize() {
#pragma unroll
        for (int i = 0; i < BUFFERED_WRITE_COUNT; ++i) {
            add_to_cell(buffered_offsets[i], buffered_sums[i]);
        }
        __syncthreads();
#pragma unroll 1
        for (u32 i = threadIdx.x; i < shared_cell_count; i += BLOCK_SIZE) {
            const u64 sum = (u64)high_words[i] << 32 | low_words[i];
            if (sum != 0) atomicAdd(cells + i, sum);
        }
    }
};

template <bool> struct SelectWriter { typedef StoringWriter Type; };
template <> struct SelectWriter<true> { typedef AccumulatingWriter Type; };

// The items that a warp has claimed and not started. All its lanes hold the same values.
struct ItemQueue {
    u64 first = 0;
    u32 count = 0;
    bool is_exhausted = false;

    __device__ __forceinline__ void claim_items(const ItemRange& range, u64* counter, int lane) {
        if (lane == 0) first = atomicAdd(counter, range.claim_size);
        first = __shfl_sync(FULL_MASK, first, 0);
        is_exhausted = first >= range.count;
        count = is_exhausted ? 0 : (u32)min(range.count - first, range.claim_size);
    }
};

// The last three arguments point to zeros. A failed item or the host sets `abort_flag`, after which
// the outputs are incomplete. `failure` receives the complement of the smallest failed item's id.
extern "C" __global__ void __launch_bounds__(BLOCK_SIZE, MIN_BLOCKS_PER_SM) loop(
    const Constants constants, const ItemRange range, const Row* rows, const Outputs outputs,
    volatile u64* abort_flag, u64* failure, u64* item_counters) {
    const int lane = threadIdx.x % WARP_SIZE;
    // The rows alternate, so that all progress at once, and later blocks help the slowest.
    const u32 row_index = blockIdx.x % (u32)range.row_count;
    const Row row = rows[row_index];
    const u64 origin = range.origin + row.offset;
    SelectWriter<ACCUMULATES>::Type writer(outputs, row_index, range.cell_count);
    ItemQueue queue;
    State state = {};
    bool is_active = false;

#pragma unroll 1
    for (u32 iteration = 0;; ++iteration) {
        if (iteration % ABORT_POLL_INTERVAL == 0 && __any_sync(FULL_MASK, *abort_flag != 0)) break;
        const u32 idle_mask = __ballot_sync(FULL_MASK, !is_active);
        if (idle_mask != 0 && !queue.is_exhausted) {
            if (queue.count == 0) queue.claim_items(range, item_counters + row_index, lane);
            const u32 rank = __popc(idle_mask & ((1u << lane) - 1));
            if (!is_active && rank < queue.count) {
                start_item(constants, row, origin, queue.first + rank, state);
                is_active = true;
            }
            const u32 started_count = min((u32)__popc(idle_mask), queue.count);
            queue.first += started_count;
            queue.count -= started_count;
            __syncwarp();  // for speed: the started lanes rejoin the others before the step
        } else if (idle_mask == FULL_MASK) {
            break;
        }
        if (is_active) {
            Step step;
            step_item(constants, row, origin, state, step);
            apply_writes(step, writer);
            if (step.has_failed) {
                atomicMax(failure, ~step.item_id);
                *abort_flag = 1;
            }
            is_active = !(step.has_ended | step.has_failed);
        }
    }
    writer.finalize();
}
