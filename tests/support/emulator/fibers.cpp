// Runs a grid one block at a time, with a fiber for each thread. A fiber runs until it reaches a
// barrier or is preempted, so a missing barrier lets one thread race ahead of all the others.
//
// Fibers switch with _longjmp, because swapcontext makes a system call.
#undef _FORTIFY_SOURCE  // It rejects a jump to another stack.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>

struct dim3 {
    unsigned int x, y, z;
};

namespace {

constexpr int WARP_SIZE = 32, MAX_BLOCK_SIZE = 1024, STACK_BYTES = 256 * 1024;
enum Status { READY, AT_WARP_BARRIER, AT_BALLOT, AT_BLOCK_BARRIER, FINISHED };

struct Fiber {
    jmp_buf context;
    Status status;
    bool predicate;
    unsigned long long shuffle_values[2];  // Double-buffered: one barrier per shuffle.
    int shuffle_count;
    char* stack;
} fibers[MAX_BLOCK_SIZE];

jmp_buf scheduler;
unsigned int ballots[MAX_BLOCK_SIZE / WARP_SIZE];
void (*thread_function)(void**);
void** arguments;
const char* fault;
bool is_preemptive;  // in one of the two orders, so that the schedules differ more

}  // namespace

extern "C" {

dim3 threadIdx, blockIdx, blockDim, gridDim;

static void yield_to_scheduler(Status status) {
    fibers[threadIdx.x].status = status;
    if (!_setjmp(fibers[threadIdx.x].context)) _longjmp(scheduler, 1);
}

static void report_fault(const char* message) {
    fault = message;
    yield_to_scheduler(FINISHED);
}

void __syncthreads() { yield_to_scheduler(AT_BLOCK_BARRIER); }
void __syncwarp() { yield_to_scheduler(AT_WARP_BARRIER); }

void preempt_thread() {
    if (is_preemptive) yield_to_scheduler(READY);
}

unsigned int __ballot_sync(unsigned int mask, int predicate) {
    if (mask != 0xffffffffu) report_fault("a vote of part of a warp");
    fibers[threadIdx.x].predicate = predicate;
    yield_to_scheduler(AT_BALLOT);
    return ballots[threadIdx.x / WARP_SIZE];
}

unsigned long long shuffle_bits(unsigned int mask, unsigned long long bits, int source_lane) {
    if (mask != 0xffffffffu) report_fault("a shuffle of part of a warp");
    Fiber& fiber = fibers[threadIdx.x];
    const int parity = fiber.shuffle_count++ % 2;
    fiber.shuffle_values[parity] = bits;
    __syncwarp();
    return fibers[threadIdx.x / WARP_SIZE * WARP_SIZE + source_lane].shuffle_values[parity];
}

// The compiler's sanitizer calls these. A fiber that has reported a fault is never resumed.
void __ubsan_handle_type_mismatch_v1_abort(void*, void*) { report_fault("a misaligned access"); }
void __ubsan_handle_out_of_bounds_abort(void*, void*) { report_fault("an index out of bounds"); }

// A fiber is reused for the thread of its index in every block.
static void run_fiber() {
    for (;;) {
        yield_to_scheduler(FINISHED);
        thread_function(arguments);
    }
}

static void create_fiber(Fiber& fiber) {
    if (!fiber.stack) fiber.stack = static_cast<char*>(std::malloc(STACK_BYTES));
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack, 0, STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

static void resume_fiber(Fiber& fiber) {
    if (!_setjmp(scheduler)) _longjmp(fiber.context, 1);
}

static bool release_barrier(int first, int count, Status barrier) {
    for (int i = first; i < first + count; ++i) {
        if (fibers[i].status != barrier) return false;
    }
    for (int i = first; i < first + count; ++i) fibers[i].status = READY;
    return true;
}

static bool release_ballot(int first) {
    if (!release_barrier(first, WARP_SIZE, AT_BALLOT)) return false;
    unsigned int& ballot = ballots[first / WARP_SIZE] = 0;
    for (int lane = 0; lane < WARP_SIZE; ++lane) {
        ballot |= unsigned(fibers[first + lane].predicate) << lane;
    }
    return true;
}

static void run_block(int block_size, bool is_descending) {
    for (int i = 0; i < block_size; ++i) fibers[i].status = READY, fibers[i].shuffle_count = 0;
    bool is_any_preempted;
    do {
        is_any_preempted = false;
        // Each warp runs until it blocks, before the next one starts.
        for (int step = 0; step < block_size; step += WARP_SIZE) {
            const int first = is_descending ? block_size - WARP_SIZE - step : step;
            do {
                for (int lane = 0; lane < WARP_SIZE && !fault; ++lane) {
                    const int offset = is_descending ? WARP_SIZE - 1 - lane : lane;
                    threadIdx = {unsigned(first + offset), 0, 0};
                    Fiber& fiber = fibers[threadIdx.x];
                    if (fiber.status == READY) resume_fiber(fiber);
                    is_any_preempted |= fiber.status == READY;
                }
            } while (release_ballot(first) || release_barrier(first, WARP_SIZE, AT_WARP_BARRIER));
        }
    } while (!fault && (is_any_preempted || release_barrier(0, block_size, AT_BLOCK_BARRIER)));
    if (!fault && !release_barrier(0, block_size, FINISHED)) {
        fault = "a barrier that some threads never reach";
    }
}

// Returns an error message if the kernel did something that is invalid on a GPU, else null.
const char* launch_grid(
    void (*run_thread)(void**), void (*poison_shared_memory)(), void** values,
    unsigned int grid_columns, unsigned int grid_rows, int block_size, int is_descending) {
    thread_function = run_thread, arguments = values, fault = nullptr;
    is_preemptive = is_descending;
    gridDim = {grid_columns, grid_rows, 1}, blockDim = {unsigned(block_size), 1, 1};
    for (int i = 0; i < block_size; ++i) threadIdx.x = i, create_fiber(fibers[i]);
    const unsigned long long block_count = 1ull * grid_columns * grid_rows;
    for (unsigned long long step = 0; step < block_count && !fault; ++step) {
        const unsigned long long block = is_descending ? block_count - 1 - step : step;
        blockIdx = {unsigned(block % grid_columns), unsigned(block / grid_columns), 0};
        poison_shared_memory();
        run_block(block_size, is_descending);
    }
    return fault;
}

}  // extern "C"
