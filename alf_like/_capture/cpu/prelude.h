// What generated kernels call. It includes no header, which keeps compiling quick.

typedef __INT8_TYPE__ int8;
typedef __UINT8_TYPE__ uint8;
typedef __INT16_TYPE__ int16;
typedef __INT32_TYPE__ int32;
typedef __INT64_TYPE__ int64;
typedef float float32;
typedef double float64;

#define INLINE static inline __attribute__((always_inline))
#define KERNEL static __attribute__((noinline)) int
#define INF __builtin_inf()
#ifdef __clang__
#define SEGMENT __attribute__((optnone)) int
#else
#define SEGMENT __attribute__((optimize("O0"))) int  // A list of calls gains nothing, and is long.
#endif

// These pass a NaN on, as torch does.
template <class T> INLINE T maximum(T a, T b) { return a != a ? a : a > b ? a : b; }
template <class T> INLINE T minimum(T a, T b) { return a != a ? a : a < b ? a : b; }
template <class T> INLINE T choose(bool condition, T a, T b) { return condition ? a : b; }

template <class T> INLINE T absolute(T x) { return x < 0 ? -x : x; }
INLINE float absolute(float x) { return __builtin_fabsf(x); }
INLINE double absolute(double x) { return __builtin_fabs(x); }

template <class T> INLINE T lerp(T start, T end, T weight) {
  bool is_near = absolute(weight) < T(0.5);  // So both ends are exact.
  return choose(is_near, start, end) + choose(is_near, weight, weight - 1) * (end - start);
}

#define FROM_LIBM(name)                                           \
  INLINE float name##_(float x) { return __builtin_##name##f(x); } \
  INLINE double name##_(double x) { return __builtin_##name(x); }
FROM_LIBM(sqrt) FROM_LIBM(log) FROM_LIBM(log1p) FROM_LIBM(expm1) FROM_LIBM(sin) FROM_LIBM(cos)
FROM_LIBM(floor) FROM_LIBM(ceil) FROM_LIBM(trunc) FROM_LIBM(rint) FROM_LIBM(atanh) FROM_LIBM(erf)
INLINE float pow_(float x, float y) { return __builtin_powf(x, y); }
INLINE double pow_(double x, double y) { return __builtin_pow(x, y); }
INLINE double exp_(double x) { return __builtin_exp(x); }
INLINE double tanh_(double x) { return __builtin_tanh(x); }

#ifdef __FP_FAST_FMAF
INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
INLINE float multiply_add(float a, float b, float c) { return a * b + c; }
#endif

// exp and tanh follow whole layers, and the C library's would keep their loops from being
// vectorised. Both write x as n ln 2 + r, with |r| <= ln 2 / 2, and sum the series of exp(r) - 1.
INLINE float reduced_expm1(float x, int32 &n) {
  float whole = __builtin_rintf(x * 1.44269504f);
  float r = (x - whole * 0.693359375f) + whole * 2.12194440e-4f;  // ln 2, in two parts.
  n = (int32)whole;
  float sum = multiply_add(multiply_add(r, 1.f / 5040, 1.f / 720), r, 1.f / 120);
  sum = multiply_add(multiply_add(multiply_add(sum, r, 1.f / 24), r, 1.f / 6), r, 1.f / 2);
  return multiply_add(sum, r * r, r);
}

INLINE float power_of_two(int32 n) {
  union { int32 bits; float value; } result = {(n + 127) << 23};
  return result.value;
}

INLINE float exp_(float x) {
  int32 n;
  float bounded = x > 89.f ? 89.f : x;
  float near_one = 1 + reduced_expm1(bounded < -104.f ? -104.f : bounded, n);
  return near_one * power_of_two(n >> 1) * power_of_two(n - (n >> 1));  // Each stays in range.
}

INLINE float tanh_(float x) {
  int32 n;
  float size = absolute(x);
  float small = reduced_expm1(2 * (size > 10.f ? 10.f : size), n), scale = power_of_two(n);
  float grown = small * scale + (scale - 1);
  return __builtin_copysignf(grown / (grown + 2), x);
}

// These set `fault`, and give a harmless value, where torch would raise an error.
INLINE int64 checked(int64 index, int64 size, int &fault) {
  bool is_outside = (index < 0) | (index >= size);
  fault |= is_outside;
  return is_outside ? 0 : index;
}

INLINE int64 wrapped(int64 index, int64 size, int &fault) {
  return checked(index < 0 ? index + size : index, size, fault);
}

INLINE int64 modulo(int64 a, int64 b, int &fault) {
  fault |= b == 0;
  int64 rest = b == 0 || b == -1 ? 0 : a % b;
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

INLINE int64 quotient(int64 a, int64 b, int &fault) {
  int64 rest = modulo(a, b, fault);
  return b == 0 ? 0 : b == -1 ? 0 - (__UINT64_TYPE__)a : a / b - (rest != a % b);
}
