// Runs the parts of a kernel in several threads. It follows runtime.h and matmul.cpp.
//
// Each part is offered to its own worker, which so finds its data in its own cache. The caller
// takes back what no worker has begun, so it never waits for a thread that has yet to get a core.
// A worker ends when it has been idle for a moment, which leaves no lock for a fork to inherit.

#include <fenv.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

namespace {

constexpr long MOST_PARTS = 1024, STACK_BYTES = 8 << 20;
constexpr double IDLE_SECONDS = 2e-3, PATIENT_SECONDS = 2e-4;
enum State { ABSENT, IDLE, OFFERED, RUNNING };

struct alignas(128) Worker {
  int state;
  bool is(int wanted) { return __atomic_load_n(&state, __ATOMIC_ACQUIRE) == wanted; }
  int set(int next) { return __atomic_exchange_n(&state, next, __ATOMIC_ACQ_REL); }
  bool moves(int from, int to) {
    return is(from) && __sync_bool_compare_and_swap(&state, from, to);
  }
};

// The first worker stands for the caller.
Worker workers[MOST_PARTS];
struct {
  void (*run)(const void *, long);
  const void *job;
  fenv_t rounding;  // Such as `torch.set_flush_denormal`, which holds for one thread.
} current;

double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

void *serve(void *own) {
  Worker &worker = *(Worker *)own;
  for (double since = now(); now() < since + IDLE_SECONDS || !worker.moves(IDLE, ABSENT);) {
    if (!worker.moves(OFFERED, RUNNING)) {
      sched_yield();
      continue;
    }
    fesetenv(&current.rounding);
    current.run(current.job, &worker - workers);
    worker.set(IDLE);
    since = now();
  }
  return nullptr;
}

// If the system refuses, the caller runs that part from now on.
void start(Worker &worker) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);  // The new thread inherits it, and gets no signal.
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_t thread;
  pthread_create(&thread, &attributes, serve, &worker);
  pthread_attr_destroy(&attributes);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

void forget_workers() {
  for (Worker &worker : workers)
    if (!worker.is(ABSENT)) worker.set(ABSENT);
}
const int AT_FORK = pthread_atfork(nullptr, nullptr, forget_workers);

void run_parts(long parts, void (*run)(const void *, long), const void *job) {
  if (parts > MOST_PARTS || !workers[0].moves(ABSENT, RUNNING)) {  // Another thread has them.
    for (long part = 0; part < parts; part++) run(job, part);
    return;
  }
  current.run = run, current.job = job;
  fegetenv(&current.rounding);
  for (long part = 1; part < parts; part++)
    if (workers[part].set(OFFERED) == ABSENT) start(workers[part]);
  run(job, 0);
  for (long part = 1; part < parts; part++)
    if (workers[part].moves(OFFERED, IDLE)) run(job, part);
  double since = now();
  for (long part = 1; part < parts; part++)
    while (workers[part].is(RUNNING))
      if (now() > since + PATIENT_SECONDS) sched_yield();  // That worker may need this core.
  workers[0].set(ABSENT);
}

}  // namespace

extern "C" const Shared shared = {matmul, run_parts};
