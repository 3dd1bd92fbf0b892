// Acts and steps Gymnasium environments, row after row. `gymnasium_unroll.py` declares `Plan`.
//
// It stores only an ordinary step itself. `LocalEnvironment` gets all others, and so all errors.

struct Object { long references; Object *type; };

// The start of NumPy's `PyArrayObject`.
struct Array : Object {
  char *data;
  int rank;
  long *shape, *strides;
  Object *base, *dtype;
  int flags;
  bool is_contiguous() const { return flags & 1; }
};

// Python's own functions, in the order of `_FUNCTIONS`.
struct Python {
  Object *(*call)(Object *function, Object **arguments, unsigned long count, Object *names);
  void (*release)(Object *);
  int (*is_true)(Object *);
  Object *(*from_long)(long);
  double (*as_double)(Object *);
  long (*tuple_size)(Object *);
  Object *(*tuple_item)(Object *, long), *(*list_item)(Object *, long);
  Object *(*dict_item)(Object *, Object *);
  Object *(*error)();
};

struct Unroll : Plan {
  const Python &py() const { return *(Python *)python; }
  template <class T> T *of(T *field, long env) { return (T *)((char *)field + env * step_bytes); }

  // Returns whether the result is true, or -1 if it has raised.
  int call(Object *function, Object **arguments = 0, long count = 0) {
    Object *result = py().call(function, arguments, count, 0);
    if (!result) return -1;
    int is_true = py().is_true(result);
    py().release(result);
    return is_true;
  }

  // As `Interface.action_converter` gives it. An environment may keep its array.
  Object *action_for(long env) {
    char *given = (char *)action + env * actor_step_bytes;
    __builtin_memcpy(of(prev_action, env), given, action_bytes);
    if (!action_size) return py().from_long(*(long *)given + first_action);
    Array *array = (Array *)py().call(new_action, 0, 0, 0);
    for (long n = 0; array && n < action_size; n++) {
      double *axis = action_axes + 4 * n, value = ((float *)given)[n] * axis[1] + axis[0];
      value = value < axis[2] ? axis[2] : value > axis[3] ? axis[3] : value;
      if (has_wide_actions) ((double *)array->data)[n] = value;
      else ((float *)array->data)[n] = value;
    }
    return array;
  }

  bool stores_observation(long env, Array *array) {
    if (array->type != array_type || array->dtype != observation_dtype) return false;
    if (array->rank != observation_rank || !array->is_contiguous()) return false;
    for (long n = 0; n < observation_rank; n++)
      if (array->shape[n] != observation_shape[n]) return false;
    float *out = of(observation, env);
    int is_finite = 1;
    for (long n = 0; n < observation_size; n++) {
      out[n] = has_wide_observations ? ((double *)array->data)[n] : ((float *)array->data)[n];
      is_finite &= __builtin_fabsf(out[n]) < __builtin_inff();
    }
    return is_finite;
  }

  bool is_among(Object *wanted, Object *options) {
    for (long n = py().tuple_size(options); n--;)
      if (py().tuple_item(options, n) == wanted) return true;
    return false;
  }

  bool stores(long env, Object *result) {
    if (result->type != tuple_type || py().tuple_size(result) != 5) return false;
    Object *parts[5];
    for (long n = 0; n < 5; n++) parts[n] = py().tuple_item(result, n);
    if (!is_among(parts[2], falses) || !is_among(parts[3], falses)) return false;
    if (parts[4]->type != dict_type || py().dict_item(parts[4], success_key)) return false;
    if (!is_among(parts[1]->type, reward_types)) return false;
    double gain = py().as_double(parts[1]);
    if (py().error() || !(__builtin_fabs(gain) < *largest_reward)) return false;
    if (!stores_observation(env, (Array *)parts[0])) return false;
    *of(reward, env) = gain, *of(step_type, env) = mid;
    returns[env] += gain, lengths[env]++;
    return true;
  }

  // 0 for an ordinary step, 1 for another, and -1 if something has raised.
  int step(long env) {
    Object *arguments[2] = {0, 0};  // The row, and the step's result unless it is to reset.
    if (!has_ended[env]) {
      Object *given = action_for(env);
      if (!given) return -1;
      arguments[1] = py().call(py().list_item(steps, env), &given, 1, 0);
      py().release(given);
      if (!arguments[1]) return -1;
      counts[1]++;
      if (stores(env, arguments[1])) return py().release(arguments[1]), 0;
    }
    if (!py().error() && (arguments[0] = py().from_long(env)))
      arguments[1] ? call(note_step, arguments, 2) : call(reset_row, arguments, 1);
    py().release(arguments[0]), py().release(arguments[1]);
    return py().error() ? -1 : 1;
  }

  // As `Rollout._observe`.
  void observe() {
    long row_bytes = batch_size * actor_step_bytes;
    __builtin_memmove(actor_row - history * row_bytes, actor_row - (history - 1) * row_bytes,
                      history * row_bytes);
    for (long env = 0; env < batch_size; env++) {
      __builtin_memcpy(actor_row + env * actor_step_bytes, of(time_steps, env), used_bytes);
      *(int *)((char *)env_id + env * actor_step_bytes) += first_id;
    }
  }
};

// Makes rows `first` to `end - 1`, but stops before one for which `has_changed()` is true.
// `counts` gets the numbers of rows and of steps. Returns the number of the graph's fault, or 0.
extern "C" long run(Unroll &u, Graph *acting, Object *has_changed, long first, long end) {
  long row_bytes = u.batch_size * u.actor_step_bytes, &done = u.counts[0];
  for (done = u.counts[1] = 0; first + done < end; done++) {
    if (done && u.call(has_changed)) return 0;
    if (long result = acting->repeat(acting->memory, 1, 0, 0); result < 0) return -result;
    __builtin_memcpy(u.unroll + (first + done) * row_bytes, u.actor_row, row_bytes);
    int has_others = 0;
    for (long env = 0; env < u.batch_size; env++)
      if ((has_others |= u.step(env)) < 0) return 0;
    if (has_others && u.call(u.check_observations) < 0) return 0;
    u.observe();
  }
  return 0;
}
