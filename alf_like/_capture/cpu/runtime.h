// What all graphs of a process share. Each kernel gets it as `runtime`.

struct Shared {
  void (*matmul)(long, long, long, float *, float *, float *, float *, const long *);
  void (*run_parts)(long parts, void (*run)(const void *job, long part), const void *job);
};
typedef const Shared *Runtime;

// Calls `body(first, stop)` on each of `PARTS` equal shares of `LENGTH`, in as many threads.
template <long PARTS, long LENGTH, class Body> static void in_parts(Runtime runtime, Body body) {
  auto run = [](const void *job, long part) {
    Body own = *(const Body *)job;  // No store can change a copy, so its fields stay in registers.
    own(LENGTH * part / PARTS, LENGTH * (part + 1) / PARTS);
  };
  runtime->run_parts(PARTS, run, &body);
}
