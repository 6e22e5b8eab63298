/* A thread pool. The calling thread takes tasks too, so it never waits for a worker to wake.
 *
 * Each thread has a run of consecutive tasks, so that it reads memory in order. When that is done, it helps the others. */
#define _GNU_SOURCE
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "kernels.h"

enum {
    MIN_COST = 200000,
    MAX_THREADS = 256,
    /* Workers spin this long before they sleep, since a step's products follow one another faster than a wake-up. */
    LINGER_NS = 200000,
};

int num_threads = 1;

/* What different threads write lies on different cache lines. */
static struct ALIGNED {
    atomic_long unclaimed;
    long end;
} runs[MAX_THREADS];
static struct ALIGNED {
    void (*run)(const void *, long);
    const void *job;
    atomic_int generation, sleepers;
} current;
static struct ALIGNED {
    atomic_long count;
} unfinished, callers;

long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

/* Claims and runs tasks. The job is read only after a claim, since it cannot change until that task has finished. */
static void work(long thread) {
    for (long i = 0; i < num_threads; i++) {
        __auto_type run = runs + (thread + i) % num_threads;
        long done = 0;
        for (long left = run->unclaimed; left > 0;)
            if (atomic_compare_exchange_weak(&run->unclaimed, &left, left - 1)) {
                current.run(current.job, run->end - left);
                done++, left--;
            }
        if (done) unfinished.count -= done;
    }
}

static void *worker(void *thread) {
    for (;;) {
        int seen = current.generation;
        work((long)thread);
        /* Yielding gives the core to any thread that wants it, above all Python's. */
        for (long until = now() + LINGER_NS; current.generation == seen && now() < until;) sched_yield();
        if (current.generation != seen) continue;
        current.sleepers++;
        syscall(SYS_futex, &current.generation, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        current.sleepers--;
    }
    return NULL;
}

/* Starts the workers. `count` includes the caller. If a thread cannot be started, the others take its tasks. */
void start_threads(int count) {
    pthread_t thread;
    num_threads = least(count, MAX_THREADS);
    for (long i = 1; i < num_threads && pthread_create(&thread, NULL, worker, (void *)i) == 0; i++)
        pthread_setname_np(thread, "omlx-kernels");
}

void parallel(void (*run)(const void *, long), const void *job, long count, long cost) {
    if (count < 2 || cost < MIN_COST || callers.count || atomic_exchange(&callers.count, 1)) {
        for (long index = 0; index < count; index++) run(job, index);
        return;
    }
    current.run = run, current.job = job;
    unfinished.count = count;
    for (long i = 0, first = 0; i < num_threads; first = runs[i++].end) {
        runs[i].end = blocks(count * (i + 1), num_threads);
        atomic_store_explicit(&runs[i].unclaimed, runs[i].end - first, memory_order_release);
    }
    current.generation++;
    if (current.sleepers)
        syscall(SYS_futex, &current.generation, FUTEX_WAKE_PRIVATE, (int)least(count - 1, INT_MAX), NULL, NULL, 0);
    work(0);
    for (int spins = 0; unfinished.count;)
        if (spins < 50000) spins++;
        else sched_yield();
    callers.count = 0;
}
