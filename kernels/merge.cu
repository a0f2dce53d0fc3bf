// The grid-level stage of a reduction: five levels of the binary tree on the records' index.
//
// `records` is [series][record][FIELD_COUNT], with one series for each row and output. A warp
// merges 32 adjacent records of one series into lane 0. The host repeats the launch until each
// series has one record.
//
// The host generates BLOCK_SIZE and merge_fields(), whose input is two consecutive records.

extern "C" __global__ void __launch_bounds__(BLOCK_SIZE) merge(
    const double* records, const u64 series_count, const u64 record_count, double* merged) {
    const int lane = threadIdx.x % WARP_SIZE;
    const u64 warp = ((u64)blockIdx.x * BLOCK_SIZE + threadIdx.x) / WARP_SIZE;
    const u64 warps_per_series = (record_count + WARP_SIZE - 1) / WARP_SIZE;
    if (warp >= series_count * warps_per_series) return;  // The whole warp exits together.

    const u64 index = warp % warps_per_series * WARP_SIZE + lane;
    const u64 series = warp / warps_per_series;
    const double* const source =
        records + (series * record_count + min(index, record_count - 1)) * FIELD_COUNT;
    double pair[2 * FIELD_COUNT];
#pragma unroll
    for (int field = 0; field < FIELD_COUNT; ++field) pair[field] = source[field];

#pragma unroll 1
    for (int stride = 1; stride < WARP_SIZE; stride *= 2) {
#pragma unroll
        for (int field = 0; field < FIELD_COUNT; ++field) {
            pair[FIELD_COUNT + field] = __shfl_down_sync(FULL_MASK, pair[field], stride);
        }
        if (lane % (2 * stride) == 0 && index + stride < record_count) merge_fields(pair, pair);
    }
    if (lane == 0) {
#pragma unroll
        for (int field = 0; field < FIELD_COUNT; ++field) {
            merged[warp * FIELD_COUNT + field] = pair[field];
        }
    }
}
