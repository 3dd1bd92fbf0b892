// Copies a matrix whose rows are contiguous into one whose columns are.

namespace transpose {

typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

template <int A, int B, int C, int D> INLINE Quad pick(Quad x, Quad y) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, A, B, C, D);
#else
  typedef int Order __attribute__((vector_size(16)));
  return __builtin_shuffle(x, y, Order{A, B, C, D});
#endif
}

template <long FROM, long TO> INLINE void square(const float *from, float *to) {
  Quad a = *(Quad *)from, b = *(Quad *)(from + FROM);
  Quad c = *(Quad *)(from + 2 * FROM), d = *(Quad *)(from + 3 * FROM);
  Quad low_ab = pick<0, 4, 1, 5>(a, b), high_ab = pick<2, 6, 3, 7>(a, b);
  Quad low_cd = pick<0, 4, 1, 5>(c, d), high_cd = pick<2, 6, 3, 7>(c, d);
  *(Quad *)to = pick<0, 1, 4, 5>(low_ab, low_cd);
  *(Quad *)(to + TO) = pick<2, 3, 6, 7>(low_ab, low_cd);
  *(Quad *)(to + 2 * TO) = pick<0, 1, 4, 5>(high_ab, high_cd);
  *(Quad *)(to + 3 * TO) = pick<2, 3, 6, 7>(high_ab, high_cd);
}

// `from` is [M, N], both at least 4. FROM and TO are the strides that are not 1. Lines that lie far
// apart compete for the cache, so the inner loop runs along those. The last squares may overlap.
template <long M, long N, long FROM, long TO> INLINE void copy(const float *from, float *to) {
  constexpr long BLOCK = (FROM > TO ? TO : FROM) % 128 ? 64 : 16;
  constexpr long OUTER = FROM > TO ? M : N, INNER = FROM > TO ? N : M;
  for (long first = 0; first < INNER; first += BLOCK)
    for (long outer = 0; outer < OUTER; outer += 4)
      for (long inner = first; inner < minimum(first + BLOCK, INNER); inner += 4) {
        long u = minimum(outer, OUTER - 4), v = INNER % 4 ? minimum(inner, INNER - 4) : inner;
        long i = FROM > TO ? u : v, j = FROM > TO ? v : u;
        square<FROM, TO>(from + i * FROM + j, to + j * TO + i);
      }
}

}  // namespace transpose
