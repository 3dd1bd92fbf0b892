// The float32 matrix product of compiled graphs, for one thread.
//
// At the sizes of RL networks a BLAS spends much of its time on dispatch and packing, and MKL does
// not use its best kernels on AMD processors. This follows Goto and van de Geijn (2008), in the
// vector extensions of GCC and Clang. The order of its sums depends on shapes and strides alone.

#if defined(__AVX512F__) && !defined(LANES)
#define LANES 16
#elif defined(__AVX__) && !defined(LANES)
#define LANES 8
#elif !defined(LANES)
#define LANES 4
#endif

#if LANES == 16 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#define UNROLL _Pragma("GCC unroll 16")
#define INLINE inline __attribute__((always_inline))
#define APART __attribute__((noinline))

namespace {

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

// A tile of `c` fills three quarters of the registers.
constexpr long TILE_ROWS = 6, TILE_VECTORS = REGISTERS / 8, TILE_COLUMNS = TILE_VECTORS * LANES;
constexpr long DEPTH = LANES == 16 ? 128 : 256;  // A panel of `b` fits the first cache.
constexpr long BLOCK_ROWS = 43 * TILE_ROWS;      // A block of `a` fits the second.
constexpr long STAGGERED = DEPTH + 16;           // Rows so far apart share no cache set.
constexpr long IN_FLIGHT = 8;                    // So many separate sums keep a core busy.
constexpr long FEW = 8;

struct Matrix {
  float *data;
  long row, column;  // Strides.
  float &at(long i, long j) const { return data[i * row + j * column]; }
  Vector *vectors(long i, long j = 0) const { return (Vector *)(data + i * row + j); }
  Matrix from(long i, long j) const { return {data ? &at(i, j) : data, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

// c = start + a @ b, for `a` of [m, k]. `start` may be null, or `c` itself.
struct Product {
  long m, n, k;
  Matrix a, b, start, c;

  INLINE Product rows(long i, long count) const {
    return {count, n, k, a.from(i, 0), b, start.from(i, 0), c.from(i, 0)};
  }
  INLINE Product columns(long j, long count) const {
    return {m, count, k, a, b.from(0, j), start.from(0, j), c.from(0, j)};
  }
  INLINE Product terms(long first, long count) const {
    return {m, n, count, a.from(0, first), b.from(first, 0), first ? c : start, c};
  }
  // A tile for one row would be no faster, and GCC may round its single chain of sums differently.
  INLINE Product row_repeated(long i) const {
    Product p = rows(i, 1);
    p.a.row = p.start.row = p.c.row = 0;
    return p;
  }
  INLINE Product transposed() const {
    return {n, m, k, b.transposed(), a.transposed(), start.transposed(), c.transposed()};
  }
  bool has_contiguous_rows() const { return c.column == 1 && (!start.data || start.column == 1); }
};

long least(long a, long b) { return a < b ? a : b; }

void in_blocks(const Product &p, long depth, void (*part)(Product)) {
  for (long i = 0; i < p.m; i += BLOCK_ROWS)
    for (long first = 0; first < p.k; first += depth)
      part(p.rows(i, least(BLOCK_ROWS, p.m - i)).terms(first, least(depth, p.k - first)));
}

// Shuffles.

template <int... LANE> struct Lanes {
  static INLINE Integers numbers() { return Integers{LANE...}; }

  // The even or the odd parts of `x`, and then those of `y`. The parts are the quads, or else the
  // numbers within each quad.
  template <bool OF_QUADS, int ODD> static INLINE Vector alternate(Vector x, Vector y) {
#define SOURCE                                  \
  (OF_QUADS ? LANE / 4 * 8 + ODD * 4 + LANE % 4 \
            : LANE / 2 % 2 * LANES + LANE / 4 * 4 + LANE % 2 * 2 + ODD)
#ifdef __clang__
    return __builtin_shufflevector(x, y, SOURCE...);
#else
    return __builtin_shuffle(x, y, Integers{SOURCE...});
#endif
  }
};
#if LANES == 16
typedef Lanes<0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15> All;
#elif LANES == 8
typedef Lanes<0, 1, 2, 3, 4, 5, 6, 7> All;
#else
typedef Lanes<0, 1, 2, 3> All;
#endif

template <int DISTANCE = 1> INLINE void transpose(Vector *square) {
  UNROLL for (int i = 0; i < LANES; i++) {
    if (i & DISTANCE) continue;
    Vector x = square[i], y = square[i + DISTANCE];
    square[i] = All::alternate<DISTANCE >= 4, 0>(x, y);
    square[i + DISTANCE] = All::alternate<DISTANCE >= 4, 1>(x, y);
  }
  if constexpr (2 * DISTANCE < LANES) transpose<2 * DISTANCE>(square);
}

INLINE Vector add_neighbours(Vector x, Vector y) {
  return All::alternate<false, 0>(x, y) + All::alternate<false, 1>(x, y);
}

// The sum of each of four vectors.
INLINE Quad totals(Vector a, Vector b, Vector c, Vector d) {
  Vector parts = add_neighbours(add_neighbours(a, b), add_neighbours(c, d));
  Quad sums = {parts[0], parts[1], parts[2], parts[3]};
  UNROLL for (int i = 4; i < LANES; i += 4)
    sums += Quad{parts[i], parts[i + 1], parts[i + 2], parts[i + 3]};
  return sums;
}

// Copies. The last vector of a row may overlap the one before it.

APART void copy(long rows, long columns, Matrix from, Matrix to) {
  if (to.column != 1 && to.row == 1) return copy(columns, rows, from.transposed(), to.transposed());
  bool has_vectors = to.column == 1 && columns >= LANES;
  if (has_vectors && from.column == 1) {
    for (long i = 0; i < rows; i++)
      for (long j = 0; j < columns; j += LANES)
        *to.vectors(i, least(j, columns - LANES)) = *from.vectors(i, least(j, columns - LANES));
  } else if (has_vectors && from.row == 1 && rows >= LANES) {
    for (long next_j = 0; next_j < columns; next_j += LANES)
      for (long next_i = 0; next_i < rows; next_i += LANES) {
        long i = least(next_i, rows - LANES), j = least(next_j, columns - LANES);
        Vector square[LANES];
        UNROLL for (int v = 0; v < LANES; v++) square[v] = *from.transposed().vectors(j + v, i);
        transpose(square);
        UNROLL for (int v = 0; v < LANES; v++) *to.vectors(i + v, j) = square[v];
      }
  } else {
    if (rows > columns) {
      long longer = rows;
      rows = columns, columns = longer, from = from.transposed(), to = to.transposed();
    }
    for (long i = 0; i < rows; i++)
      _Pragma("GCC unroll 4") for (long j = 0; j < columns; j++) to.at(i, j) = from.at(i, j);
  }
}

// Copy `from` into rows of WIDTH, padded with zeros.
template <long WIDTH> Matrix pack(long rows, long columns, Matrix from, float *memory) {
  Matrix to{memory, WIDTH, 1};
  if (from.column == 1 && columns == WIDTH) {
    for (long i = 0; i < rows; i++)
      UNROLL for (int v = 0; v < WIDTH / LANES; v++) to.vectors(i)[v] = from.vectors(i)[v];
    return to;
  }
  if (columns < WIDTH) __builtin_memset(memory, 0, 4 * rows * WIDTH);
  copy(rows, columns, from, to);
  return to;
}

// Room for a copy of a block of `a`, which would be too much for a small stack.
APART float *block_memory() {
  alignas(64) static thread_local float memory[BLOCK_ROWS * STAGGERED];
  return memory;
}

// Vectors along the rows of `c`.

// For the rows from `first` to `stop`, which make whole tiles.
template <int ROWS, int VECTORS> APART void tiles(const Product &p, long first, long stop) {
  const long a_row = p.a.row, a_step = p.a.column, b_step = p.b.row, depth = p.k;
  for (; first < stop; first += ROWS) {
    Vector sums[ROWS][VECTORS];
    UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int v = 0; v < VECTORS; v++)
      sums[i][v] = p.start.data ? p.start.vectors(first + i)[v] : Vector{};
    const float *left = &p.a.at(first, 0), *right = p.b.data;
    _Pragma("GCC unroll 2") for (long k = depth; k; k--, left += a_step, right += b_step)
      UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int v = 0; v < VECTORS; v++)
        sums[i][v] += left[i * a_row] * ((const Vector *)right)[v];
    Matrix c = p.c.from(first, 0);
    UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int v = 0; v < VECTORS; v++)
      c.vectors(i)[v] = sums[i][v];
  }
}

template <int VECTORS = TILE_VECTORS> void panel(const Product &p) {
  if constexpr (VECTORS > 1)
    if (p.n <= (VECTORS - 1) * LANES) return panel<VECTORS - 1>(p);
  long done = p.m - p.m % TILE_ROWS;
  if (done && (p.m - done == 1 || p.m - done == 2)) done -= TILE_ROWS;  // 4 + 4 beats 6 + 2.
  if (done) tiles<TILE_ROWS, VECTORS>(p, 0, done);
  if (p.m - done > TILE_ROWS) tiles<4, VECTORS>(p, done, done + 4), done += 4;
  switch (p.m - done) {
    case 5: return tiles<5, VECTORS>(p, done, p.m);
    case 4: return tiles<4, VECTORS>(p, done, p.m);
    case 3: return tiles<3, VECTORS>(p, done, p.m);
    case 2: return tiles<2, VECTORS>(p, done, p.m);
    case 1: return tiles<2, VECTORS>(p.row_repeated(done), 0, 2);
  }
}

void dense_block(Product block) {
  alignas(64) float panel_memory[DEPTH * TILE_COLUMNS];
  constexpr long EDGE_ROWS = 8 * TILE_ROWS;
  alignas(64) float edge[EDGE_ROWS * TILE_COLUMNS];
  // With longer steps, the cache lines of a tile's part of `a` evict each other.
  if (block.a.column >= 128 && block.m > TILE_ROWS && block.n > 2 * TILE_COLUMNS) {
    Matrix near{block_memory(), STAGGERED, 1};
    copy(block.m, block.k, block.a, near);
    block.a = near;
  }
  for (long j = 0; j < block.n; j += TILE_COLUMNS) {
    Product p = block.columns(j, least(TILE_COLUMNS, block.n - j));
    bool is_whole = p.n % LANES == 0;
    if (p.m > FEW || p.b.column != 1 || !is_whole)
      p.b = pack<TILE_COLUMNS>(p.k, p.n, p.b, panel_memory);
    if (is_whole && p.has_contiguous_rows()) {
      panel(p);
      continue;
    }
    for (long i = 0; i < p.m; i += EDGE_ROWS) {
      Product part = p.rows(i, least(EDGE_ROWS, p.m - i));
      Matrix c = part.c;
      if (part.start.data) part.start = pack<TILE_COLUMNS>(part.m, p.n, part.start, edge);
      part.c = {edge, TILE_COLUMNS, 1};
      panel(part);
      copy(part.m, p.n, part.c, c);
    }
  }
}

// One or two rows need a wider tile. It returns how many columns it has done.
template <int ROWS> long wide_tiles(const Product &p) {
  constexpr long WIDTH = IN_FLIGHT / ROWS * LANES;
  if (p.b.column != 1 || !p.has_contiguous_rows()) return 0;
  for (long j = 0; j + WIDTH <= p.n; j += WIDTH)
    tiles<ROWS, WIDTH / LANES>(p.columns(j, WIDTH), 0, ROWS);
  return p.n - p.n % WIDTH;
}

// Vectors along the sum, for contiguous rows of `a` and a few contiguous columns of `b`.

// GCC would load it again for each use.
INLINE Vector load_once(const Vector *from) {
  Vector x = *from;
#if (LANES == 16 && defined(__AVX512F__)) || (LANES == 8 && defined(__AVX__))
  asm("" : "+v"(x));
#endif
  return x;
}

// For the rows from `first` to `stop`, four at a time.
template <int COLUMNS> APART void inner_products(const Product &whole, long first, long stop) {
  const Product p = whole;
  const Matrix right = p.b.transposed();
  const long last = p.k - LANES, rest = p.k % LANES;
  for (; first < stop; first += 4) {
    const Matrix left = p.a.from(first, 0);
    Vector sums[COLUMNS][4] = {};
    for (long k = 0; k <= last; k += LANES) {
      Vector x[4];
      UNROLL for (int i = 0; i < 4; i++)
        x[i] = COLUMNS > 1 ? load_once(left.vectors(i, k)) : *left.vectors(i, k);
      UNROLL for (int j = 0; j < COLUMNS; j++) {
        Vector y = load_once(right.vectors(j, k));
        UNROLL for (int i = 0; i < 4; i++) sums[j][i] += x[i] * y;
      }
    }
    if (rest) {
      Integers is_new = All::numbers() >= int(LANES - rest);
      UNROLL for (int i = 0; i < 4; i++) UNROLL for (int j = 0; j < COLUMNS; j++) {
        Vector terms = *left.vectors(i, last) * *right.vectors(j, last);
        sums[j][i] += (Vector)((Integers)terms & is_new);
      }
    }
    UNROLL for (int j = 0; j < COLUMNS; j++) {
      Quad quad = totals(sums[j][0], sums[j][1], sums[j][2], sums[j][3]);
      if (const Matrix s = p.start.from(first, j); s.data)
        quad += s.row == 1 ? *(Quad *)s.data : Quad{s.at(0, 0), s.at(1, 0), s.at(2, 0), s.at(3, 0)};
      if (p.c.row == 1) *(Quad *)&p.c.at(first, j) = quad;
      else UNROLL for (int i = 0; i < 4; i++) p.c.at(first + i, j) = quad[i];
    }
  }
}

void inner_products(const Product &p, long first, long stop) {
  long j = 0;
  for (; j + TILE_VECTORS <= p.n; j += TILE_VECTORS)
    inner_products<TILE_VECTORS>(p.columns(j, TILE_VECTORS), first, stop);
  for (; j + 2 <= p.n; j += 2) inner_products<2>(p.columns(j, 2), first, stop);
  if (j < p.n) inner_products<1>(p.columns(j, 1), first, stop);
}

void by_few_columns(const Product &p) {
  long fours = p.m - p.m % 4;
  long rows = p.n > 2 ? (4096 / p.k + 4) & ~3 : fours;  // So many stay in the first cache.
  for (long i = 0; i < fours; i += rows) inner_products(p, i, least(i + rows, fours));
  for (long i = fours; i < p.m; i++) inner_products(p.row_repeated(i), 0, 4);
}

void by_few_strided_columns(Product p) {
  if (p.k < LANES) return dense_block(p);
  alignas(64) float memory[FEW * DEPTH];
  Matrix columns{memory, 1, DEPTH};
  copy(p.k, p.n, p.b, columns);
  p.b = columns;
  by_few_columns(p);
}

// After a ReLU, and in the gradient before one, much of `a` is zero. Leaving out those terms keeps
// the others in their order, so the result is the same number for number.

// Each term loads from the panel, so that must leave room in a first cache of 32 kB.
constexpr long SPARSE_DEPTH = LANES == 16 ? 48 : 64, SPARSE_COLUMNS = IN_FLIGHT * LANES;
typedef unsigned long long Bits;  // One for each term.

INLINE Bits non_zero(Vector x) {
#if LANES == 16 && defined(__AVX512F__)
  return __builtin_ia32_cmpps512_mask(x, Vector{}, /* not equal, or NaN */ 4, 0xffff, 4);
#elif LANES == 8 && defined(__AVX__)
  return __builtin_ia32_movmskps256((Vector)(x != 0));
#else
  Bits bits = 0;
  for (int i = 0; i < LANES; i++) bits |= Bits(x[i] != 0) << i;
  return bits;
#endif
}

INLINE Bits non_zero(const Vector *row) {
  Bits bits = 0;
  UNROLL for (int v = 0; v < SPARSE_DEPTH / LANES; v++) bits |= non_zero(row[v]) << v * LANES;
  return bits;
}

bool is_finite(long rows, Matrix panel) {
  Vector zeros[IN_FLIGHT] = {};
  for (long i = 0; i < rows; i++)
    UNROLL for (int v = 0; v < IN_FLIGHT; v++) zeros[v] += panel.vectors(i)[v] * 0.f;
  UNROLL for (int v = 1; v < IN_FLIGHT; v++) zeros[0] += zeros[v];
  return !non_zero(zeros[0]);
}

APART void sparse_panel(const Product &whole) {
  const Product p = whole;
  // Zero times infinity or NaN is not zero.
  const Bits always = is_finite(p.k, p.b) ? 0 : ~Bits(0) >> (64 - p.k);
  Bits next = non_zero(p.a.vectors(0));
  for (long i = 0; i < p.m; i++) {
    Bits terms = next | always;
    next = non_zero(p.a.vectors(least(i + 1, p.m - 1)));
    const float *left = p.a.data + i * p.a.row;
    Vector sums[IN_FLIGHT], *out = p.c.vectors(i);
    UNROLL for (int v = 0; v < IN_FLIGHT; v++)
      sums[v] = p.start.data ? p.start.vectors(i)[v] : Vector{};
    UNROLL for (int j = 0; j < SPARSE_COLUMNS; j += 16)
      __builtin_prefetch((float *)out + 2 * p.c.row + j, 1);
    UNROLL for (int k = 0; k < SPARSE_DEPTH; k += 16) __builtin_prefetch(left + 3 * p.a.row + k);
    for (; terms; terms &= terms - 1) {
      unsigned long k = (unsigned)__builtin_ctzll(terms);
      const Vector *right = (Vector *)(p.b.data + k * SPARSE_COLUMNS);
      asm("" : "+r"(right));  // On Intel's cores, an address with an index costs a further step.
      UNROLL for (int v = 0; v < IN_FLIGHT; v++) sums[v] += left[k] * right[v];
    }
    UNROLL for (int v = 0; v < IN_FLIGHT; v++) out[v] = sums[v];
  }
}

void sparse_block(Product block) {
  if (block.k < SPARSE_DEPTH / 2) return dense_block(block);
  alignas(64) float panel_memory[SPARSE_DEPTH * SPARSE_COLUMNS];
  if (block.a.column != 1 || block.k < SPARSE_DEPTH)
    block.a = pack<SPARSE_DEPTH>(block.m, block.k, block.a, block_memory());
  for (long j = 0; j < block.n; j += SPARSE_COLUMNS) {
    Product p = block.columns(j, SPARSE_COLUMNS);
    p.b = pack<SPARSE_COLUMNS>(p.k, p.n, p.b, panel_memory);
    sparse_panel(p);
  }
}

// Whether a sample of `a` has enough zeros to pay for finding them all.
bool is_sparse(const Product &p) {
  if (LANES < 8 || p.m < 32 || p.n < SPARSE_COLUMNS || p.k < SPARSE_DEPTH) return false;
  int zeros = 0;
  for (unsigned long n = 0; n < 32; n++) zeros += p.a.at(n * p.m / 32, n * 13 % 32 * p.k / 32) == 0;
  return zeros >= 10;
}

void skipping_zeros(const Product &p) {
  long whole = p.n - p.n % SPARSE_COLUMNS;
  if (whole) in_blocks(p.columns(0, whole), SPARSE_DEPTH, sparse_block);
  if (whole < p.n) in_blocks(p.columns(whole, p.n - whole), DEPTH, dense_block);
}

// For any strides of `c`.
void skipping_zeros_in_a_copy(Product block) {
  constexpr long WIDTH = 256;
  alignas(64) static thread_local float memory[BLOCK_ROWS * (WIDTH + 16)];
  for (long j = 0; j < block.n; j += WIDTH) {
    Product p = block.columns(j, least(WIDTH, block.n - j));
    Matrix c = p.c;
    p.c = {memory, least(WIDTH, (p.n + 15) & ~15) + 16, 1};
    if (p.start.data) copy(p.m, p.n, p.start, p.c), p.start = p.c;
    skipping_zeros(p);
    copy(p.m, p.n, p.c, c);
  }
}

// Inner products are quicker than tiles for up to `few` columns.
void multiply(const Product &p, long few) {
  if (p.n <= few && p.a.column == 1 && p.k >= LANES)
    return p.b.row == 1 ? by_few_columns(p) : in_blocks(p, DEPTH, by_few_strided_columns);
  if (is_sparse(p) && p.has_contiguous_rows()) return skipping_zeros(p);
  // In a weight's gradient, the zeros may all be in the layer's input.
  if (p.a.row == 1 && is_sparse(p.transposed()))
    return in_blocks(p.transposed(), p.k, skipping_zeros_in_a_copy);
  long done = p.m == 1 ? wide_tiles<1>(p) : p.m == 2 ? wide_tiles<2>(p) : 0;
  if (done < p.n) in_blocks(p.columns(done, p.n - done), DEPTH, dense_block);
}

}  // namespace

// c = start + a @ b, for `a` of [m, k] with k > 0. `start` may be null. `strides` holds the row and
// the column stride of each matrix.
extern "C" void matmul(long m, long n, long k, float *a, float *b, float *start, float *c,
                       const long *strides) {
  Product p{m, n, k, {a, strides[0], strides[1]}, {b, strides[2], strides[3]},
            {start, strides[4], strides[5]}, {c, strides[6], strides[7]}};
  // Vectors run along the rows of `c`, or along the sum. Transposing can make either contiguous.
  bool has_few_rows = m <= (k < 64 ? FEW / 2 : FEW) && m < n && k >= LANES;
  bool is_flat = has_few_rows && p.b.row == 1 && p.b.column != 1;
  bool is_narrow = n < LANES && n < m && p.a.row == 1 && p.a.column != 1;
  multiply(is_flat || is_narrow ? p.transposed() : p, is_flat ? FEW : FEW / 2);
}
