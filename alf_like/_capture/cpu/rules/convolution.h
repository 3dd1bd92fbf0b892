// The loop of a convolution and of both its gradients. Tables of offsets stand for the windows, so
// no copy of them is made (Dukhan, 2019).

namespace convolution {

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
constexpr int PANEL = 16, ROWS = 6;
constexpr long DEPTH = 512;  // Summing in parts keeps precision, and keeps `b` in the cache.

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define UNROLLED _Pragma("GCC unroll 8")
#ifdef __clang__
#define FUSING
#else
#define FUSING __attribute__((optimize("fp-contract=fast")))
#endif

// Its element (i, j) is `data[rows[i] + columns[j]]`.
struct Matrix {
  float *data;
  const int32 *rows, *columns;
};

// c = a @ b, or c += a @ b, in which case places of `c` may repeat. `a` is [m, depth]. A column of
// `b` and of `c` is a panel of contiguous numbers. A tile takes GROUP of the n panels at once.
template <int GROUP>
FUSING static __attribute__((noinline)) void tiles(long m, long n, long depth, Matrix a, float *b,
                                                   long b_row, long b_panel, Matrix c, bool adds) {
#ifdef __clang__
#pragma clang fp contract(fast)
#endif
  constexpr int PARTS = PANEL / LANES, VECTORS = GROUP * PARTS;
  for (long first = 0; first < depth; first += DEPTH, adds = true)
    for (long i = 0; i < m; i += ROWS)
      for (long j = 0; j < n; j += GROUP) {
        const float *left[ROWS], *right = b + first * b_row + j * b_panel;
        UNROLLED for (int r = 0; r < ROWS; r++) left[r] = a.data + a.rows[minimum(i + r, m - 1)];
        Vector sums[ROWS][VECTORS] = {};
        const int32 *term = a.columns + first, *end = a.columns + minimum(first + DEPTH, depth);
        do {
          UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[r][v] += left[r][*term] * ((Vector *)(right + v / PARTS * b_panel))[v % PARTS];
          right += b_row;
        } while (++term < end);
        UNROLLED for (int r = 0; r < ROWS; r++) if (i + r < m)
          UNROLLED for (int v = 0; v < VECTORS; v++) {
            float *panel = c.data + c.rows[i + r] + c.columns[j + v / PARTS];
            Vector &out = ((Vector *)panel)[v % PARTS];
            out = adds ? out + sums[r][v] : sums[r][v];
          }
      }
}

template <long N, class... Rest> INLINE void multiply(long m, Rest... rest) {
  tiles<LANES == PANEL && N % 2 == 0 ? 2 : 1>(m, N, rest...);
}

}  // namespace convolution
