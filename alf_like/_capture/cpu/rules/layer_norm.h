// Layer norm on M contiguous rows of N numbers. All passes over a row are made while it is in the
// first cache, where separate loops would fetch the whole matrix again for each.

namespace layer_norm {

#ifdef __AVX__
constexpr long LANES = 8;
#else
constexpr long LANES = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

// Of the N numbers in the vectors `term(0)`, `term(1)`, ... N is a multiple of 32.
template <long N, class Term> INLINE float average(Term term) {
  Vector a = {}, b = {}, c = {}, d = {};
  for (long i = 0; i < N / LANES; i += 4)
    a += term(i), b += term(i + 1), c += term(i + 2), d += term(i + 3);
  a = (a + b) + (c + d);
  float parts[4];
  _Pragma("GCC unroll 4") for (int i = 0; i < 4; i++)
    parts[i] = LANES == 4 ? a[i] : a[i] + a[i + LANES / 2];
  return ((parts[0] + parts[2]) + (parts[1] + parts[3])) * (1.f / N);
}

template <long M, long N> INLINE void moments(const float *input, float *mean, float *variance) {
  for (long row = 0; row < M; row++) {
    const Vector *x = (const Vector *)(input + row * N);
    float center = mean[row] = average<N>([=](long i) { return x[i]; });
    variance[row] = average<N>([=](long i) { return (x[i] - center) * (x[i] - center); });
  }
}

// With `ADDS`, it also adds to the gradients of the weight and the bias.
template <long M, long N, bool ADDS>
INLINE void gradients(const float *input, const float *gradient, const float *weight,
                      const float *mean, const float *rstd, float *for_input,
                      float *for_weight = 0, float *for_bias = 0) {
  const Vector *w = (const Vector *)weight;
  for (long row = 0; row < M; row++) {
    const Vector *x = (const Vector *)(input + row * N), *g = (const Vector *)(gradient + row * N);
    const float center = mean[row], scale = rstd[row];
    float level = average<N>([=](long i) { return g[i] * w[i]; });
    float slope = average<N>([=](long i) { return g[i] * w[i] * (x[i] - center); }) * scale;
    for (long i = 0; i < N / LANES; i++) {
      Vector standard = (x[i] - center) * scale, each = g[i];
      ((Vector *)(for_input + row * N))[i] = (each * w[i] - level - standard * slope) * scale;
      if (ADDS) ((Vector *)for_weight)[i] += each * standard, ((Vector *)for_bias)[i] += each;
    }
  }
}

}  // namespace layer_norm
