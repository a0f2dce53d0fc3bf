// The hand-fused peer: the generator, the map and the stores in one kernel. FLOAT_TYPE is float or
// double, and DISTRIBUTION is 0 to 3 for sphere, hemisphere, cosine hemisphere and rotation.
// USE_CURAND selects cuRAND's Philox. Otherwise it is PCG32, with 32 bits for a double too.

struct Uniforms {
    FLOAT_TYPE x, y, z, w;
};

#if USE_CURAND
#include <curand_kernel.h>

struct Generator {
    curandStatePhilox4_32_10_t state;

    __device__ Generator(unsigned long long stream) { curand_init(1, stream, 0, &state); }

    __device__ Uniforms draw_uniforms() {
        if (sizeof(FLOAT_TYPE) == 4) {
            const float4 u = curand_uniform4(&state);
            return {u.x, u.y, u.z, u.w};
        }
        const double2 a = curand_uniform2_double(&state), b = curand_uniform2_double(&state);
        return {FLOAT_TYPE(a.x), FLOAT_TYPE(a.y), FLOAT_TYPE(b.x), FLOAT_TYPE(b.y)};
    }
};
#else
struct Generator {
    unsigned long long state, increment;

    __device__ Generator(unsigned long long stream) : increment(2 * stream + 1) {
        state = increment * 0x9E3779B97F4A7C15ull;
        state ^= state >> 32;
        draw_uniform();
    }

    __device__ FLOAT_TYPE draw_uniform() {
        const unsigned word = (state >> 18 ^ state) >> 27, rotation = state >> 59;
        state = state * 6364136223846793005ull + increment;
        return (word >> rotation | word << (-rotation & 31)) * FLOAT_TYPE(1 / 4294967296.0);
    }

    __device__ Uniforms draw_uniforms() {
        return {draw_uniform(), draw_uniform(), draw_uniform(), draw_uniform()};
    }
};
#endif

__device__ void sincos_2pi(float u, float* sin, float* cos) { sincospif(2 * u, sin, cos); }
__device__ void sincos_2pi(double u, double* sin, double* cos) { sincospi(2 * u, sin, cos); }

__device__ void store_direction(FLOAT_TYPE u1, FLOAT_TYPE u2, FLOAT_TYPE* out) {
    const FLOAT_TYPE z = DISTRIBUTION == 0 ? 1 - 2 * u2 : DISTRIBUTION == 1 ? 1 - u2 : sqrt(1 - u2);
    const FLOAT_TYPE radius = DISTRIBUTION == 2 ? sqrt(u2) : sqrt(1 - z * z);
    FLOAT_TYPE sin, cos;
    sincos_2pi(u1, &sin, &cos);
    out[0] = radius * cos, out[1] = radius * sin, out[2] = z;
}

struct alignas(16) Quaternion {
    FLOAT_TYPE w, x, y, z;
};

extern "C" __global__ void fused(FLOAT_TYPE* out, unsigned long long count) {
    const unsigned long long thread = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    const unsigned long long thread_count = (unsigned long long)gridDim.x * blockDim.x;
    Generator generator(thread);
    const int samples_per_step = DISTRIBUTION == 3 ? 1 : 2;
    for (unsigned long long i = thread; i < count; i += samples_per_step * thread_count) {
        const Uniforms u = generator.draw_uniforms();
        if (DISTRIBUTION == 3) {
            FLOAT_TYPE sin2, cos2, sin3, cos3;
            sincos_2pi(u.y, &sin2, &cos2);
            sincos_2pi(u.z, &sin3, &cos3);
            const FLOAT_TYPE a = sqrt(1 - u.x), b = sqrt(u.x);
            reinterpret_cast<Quaternion*>(out)[i] = {a * cos2, a * sin2, b * sin3, b * cos3};
        } else {
            store_direction(u.x, u.y, out + 3 * i);
            if (i + thread_count < count) store_direction(u.z, u.w, out + 3 * (i + thread_count));
        }
    }
}
