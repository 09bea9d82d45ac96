// Runs a kernel's blocks on threads.
#include <pthread.h>

enum StartSignal { CLOSED, OPEN, CANCELLED };

struct Worker {
  const Arguments* arguments;
  int first, stride, blocks;
  unsigned* start_signal;
  pthread_t thread;
};

static OUT_OF_LINE void* run_worker(void* pointer) {
  const Worker& worker = *static_cast<Worker*>(pointer);
  // Blocks may wait for each other, so none starts before all threads exist.
  while (__atomic_load_n(worker.start_signal, __ATOMIC_ACQUIRE) == CLOSED) sched_yield();
  if (*worker.start_signal == CANCELLED) return nullptr;
  Scratch scratch;
  for (int block = worker.first; block < worker.blocks; block += worker.stride)
    run(*worker.arguments, scratch, block, worker.blocks);
  return nullptr;
}

// Returns 0, or the error that kept a thread from starting.
extern "C" __attribute__((visibility("default"))) int launch(const Arguments* arguments, int blocks, int threads) {
  Worker workers[threads];
  unsigned start_signal = CLOSED;
  int started = 0, error = 0;
  for (; started < threads && !error; started += !error) {
    workers[started] = {arguments, started, threads, blocks, &start_signal};
    if (started > 0) error = pthread_create(&workers[started].thread, nullptr, run_worker, &workers[started]);
  }
  __atomic_store_n(&start_signal, error ? CANCELLED : OPEN, __ATOMIC_RELEASE);
  run_worker(workers);
  for (int t = 1; t < started; ++t) pthread_join(workers[t].thread, nullptr);
  return error;
}
