// `float` as CuPy compiles it, with -ftz=true: arithmetic, comparisons and conversions flush
// subnormal inputs and results to 0, while copies keep them. It is a class because the flush
// modes of x86-64 and Arm would flush doubles too.
#define ALWAYS_INLINE __attribute__((always_inline)) inline

typedef float NativeFloat;

ALWAYS_INLINE float flush_subnormal(float x) {
    return __builtin_fabsf(x) < __FLT_MIN__ ? __builtin_copysignf(0, x) : x;
}

template <class T> struct IfDouble {};
template <> struct IfDouble<double> { typedef int type; };

struct Float32 {
    float raw;

    Float32() = default;
    ALWAYS_INLINE constexpr Float32(float x) : raw(x) {}
    template <class T> ALWAYS_INLINE Float32(T x) : raw(flush_subnormal(float(x))) {}
    // Copies from a volatile are templates, so that the class stays trivially copyable.
    template <class = void> ALWAYS_INLINE Float32(const volatile Float32& x) : raw(x.raw) {}
    template <class = void> ALWAYS_INLINE Float32& operator=(const volatile Float32& x) {
        return raw = x.raw, *this;
    }
    // Only widening is implicit, so that `condition ? 0 : x` is not ambiguous.
    template <class T, typename IfDouble<T>::type = 0> ALWAYS_INLINE operator T() const {
        return flush_subnormal(raw);
    }
#define CONVERSION(T) \
    ALWAYS_INLINE explicit operator T() const { return T(flush_subnormal(raw)); }
    typedef unsigned int U32;
    typedef long long I64;
    typedef unsigned long long U64;
    CONVERSION(bool) CONVERSION(int) CONVERSION(U32) CONVERSION(I64) CONVERSION(U64)
#undef CONVERSION
};

ALWAYS_INLINE float read_operand(Float32 x) { return flush_subnormal(x.raw); }
template <class T> ALWAYS_INLINE T read_operand(T x) { return x; }
ALWAYS_INLINE Float32 write_result(float x) { return flush_subnormal(x); }
template <class T> ALWAYS_INLINE T write_result(T x) { return x; }

#define BODY(op) { return write_result(read_operand(a) op read_operand(b)); }
#define OPERATOR(op)                                                          \
    ALWAYS_INLINE auto operator op(Float32 a, Float32 b) BODY(op)             \
    template <class T> ALWAYS_INLINE auto operator op(Float32 a, T b) BODY(op) \
    template <class T> ALWAYS_INLINE auto operator op(T a, Float32 b) BODY(op)
#define ARITHMETIC(op) \
    OPERATOR(op)       \
    template <class T> \
    ALWAYS_INLINE Float32& operator op##=(Float32& a, T b) { return a = a op b; } \
    ALWAYS_INLINE double& operator op##=(double& a, Float32 b) { return a = a op b; }
ARITHMETIC(+) ARITHMETIC(-) ARITHMETIC(*) ARITHMETIC(/)
OPERATOR(<) OPERATOR(<=) OPERATOR(>) OPERATOR(>=) OPERATOR(==) OPERATOR(!=)
#undef BODY
#undef OPERATOR
#undef ARITHMETIC
ALWAYS_INLINE Float32 operator-(Float32 a) { return -read_operand(a); }

// Inline PTX without `.ftz` keeps subnormals. kernels.py rewrites each `asm` to call one of these.
ALWAYS_INLINE Float32 ptx_mul_rn_f32(Float32 a, Float32 b) { return a.raw * b.raw; }
ALWAYS_INLINE double ptx_cvt_f64_f32(Float32 a) { return a.raw; }

#define float Float32
