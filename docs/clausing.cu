// Molecules enter a round hole of radius 1 with a cosine distribution, and leave the wall with a
// cosine distribution about its normal. The fraction that passes through is the Clausing factor.
// cuda_source(CosineHemisphere(), name="lambert") must precede this file.
extern "C" __global__ void clausing(
    unsigned long long* states, int molecule_count, double depth, unsigned long long* passed) {
    const unsigned long long thread = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    unsigned long long state = states[thread], count = 0;
    for (int molecule = 0; molecule < molecule_count; ++molecule) {
        // By symmetry only the radius of the entry point matters.
        double x = sqrt(lambert_uniform(state)), y = 0, z = 0;
        double normal[3] = {0, 0, 1}, d[3];
        for (;;) {
            lambert_sample(state, normal, d);
            // The path meets the wall where a t^2 + 2 b t + c = 0.
            const double a = d[0] * d[0] + d[1] * d[1], b = x * d[0] + y * d[1];
            const double c = fmin(x * x + y * y - 1, 0.0);
            const double t = a > 0 ? (sqrt(b * b - a * c) - b) / a : 2 * depth;
            x += t * d[0], y += t * d[1], z += t * d[2];
            if (!(z > 0 && z < depth)) break;
            normal[0] = -x, normal[1] = -y, normal[2] = 0;
        }
        count += z >= depth;
    }
    states[thread] = state;  // The next launch continues from this state.
    passed[thread] = count;
}
