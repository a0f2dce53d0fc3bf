// The subset of CUDA C++ that the kernels use. Like NVRTC, it provides no host headers.
#include "float32.h"

#define __CUDA_ARCH__ 750
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
// One block runs at a time, and the launcher poisons this section before each.
#define __shared__ static __attribute__((section("shared_memory")))

struct dim3 {
    unsigned int x, y, z;
};

extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __syncwarp();
unsigned long long shuffle_bits(unsigned int mask, unsigned long long bits, int source_lane);
unsigned int __ballot_sync(unsigned int mask, int predicate);
void preempt_thread();
}

template <class To, class From> inline To bit_cast(From from) {
    To to{};
    __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class T> inline T __shfl_sync(unsigned int mask, T value, int lane) {
    return bit_cast<T>(shuffle_bits(mask, bit_cast<unsigned long long>(value), lane));
}
template <class T> inline T __shfl_xor_sync(unsigned int mask, T value, int lane_mask) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ lane_mask);
}
template <class T> inline T __shfl_down_sync(unsigned int mask, T value, int delta) {
    const int lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane + delta < 32 ? lane + delta : lane);
}

inline int __any_sync(unsigned int mask, int value) { return __ballot_sync(mask, value) != 0; }
inline int __popc(unsigned int x) { return __builtin_popcount(x); }

template <class T> inline T min(T a, T b) { return a < b ? a : b; }
template <class T> inline T atomicAdd(T* address, T value) { return (*address += value) - value; }
// Warps interleave here. Otherwise the first warp would empty a work queue alone.
inline unsigned long long atomicAdd(unsigned long long* address, unsigned long long value) {
    preempt_thread();
    return (*address += value) - value;
}
template <class T> inline T atomicMax(T* address, T value) {
    const T previous = *address;
    *address = previous > value ? previous : value;
    return previous;
}
inline float __uint_as_float(unsigned int x) { return bit_cast<float>(x); }
inline unsigned int __float_as_uint(float x) { return bit_cast<unsigned int>(x); }
inline double __longlong_as_double(long long x) { return bit_cast<double>(x); }
inline long long __double_as_longlong(double x) { return bit_cast<long long>(x); }
template <class T> inline T reverse_bits(T x) {
    T reversed = 0;
    for (unsigned int bit = 0; bit < 8 * sizeof(T); ++bit) {
        reversed = reversed << 1 | (x >> bit & 1);
    }
    return reversed;
}
inline unsigned int __brev(unsigned int x) { return reverse_bits(x); }
inline unsigned long long __brevll(unsigned long long x) { return reverse_bits(x); }

namespace device_math {
#define OVERLOAD(name, parameters, arguments)                                                   \
    inline auto native_##name parameters(NativeFloat) { return __builtin_##name##f arguments; } \
    inline auto native_##name parameters(double) { return __builtin_##name arguments; }         \
    template <class... Ts> auto name(Ts... x) {                                                 \
        return write_result(native_##name(read_operand(x)...));                                 \
    }
#define ONE_PARAMETER(T) (T a)
#define TWO_PARAMETERS(T) (T a, T b)
#define THREE_PARAMETERS(T) (T a, T b, T c)
#define UNARY(name) OVERLOAD(name, ONE_PARAMETER, (a))
#define BINARY(name) OVERLOAD(name, TWO_PARAMETERS, (a, b))
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(cbrt)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
BINARY(copysign) BINARY(fmin) BINARY(fmax) BINARY(atan2) BINARY(pow) BINARY(hypot) BINARY(fmod)
OVERLOAD(fma, THREE_PARAMETERS, (a, b, c))
}  // namespace device_math
using namespace device_math;

// A kernel parameter, for the launcher's checks: its NumPy `dtype.kind` ('V' for a struct), its
// size, and its access: 0 for a value, 'r' for a const pointer, 'w' for a mutable pointer, or 'a'
// for a volatile pointer, which is an abort flag.
struct Parameter {
    char kind, access;
    int size;
};
template <class T> constexpr Parameter parameter = {'V', 0, sizeof(T)};
template <> constexpr Parameter parameter<float> = {'f', 0, 4};
template <> constexpr Parameter parameter<double> = {'f', 0, 8};
template <> constexpr Parameter parameter<int> = {'i', 0, 4};
template <> constexpr Parameter parameter<long long> = {'i', 0, 8};
template <> constexpr Parameter parameter<unsigned int> = {'u', 0, 4};
template <> constexpr Parameter parameter<unsigned long long> = {'u', 0, 8};
template <class T> constexpr Parameter parameter<T*> = {parameter<T>.kind, 'w', sizeof(T)};
template <class T> constexpr Parameter parameter<const T*> = {parameter<T>.kind, 'r', sizeof(T)};
template <class T> constexpr Parameter parameter<volatile T*> = {parameter<T>.kind, 'a', sizeof(T)};

template <class... Ts> int describe_parameters(void (*)(Ts...), Parameter* out) {
    ((*out++ = parameter<Ts>), ...);
    return sizeof...(Ts);
}

template <class... Ts> struct Call {
    // Braces evaluate their arguments from left to right.
    Call(void (*kernel)(Ts...), Ts... arguments) { kernel(arguments...); }
};
template <class... Ts> void call_kernel(void (*kernel)(Ts...), void** arguments) {
    Call<Ts...>{kernel, *static_cast<Ts*>(*arguments++)...};
}

extern "C" char __start_shared_memory[], __stop_shared_memory[];
__attribute__((used)) __shared__ char section_anchor;

extern "C" void poison_shared_memory() {
    __builtin_memset(__start_shared_memory, 0xff, __stop_shared_memory - __start_shared_memory);
}

#define EXPORT(kernel)                                                                         \
    extern "C" int get_parameters(Parameter* out) { return describe_parameters(kernel, out); } \
    extern "C" void run_thread(void** arguments) { call_kernel(kernel, arguments); }
