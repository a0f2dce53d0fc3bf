// CuPy compiles with float32 subnormals flushed to 0, which would change the direction of a very
// short vector. These instructions scale and widen an array's elements without flushing, and are
// no slower.
#ifndef GPUSAMPLE_SUBNORMAL
#define GPUSAMPLE_SUBNORMAL

namespace gpusample {

__device__ __forceinline__ float multiply_no_ftz(float a, float b) {
    float product = a * b;
#ifdef __CUDA_ARCH__
    asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
#endif
    return product;
}

__device__ __forceinline__ double widen_no_ftz(float narrow) {
    double wide = narrow;
#ifdef __CUDA_ARCH__
    asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(narrow));
#endif
    return wide;
}

}  // namespace gpusample

#endif
