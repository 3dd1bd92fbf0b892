// Torch's CPU generator and its plain draws, so that a loop of graphs needs no call to torch.
//
// It is the Mersenne Twister of Matsumoto and Nishimura (1998), kept in the layout that
// `torch.get_rng_state` gives. `draws.py` compares these draws with torch's before they are used.

typedef __UINT32_TYPE__ uint32;
typedef __UINT64_TYPE__ uint64;

struct Generator {
  static constexpr int SIZE = 624, SHIFT = 397;
  uint64 seed;
  int32 left, is_seeded;
  uint64 next, words[SIZE];
  double unused, spare_normal, also_unused;
  int32 has_spare_normal;

  void twist(int place, int following, int far) {
    uint64 joined = (words[place] & 0x80000000) | (words[following] & 0x7fffffff);
    words[place] = words[far] ^ (joined >> 1) ^ (-(joined & 1) & 0x9908b0df);
  }

  __attribute__((noinline)) void refill() {
    for (int n = 0; n < SIZE - SHIFT; n++) twist(n, n + 1, n + SHIFT);
    for (int n = SIZE - SHIFT; n < SIZE - 1; n++) twist(n, n + 1, n + SHIFT - SIZE);
    twist(SIZE - 1, 0, SHIFT - 1);
    left = SIZE, next = 0;
  }

  static uint32 tempered(uint32 x) {
    x ^= x >> 11;
    x ^= x << 7 & 0x9d2c5680;
    x ^= x << 15 & 0xefc60000;
    return x ^ x >> 18;
  }

  uint32 word() {
    if (--left == 0) refill();
    return tempered(words[next++]);
  }

  // The same for many at once.
  void take(uint32 *out, long count) {
    while (count) {
      *out++ = word();
      long run = minimum<long>(--count, left - 1);
      const uint64 *from = words + next;
      _Pragma("omp simd") for (long n = 0; n < run; n++) out[n] = tempered(from[n]);
      out += run, count -= run, next += run, left -= run;
    }
  }

  // From [0, 1), with as many random bits as the type has digits.
  float unit(float) { return int32(word() & 0xffffff) * 0x1p-24f; }
  double unit(double) {
    uint64 high = word();
    return int64((high << 32 | word()) & 0x1fffffffffffff) * 0x1p-53;
  }
};

template <class T> void draw_uniform(Generator *from, T *out, long size, T low, T high) {
  for (long n = 0; n < size; n++) {
    T x = from->unit(T()) * (high - low) + low;
    out[n] = x == high ? low : x;
  }
}

template <class T> void draw_random(Generator *from, T *out, long size, int64 low, int64 high) {
  for (long n = 0; n < size; n++) out[n] = low + from->word() % uint32(high - low);
}

template <class T> void draw_exponential(Generator *from, T *out, long size, double rate) {
  for (long n = 0; n < size; n++) out[n] = -1 / rate * log1p_(-from->unit(0.0));
}

// Dropout needs many of these. Each is `unit(0.0) < chance`, compared as whole numbers.
template <class T> void draw_bernoulli(Generator *from, T *out, long size, double chance) {
  int64 bound = __builtin_ceil(chance * 0x1p53);
  uint32 pairs[2 * 256];
  for (long first = 0; first < size; first += 256) {
    long count = minimum<long>(256, size - first);
    from->take(pairs, 2 * count);
    _Pragma("omp simd") for (long n = 0; n < count; n++)
      out[first + n] = int32((int64(pairs[2 * n] & 0x1fffff) << 32 | pairs[2 * n + 1]) < bound);
  }
}

// The transform of Box and Muller makes two normal numbers from two uniform ones.
constexpr double TURN = 6.283185307179586;

template <class T> void make_16_normal(T *x, T mean, T deviation) {
  _Pragma("omp simd") for (int n = 0; n < 8; n++) {
    T radius = sqrt_(-2 * log_(1 - x[n])), angle = T(TURN) * x[n + 8];
    x[n] = radius * cos_(angle) * deviation + mean;
    x[n + 8] = radius * sin_(angle) * deviation + mean;
  }
}

template <class T>
void draw_normal(Generator *from, T *out, long size, double mean, double deviation) {
  if (size >= 16) {
    draw_uniform<T>(from, out, size, 0, 1);
    for (long n = 0; n + 16 <= size; n += 16) make_16_normal<T>(out + n, mean, deviation);
    if (size % 16 == 0) return;
    draw_uniform<T>(from, out + size - 16, 16, 0, 1);
    return make_16_normal<T>(out + size - 16, mean, deviation);
  }
  for (long n = 0; n < size; n++) {
    double x = from->spare_normal;
    from->spare_normal = 0;
    if ((from->has_spare_normal = !from->has_spare_normal)) {
      double angle = TURN * from->unit(0.0), radius = sqrt_(-2 * log1p_(-from->unit(0.0)));
      x = radius * cos_(angle), from->spare_normal = radius * sin_(angle);
    }
    out[n] = x * deviation + mean;
  }
}
