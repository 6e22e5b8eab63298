/* A thread pool. The calling thread takes tasks too, so it never waits for a worker to wake. */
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
    /* Workers spin this long before they sleep, since a step's products follow one another faster than a wake-up. */
    LINGER_NS = 200000,
};

static atomic_flag taken = ATOMIC_FLAG_INIT;
static void (*current_run)(const void *, long);
static const void *current_job;
static long current_count;
static atomic_long unclaimed, unfinished;
static atomic_int generation, sleepers;

static long now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000L + time.tv_nsec;
}

/* Claims and runs tasks. The job is read only after a claim, since it cannot change until that task has finished. */
static void work(void) {
    for (long left = unclaimed; left > 0;)
        if (atomic_compare_exchange_weak(&unclaimed, &left, left - 1)) {
            current_run(current_job, current_count - left);
            unfinished--;
            left = unclaimed;
        }
}

static void *worker(void *unused) {
    for (;;) {
        int seen = generation;
        work();
        /* Yielding gives the core to any thread that wants it, above all Python's. */
        for (long until = now() + LINGER_NS; generation == seen && now() < until;) sched_yield();
        if (generation != seen) continue;
        sleepers++;
        syscall(SYS_futex, &generation, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        sleepers--;
    }
    return unused;
}

/* Starts the workers. `count` includes the caller. If a thread cannot be started, the pool is only slower. */
void start_threads(int count) {
    pthread_t thread;
    while (--count > 0 && pthread_create(&thread, NULL, worker, NULL) == 0) pthread_setname_np(thread, "omlx-kernels");
}

void parallel(void (*run)(const void *, long), const void *job, long count, long cost) {
    if (count < 2 || cost < MIN_COST || atomic_flag_test_and_set(&taken)) {
        for (long index = 0; index < count; index++) run(job, index);
        return;
    }
    current_run = run, current_job = job, current_count = count;
    unfinished = count;
    unclaimed = count;
    generation++;
    if (sleepers) syscall(SYS_futex, &generation, FUTEX_WAKE_PRIVATE, (int)least(count - 1, INT_MAX), NULL, NULL, 0);
    work();
    for (int spins = 0; unfinished;)
        if (spins < 50000) spins++;
        else sched_yield();
    atomic_flag_clear(&taken);
}
