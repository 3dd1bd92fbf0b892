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

template <class T> INLINE T larger(T a, T b) { return a > b ? a : b; }
template <class T> INLINE T choose(bool condition, T a, T b) { return condition ? a : b; }

template <class T> INLINE T absolute(T x) { return x < 0 ? -x : x; }
INLINE float absolute(float x) { return __builtin_fabsf(x); }
INLINE double absolute(double x) { return __builtin_fabs(x); }

template <class T> INLINE T lerp(T start, T end, T weight) {
  bool is_near = absolute(weight) < T(0.5);  // So both ends are exact.
  return choose(is_near, start, end) + choose(is_near, weight, weight - 1) * (end - start);
}

#define DOUBLE_FROM_LIBM(name) INLINE double name##_(double x) { return __builtin_##name(x); }
#define FROM_LIBM(name) \
  DOUBLE_FROM_LIBM(name) INLINE float name##_(float x) { return __builtin_##name##f(x); }
FROM_LIBM(sqrt) FROM_LIBM(floor) FROM_LIBM(ceil) FROM_LIBM(trunc) FROM_LIBM(rint)
FROM_LIBM(asin) FROM_LIBM(acos) FROM_LIBM(atan) FROM_LIBM(sinh) FROM_LIBM(cosh)
FROM_LIBM(log2) FROM_LIBM(log10) FROM_LIBM(exp2) FROM_LIBM(lgamma)
DOUBLE_FROM_LIBM(exp) DOUBLE_FROM_LIBM(expm1) DOUBLE_FROM_LIBM(log) DOUBLE_FROM_LIBM(log1p)
DOUBLE_FROM_LIBM(sin) DOUBLE_FROM_LIBM(cos) DOUBLE_FROM_LIBM(tan)
DOUBLE_FROM_LIBM(tanh) DOUBLE_FROM_LIBM(atanh) DOUBLE_FROM_LIBM(erf)
#define BINARY_FROM_LIBM(name)                                                 \
  INLINE float name##_(float x, float y) { return __builtin_##name##f(x, y); } \
  INLINE double name##_(double x, double y) { return __builtin_##name(x, y); }
BINARY_FROM_LIBM(pow) BINARY_FROM_LIBM(atan2) BINARY_FROM_LIBM(hypot) BINARY_FROM_LIBM(copysign)

// The C library's functions would keep a loop from being vectorised, so float32 has its own, with
// no branch. Each is within a few units of the last place. The coefficients are minimax fits.

#ifdef __FP_FAST_FMAF
INLINE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
INLINE float multiply_add(float a, float b, float c) { return a * b + c; }
#endif

INLINE float polynomial(float x, float last) { return last; }
template <class... Rest> INLINE float polynomial(float x, float first, Rest... rest) {
  return multiply_add(polynomial(x, rest...), x, first);
}

union Bits { float value; int32 bits; };
INLINE int32 bits_of(float x) { return Bits{x}.bits; }
INLINE float from_bits(int32 bits) { Bits both; both.bits = bits; return both.value; }
INLINE float power_of_two(int32 n) { return from_bits((n + 127) << 23); }

// A NaN stays. Through its bits, the compiler does not make a branch of it for the constant.
INLINE float at_most(float x, float most) {
  int32 is_over = -(x > most);
  return from_bits((bits_of(x) & ~is_over) | (bits_of(most) & is_over));
}
INLINE float within(float x, float low, float high) { return at_most(-at_most(-x, -low), high); }

// Writes x as n ln 2 + r, with |r| <= ln 2 / 2, and returns exp(r) - 1.
INLINE float reduced_expm1(float x, int32 &n) {
  const float rounder = 0x1.8p23f;  // Adding it leaves a whole number, in the lowest bits.
  float shifted = multiply_add(x, 1.44269504f, rounder), whole = shifted - rounder;
  float r = multiply_add(whole, 2.12194440e-4f, multiply_add(whole, -0.693359375f, x));
  n = bits_of(shifted) - bits_of(rounder);
  float q = polynomial(r, 0.49999997f, 0.16666542f, 0.0416672044f, 0.00836669467f, 0.00138824969f);
  return multiply_add(q, r * r, r);
}

INLINE float exp_(float x) {
  int32 n, kept = ~-(x < -104);  // A masked score gives 0 with no underflow, which can be slow.
  float near_one = 1 + reduced_expm1(from_bits(bits_of(at_most(x, 89)) & kept), n);
  float result = near_one * power_of_two(n >> 1) * power_of_two(n - (n >> 1));  // Both in range.
  return from_bits(bits_of(result) & kept);
}

INLINE float expm1_(float x) {
  int32 n;
  float small = reduced_expm1(within(x, -20, 89), n), half = power_of_two(n - 1);
  return choose(absolute(x) < 1e-30f, x, 2 * multiply_add(small, half, half - 0.5f));
}

// With |x| = n ln 2 / 2 + r, it adds the angles whose tanh are (2^n - 1) / (2^n + 1) and, by
// Lambert's continued fraction, p / q. That takes one division.
INLINE float tanh_(float x) {
  const float rounder = 0x1.8p23f + 127;  // The lowest bits become the exponent of 2^n.
  float size = at_most(absolute(x), 10), shifted = multiply_add(size, 2.88539008f, rounder);
  float r = multiply_add(shifted - rounder, -0.34657359f, size), z = r * r;
  float p = r * polynomial(z, 1.f, 1.f / 15), q = polynomial(z, 1.f, 0.4f);
  float power = from_bits(bits_of(shifted) << 23), a = power - 1, b = power + 1;
  return copysign_(multiply_add(a, q, b * p) / multiply_add(b, q, a * p), x);
}

// With x = 2^n (1 + f) and 1 + f within a factor of sqrt 2 of 1, log(1 + f) = 2 atanh(f / (2 + f)).
INLINE float log_(float x) {
  bool is_tiny = x < 0x1p-126f;
  int32 bits = bits_of(x * choose(is_tiny, 0x1p23f, 1.f)), n = (bits - bits_of(0.70710678f)) >> 23;
  float f = from_bits(bits - (n << 23)) - 1, s = f / (2 + f), z = s * s;
  float rest = z * polynomial(z, 0.666667759f, 0.399775237f, 0.298722237f);
  float result = multiply_add(n - choose(is_tiny, 23.f, 0.f), 0.693147181f, f - s * (f - rest));
  float at_edge = choose(x == 0, -float(INF), choose(x < 0, __builtin_nanf(""), x));
  return choose((x > 0) & (x < float(INF)), result, at_edge);
}

INLINE float log1p_(float x) {
  float sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return copysign_(log_(sum) + choose(lost == lost, lost, 0.f), x);
}

INLINE float atanh_(float x) {
  return copysign_(0.5f * log1p_(2 * absolute(x) / (1 - absolute(x))), x);
}

INLINE float erf_(float x) {
  float size = at_most(absolute(x), 3.92f), z = size * size;
  float above = polynomial(z, 1.12837911f, 0.190408424f, 0.0527489632f, 0.00376569596f,
                           0.000284883572f, 2.05005949e-06f);
  float below = polynomial(z, 1.f, 0.502077818f, 0.114109904f, 0.014969375f, 0.00116255297f,
                           3.80914717e-05f);
  return copysign_(choose(size == 3.92f, 1.f, at_most(size * above / below, 1)), x);
}

// x / (2 pi), less the nearest whole number. The constant comes in pieces of 29 bits, whose
// products with x are exact, so the result is right however large x is.
INLINE double fraction(double x) { return x - rint_(x); }
INLINE double turns(double x) {
  double sum = fraction(fraction(x * 0x1.45f306dp-3) + fraction(x * 0x1.9391054p-32));
  sum = fraction(sum + fraction(x * 0x1.4fe13abp-61) + fraction(x * 0x1.d1f534dp-90));
  return fraction(sum + fraction(x * 0x1.b81b6c5p-119) + x * 0x1.5993c439041fep-150);
}

INLINE float sine_within_a_quarter(double turn) {
  float r = turn * 6.283185307179586, z = r * r;
  float sum = polynomial(z, -0.166666597f, 0.00833306648f, -0.000198096008f, 2.60577599e-06f);
  return within(multiply_add(sum, z * r, r), -1, 1);
}

INLINE float sin_(float x) {
  double turn = turns(absolute(x)), size = absolute(turn);
  double near = copysign_(choose(size > 0.25, 0.5 - size, size), turn);
  return sine_within_a_quarter(near) * copysign_(1.f, x);
}
INLINE float cos_(float x) { return sine_within_a_quarter(0.25 - absolute(turns(x))); }
INLINE float tan_(float x) { return sin_(x) / cos_(x); }

template <class T> INLINE T normal_below(T x) {
  return T(0.5) * (1 + erf_(x * T(0.7071067811865476)));
}
template <class T> INLINE T gelu(T x) { return x * normal_below(x); }
template <class T> INLINE T gelu_slope(T x) {
  return normal_below(x) + x * T(0.3989422804014327) * exp_(T(-0.5) * x * x);
}

template <class T> INLINE T gelu_gate(T x) {
  return tanh_(T(0.7978845608028654) * (x + T(0.044715) * x * x * x));
}
template <class T> INLINE T tanh_gelu(T x) { return T(0.5) * x * (1 + gelu_gate(x)); }
template <class T> INLINE T tanh_gelu_slope(T x) {
  T gate = gelu_gate(x), inner_slope = T(0.7978845608028654) * (1 + T(3 * 0.044715) * x * x);
  return T(0.5) * (1 + gate + x * (1 - gate * gate) * inner_slope);
}

// Division with a remainder. `modulo` and `quotient` round down, as Python does.

INLINE double fmod_(double a, double b) { return __builtin_fmod(a, b); }
INLINE float fmod_(float a, float b) {
  double whole = trunc_(double(a) / b), rest = a - whole * b;  // Exact, for a moderate quotient.
  bool is_moderate = absolute(whole) < 0x1p28 && rest == rest;
  return is_moderate ? copysign_(float(rest), a) : __builtin_fmodf(a, b);
}

template <class T> INLINE bool is_rounded_up(T rest, T b) {
  return (rest != 0) & ((rest < 0) != (b < 0));
}

template <class T> INLINE T modulo(T a, T b) {
  T rest = fmod_(a, b);
  return choose(is_rounded_up(rest, b), rest + b, rest);
}

template <class T> INLINE T quotient(T a, T b) {
  T rest = fmod_(a, b), near = (a - rest) / b - is_rounded_up(rest, b), whole = floor_(near);
  return b == 0 ? a / b : near == 0 ? copysign_(T(0), a / b) : whole + (near - whole > T(0.5));
}

// A shift by a negative count, or by too many bits, moves all bits out.
template <class T> INLINE bool is_shift(T count) { return count >= 0 && count < T(8 * sizeof(T)); }
template <class T> INLINE T shift_left(T a, T n) { return is_shift(n) ? a << n : 0; }
template <class T> INLINE T shift_right(T a, T n) { return is_shift(n) ? a >> n : -(a < 0); }

// These set `fault`, and give a harmless value, where torch would raise an error.
INLINE int64 checked(int64 index, int64 size, int &fault) {
  bool is_outside = (index < 0) | (index >= size);
  fault |= is_outside;
  return is_outside ? 0 : index;
}

INLINE int64 wrapped(int64 index, int64 size, int &fault) {
  return checked(index < 0 ? index + size : index, size, fault);
}

INLINE int64 leftover(int64 a, int64 b, int &fault) {
  fault |= b == 0;
  return b == 0 || b == -1 ? 0 : a % b;
}

INLINE int64 modulo(int64 a, int64 b, int &fault) {
  int64 part = leftover(a, b, fault);
  return is_rounded_up(part, b) ? part + b : part;
}

INLINE int64 quotient(int64 a, int64 b, int &fault) {
  int64 part = leftover(a, b, fault);
  return b == 0 ? 0 : b == -1 ? 0 - (__UINT64_TYPE__)a : a / b - is_rounded_up(part, b);
}
