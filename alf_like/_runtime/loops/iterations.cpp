// What `OffPolicyAlgorithm.train_iter` does, again and again. `iterations.py` declares `Plan`.

// `Rollout.fill`'s last row, and then `ReplayBuffer.add`.
static void store(Plan &p) {
  long size = p.row_bytes, *cursor = p.cursor;  // The buffer's `first`, `end` and `num_starts`.
  __builtin_memcpy(p.unroll + p.unroll_length * size, p.newest_row, size);
  for (long row = 0, count = cursor[1] / p.batch_size; row <= p.unroll_length; row++)
    __builtin_memcpy(p.ring + (count + row) % p.ring_length * size, p.unroll + row * size, size);
  cursor[1] += p.unroll_length * p.batch_size;
  if (cursor[1] - cursor[0] > p.max_length * p.batch_size)
    cursor[0] = cursor[1] - p.max_length * p.batch_size;
  cursor[2] = cursor[1] - cursor[0] - (p.window_length - 1) * p.batch_size;
}

// Runs up to `count` iterations, but none after one in which an episode has ended. `updates` are
// taken in turns. Each row of `values` goes to the `scheduled` tensors before its iteration.
// `done` counts iterations, updates, and steps of the environments. Returns a graph's fault: a
// positive one of acting, or a negative one of an update.
extern "C" long run(Plan &p, long count, Graph *acting, Graph *updates, long num_variants,
                    float **scheduled, long num_scheduled, const float *values, long *done) {
  while (done[0] < count && !*p.num_ended) {
    for (long n = 0; n < num_scheduled; n++) *scheduled[n] = *values++;
    done[2] += *p.num_steps, *p.num_steps = 0;
    long result = acting->repeat(acting->memory, p.unroll_length, p.is_sound, 0);
    if (result < 0 || !*p.is_sound) return result < 0 ? -result : 0;
    store(p);
    for (long n = 0; n < p.updates_per_iteration; n++) {
      Graph &update = updates[done[1]++ % num_variants];
      if ((result = update.repeat(update.memory, 1, 0, 0)) < 0) return result;
      if (!*p.is_finite) return 0;
    }
    done[0]++;
  }
  return 0;
}
