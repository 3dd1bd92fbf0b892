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

#define UNROLL _Pragma("GCC unroll 16")

namespace {

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

constexpr long TILE_ROWS = 6, TILE_COLUMNS = 2 * LANES;  // A tile of `c` fills the registers.
constexpr long DEPTH = 256;                              // A panel of `b` fits the first cache.
constexpr long BLOCK_ROWS = 43 * TILE_ROWS;              // A block of `a` fits the second.
constexpr long FEW = 4;

struct Matrix {
  float *data;
  long row, column;  // Strides.
  float &at(long i, long j) const { return data[i * row + j * column]; }
  Matrix from(long i, long j) const { return {data ? &at(i, j) : data, row, column}; }
  Matrix transposed() const { return {data, column, row}; }
};

long least(long a, long b) { return a < b ? a : b; }

template <int ROWS, int VECTORS>
void tile(long depth, const Matrix &a, const Matrix &b, const Matrix &start, const Matrix &c) {
  Vector sums[ROWS][VECTORS];
  UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int j = 0; j < VECTORS; j++)
    sums[i][j] = start.data ? ((Vector *)(start.data + i * start.row))[j] : Vector{};
  const float *left = a.data, *right = b.data;
  const long a_row = a.row, a_step = a.column, b_step = b.row;
  _Pragma("GCC unroll 4") for (long k = 0; k < depth; k++, left += a_step, right += b_step)
    UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int j = 0; j < VECTORS; j++)
      sums[i][j] += left[i * a_row] * ((const Vector *)right)[j];
  float *out = c.data;
  const long c_row = c.row;
  UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int j = 0; j < VECTORS; j++)
    ((Vector *)(out + i * c_row))[j] = sums[i][j];
}

constexpr decltype(&tile<1, 1>) TILES[2][TILE_ROWS] = {
    {tile<1, 1>, tile<2, 1>, tile<3, 1>, tile<4, 1>, tile<5, 1>, tile<6, 1>},
    {tile<1, 2>, tile<2, 2>, tile<3, 2>, tile<4, 2>, tile<5, 2>, tile<6, 2>},
};

void copy(long rows, long columns, Matrix from, Matrix to) {
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) to.at(i, j) = from.at(i, j);
}

void transpose_quads(const float *from, long from_stride, float *to, long to_stride) {
  Quad a = *(Quad *)from, b = *(Quad *)(from + from_stride);
  Quad c = *(Quad *)(from + 2 * from_stride), d = *(Quad *)(from + 3 * from_stride);
#ifdef __clang__
#define SHUFFLE(x, y, ...) __builtin_shufflevector(x, y, __VA_ARGS__)
#else
  typedef int Order __attribute__((vector_size(16)));
#define SHUFFLE(x, y, ...) __builtin_shuffle(x, y, Order{__VA_ARGS__})
#endif
  Quad low_ab = SHUFFLE(a, b, 0, 4, 1, 5), high_ab = SHUFFLE(a, b, 2, 6, 3, 7);
  Quad low_cd = SHUFFLE(c, d, 0, 4, 1, 5), high_cd = SHUFFLE(c, d, 2, 6, 3, 7);
  *(Quad *)to = SHUFFLE(low_ab, low_cd, 0, 1, 4, 5);
  *(Quad *)(to + to_stride) = SHUFFLE(low_ab, low_cd, 2, 3, 6, 7);
  *(Quad *)(to + 2 * to_stride) = SHUFFLE(high_ab, high_cd, 0, 1, 4, 5);
  *(Quad *)(to + 3 * to_stride) = SHUFFLE(high_ab, high_cd, 2, 3, 6, 7);
}

// Copy `from` into rows of WIDTH, padded with zeros.
template <long WIDTH>
Matrix pack(long rows, long columns, Matrix from, float *memory) {
  Matrix to{memory, WIDTH, 1};
  if (columns < WIDTH) __builtin_memset(memory, 0, 4 * rows * WIDTH);
  if (from.column == 1 && columns == WIDTH) {
    for (long i = 0; i < rows; i++) UNROLL for (int j = 0; j < WIDTH / LANES; j++)
      ((Vector *)&to.at(i, 0))[j] = ((Vector *)&from.at(i, 0))[j];
    return to;
  }
  long whole_rows = from.row == 1 ? rows & ~3 : 0, whole_columns = columns & ~3;
  for (long j = 0; j < whole_columns; j += 4)
    for (long i = 0; i < whole_rows; i += 4)
      transpose_quads(from.data + i + j * from.column, from.column, &to.at(i, j), WIDTH);
  copy(whole_rows, columns - whole_columns, from.from(0, whole_columns), to.from(0, whole_columns));
  copy(rows - whole_rows, columns, from.from(whole_rows, 0), to.from(whole_rows, 0));
  return to;
}

// Copy `a`, whose columns are contiguous, so that each tile's part of it is contiguous.
void pack_block(long rows, long depth, Matrix a, float *memory) {
  constexpr long RUN = 8;  // So many steps at once fill whole cache lines of the copy.
  long whole = rows - rows % TILE_ROWS;
  for (long first = 0; first < depth; first += RUN)
    for (long i = 0; i < whole; i += TILE_ROWS)
      for (long k = first; k < least(first + RUN, depth); k++)
        __builtin_memcpy(memory + i * depth + k * TILE_ROWS, &a.at(i, k), 4 * TILE_ROWS);
  copy(rows - whole, depth, a.from(whole, 0), {memory + whole * depth, 1, TILE_ROWS});
}

void multiply_block(long m, long n, long depth, Matrix a, Matrix b, Matrix start, Matrix c) {
  alignas(64) static thread_local float block[BLOCK_ROWS * DEPTH];
  alignas(64) float panel_memory[DEPTH * TILE_COLUMNS], edge_memory[TILE_ROWS * TILE_COLUMNS] = {};
  Matrix edge{edge_memory, TILE_COLUMNS, 1};
  bool packs_a = a.row == 1 && a.column > TILE_ROWS && m > TILE_ROWS && n > TILE_COLUMNS;
  float *packed = block;
  if (packs_a) pack_block(m, depth, a, packed);
  for (long j = 0; j < n; j += TILE_COLUMNS) {
    long columns = least(TILE_COLUMNS, n - j);
    bool is_whole = columns % LANES == 0;
    Matrix panel = b.from(0, j);
    if (m > TILE_ROWS || b.column != 1 || !is_whole)
      panel = pack<TILE_COLUMNS>(depth, columns, panel, panel_memory);
    for (long i = 0; i < m; i += TILE_ROWS) {
      long rows = least(TILE_ROWS, m - i);
      auto run = TILES[columns > LANES][rows - 1];
      Matrix left = packs_a ? Matrix{packed + i * depth, 1, TILE_ROWS} : a.from(i, 0);
      Matrix first = start.from(i, j), out = c.from(i, j);
      if (first.data && !(is_whole && first.column == 1)) {
        copy(rows, columns, first, edge);
        first = edge;
      }
      bool is_direct = is_whole && c.column == 1;
      run(depth, left, panel, first, is_direct ? out : edge);
      if (!is_direct) copy(rows, columns, edge, out);
    }
  }
}

// Inner products of ROWS contiguous rows of `a` with one contiguous vector.
template <int ROWS>
void inner_products(long depth, Matrix a, const float *vector, Matrix start, Matrix c) {
  Vector sums[ROWS] = {};
  long whole = depth - depth % LANES;
  for (long k = 0; k < whole; k += LANES) UNROLL for (int i = 0; i < ROWS; i++)
    sums[i] += *(Vector *)(a.data + i * a.row + k) * *(const Vector *)(vector + k);
  UNROLL for (int i = 0; i < ROWS; i++) {
    Quad quad = {};
    UNROLL for (int part = 0; part < LANES; part += 4)
      quad += Quad{sums[i][part], sums[i][part + 1], sums[i][part + 2], sums[i][part + 3]};
    float sum = (quad[0] + quad[2]) + (quad[1] + quad[3]);
    for (long k = whole; k < depth; k++) sum += a.data[i * a.row + k] * vector[k];
    c.at(i, 0) = start.data ? start.at(i, 0) + sum : sum;
  }
}

void multiply_by_few(long m, long n, long depth, Matrix a, Matrix b, Matrix start, Matrix c) {
  alignas(64) float vector[DEPTH];
  for (long j = 0; j < n; j++) {
    copy(1, depth, b.from(0, j).transposed(), {vector, 0, 1});
    long i = 0;
    for (; i + 8 <= m; i += 8)
      inner_products<8>(depth, a.from(i, 0), vector, start.from(i, j), c.from(i, j));
    for (; i < m; i++)
      inner_products<1>(depth, a.from(i, 0), vector, start.from(i, j), c.from(i, j));
  }
}

#if defined(__AVX2__) && LANES == 8
// After a ReLU, and in the gradient before one, most of `a` is zero. Leaving out those terms keeps
// the others in their order, so the result is the same number for number.

constexpr long SPARSE_DEPTH = 88, SPARSE_COLUMNS = 8 * LANES, STRIP = 16;
typedef int Integers __attribute__((vector_size(32), aligned(4), may_alias));

struct SetBits {
  int places[256][8] = {};
  constexpr SetBits() {
    for (int mask = 0; mask < 256; mask++)
      for (int bit = 0, count = 0; bit < 8; bit++)
        if (mask >> bit & 1) places[mask][count++] = bit;
  }
};
alignas(64) constexpr SetBits SET_BITS;

// The non-zero entries of a block, row after row, each with its offset in a panel of `b`.
struct Entries {
  float values[BLOCK_ROWS * SPARSE_DEPTH + LANES];
  int offsets[BLOCK_ROWS * SPARSE_DEPTH + LANES];
  long ends[BLOCK_ROWS];

  void fill(long rows, long depth, Matrix a) {
    alignas(64) float memory[STRIP * SPARSE_DEPTH];
    long count = 0;
    for (long first = 0; first < rows; first += STRIP) {
      long height = least(STRIP, rows - first);
      Matrix strip = a.from(first, 0);
      if (a.column != 1) strip = pack<SPARSE_DEPTH>(height, depth, strip, memory);
      for (long i = 0; i < height; ends[first + i++] = count)
        for (int k = 0; k < depth; k += LANES) {
          Vector x = *(Vector *)(strip.data + i * strip.row + k);
          int mask = __builtin_ia32_movmskps256((Vector)(x != 0));
          Integers places = *(Integers *)SET_BITS.places[mask];
          *(Vector *)(values + count) = __builtin_ia32_permvarsf256(x, places);
          *(Integers *)(offsets + count) = (places + k) * int(SPARSE_COLUMNS);
          count += __builtin_popcount(mask);
        }
    }
  }
};

bool is_finite(long size, const float *values) {
  Integers found = {};
  for (long i = 0; i < size; i += LANES)
    found |= (*(Integers *)(values + i) & 0x7f800000) == 0x7f800000;
  return !__builtin_ia32_movmskps256((Vector)found);
}

void multiply_sparse(long m, long n, long k, Matrix a, Matrix b, Matrix start, Matrix c) {
  static thread_local Entries storage;
  Entries *volatile address = &storage;  // Or it is looked up again in the loops.
  Entries &entries = *address;
  alignas(64) float panel[SPARSE_DEPTH * SPARSE_COLUMNS];
  for (long p = 0; p < k; p += SPARSE_DEPTH, start = c) {
    long depth = least(SPARSE_DEPTH, k - p);
    entries.fill(m, depth, a.from(0, p));
    for (long j = 0; j < n; j += SPARSE_COLUMNS) {
      pack<SPARSE_COLUMNS>(depth, SPARSE_COLUMNS, b.from(p, j), panel);
      if (!is_finite(depth * SPARSE_COLUMNS, panel)) {  // Zero times these is not zero.
        multiply_block(m, SPARSE_COLUMNS, depth, a.from(0, p), b.from(p, j), start.from(0, j),
                       c.from(0, j));
        continue;
      }
      for (long i = 0, entry = 0; i < m; i++) {
        Vector sums[8];
        UNROLL for (int v = 0; v < 8; v++)
          sums[v] = start.data ? ((Vector *)(start.data + i * start.row + j))[v] : Vector{};
        Vector *out = (Vector *)(c.data + i * c.row + j);
        UNROLL for (int v = 0; v < 8; v += 2) __builtin_prefetch((float *)(out + v) + 2 * c.row, 1);
        for (long end = entries.ends[i]; entry < end; entry++) {
          const Vector *row = (Vector *)(panel + entries.offsets[entry]);
          UNROLL for (int v = 0; v < 8; v++) sums[v] += entries.values[entry] * row[v];
        }
        UNROLL for (int v = 0; v < 8; v++) out[v] = sums[v];
      }
    }
  }
}

// Whether a sample of `a` has enough zeros to pay for finding them all.
bool is_sparse(long m, long k, Matrix a) {
  int zeros = 0;
  for (unsigned n = 0; n < 64; n++) zeros += a.at(n * m / 64, (n * 27 % 64) * k / 64) == 0;
  return zeros >= 22;
}

// Does the columns that it can, if it pays, and returns how many.
long multiply_if_sparse(long m, long n, long k, Matrix a, Matrix b, Matrix start, Matrix c) {
  bool fits = c.column == 1 && (!start.data || start.column == 1);
  if (!fits || m < 32 || n < 2 * SPARSE_COLUMNS || k < 64 || !is_sparse(m, k, a)) return 0;
  n -= n % SPARSE_COLUMNS;
  long whole = k - k % LANES;
  for (long i = 0; i < m; i += BLOCK_ROWS) {
    long rows = least(BLOCK_ROWS, m - i);
    Matrix out = c.from(i, 0);
    multiply_sparse(rows, n, whole, a.from(i, 0), b, start.from(i, 0), out);
    if (whole < k) multiply_block(rows, n, k - whole, a.from(i, whole), b.from(whole, 0), out, out);
  }
  return n;
}
#else
long multiply_if_sparse(long, long, long, Matrix, Matrix, Matrix, Matrix) { return 0; }
#endif

void multiply(long m, long n, long k, Matrix a, Matrix b, Matrix start, Matrix c) {
  auto part = n <= FEW && a.column == 1 ? multiply_by_few : multiply_block;
  long done = multiply_if_sparse(m, n, k, a, b, start, c);
  if (done == n) return;
  n -= done, b = b.from(0, done), start = start.from(0, done), c = c.from(0, done);
  for (long p = 0; p < k; p += DEPTH, start = c)
    for (long i = 0; i < m; i += BLOCK_ROWS)
      part(least(BLOCK_ROWS, m - i), n, least(DEPTH, k - p), a.from(i, p), b.from(p, 0),
           start.from(i, 0), c.from(i, 0));
}

}  // namespace

// c = start + a @ b, for `a` of [m, k] with k > 0. `start` may be null. `strides` holds the row and
// the column stride of each matrix.
extern "C" void matmul(long m, long n, long k, float *a_data, float *b_data, float *start_data,
                       float *c_data, const long *strides) {
  Matrix a{a_data, strides[0], strides[1]}, b{b_data, strides[2], strides[3]};
  Matrix start{start_data, strides[4], strides[5]}, c{c_data, strides[6], strides[7]};
  // Vectors run along the rows of `c`, or along the sum. Transposing can make either contiguous.
  bool is_flat = m <= FEW && m < n && b.row == 1 && b.column != 1;
  bool is_narrow = n < LANES && n < m && a.row == 1 && a.column != 1;
  if (is_flat || is_narrow)
    multiply(n, m, k, b.transposed(), a.transposed(), start.transposed(), c.transposed());
  else
    multiply(m, n, k, a, b, start, c);
}
