// Threads that run one task together. With OpenMP they are torch's own. Without it, as with Apple's compiler, they
// are a pool of ours.
#include <sched.h>
#include <stdatomic.h>

enum { MAX_THREADS = 256, SPINS_BEFORE_YIELD = 2000 };

// What is left of a thread's part of a loop: the loop's number in the high half, and the next item in the low half.
typedef struct {
    _Alignas(64) _Atomic uint64_t word;
} Cursor;

typedef struct {
    _Alignas(64) atomic_size_t arrivals;  // counted over all barriers so far
    Cursor cursors[MAX_THREADS];
} Shared;

typedef struct {
    int thread, threads;
    Shared *shared;
    uint64_t loops, barriers;  // how many of each this thread has reached
} Team;

typedef void (*Task)(Team *team, const void *arguments);

#define ALONE (&(Team){.threads = 1})

// This thread's part of `count` items. The parts are contiguous.
#define EACH(i, count)                                                                                   \
    for (size_t i = (size_t)(count) * team->thread / team->threads,                                      \
                i##_end = (size_t)(count) * (team->thread + 1) / team->threads; i < i##_end; i++)

// EACH with work stealing: a thread that has finished its part takes items from the others', since cores are seldom
// equally fast. Every thread must run the same such loops. Only a barrier shows that all of a loop's items are done.
#define EACH_SHARED(i, count) for (Loop loop = begin_loop(team, count); take_item(team, &loop);) for (size_t i = loop.item; i == loop.item; i++)

typedef struct {
    size_t count, item, end;
    int owner;  // the thread whose part `item` is in
} Loop;

static Loop begin_loop(Team *team, size_t count) {
    const size_t first = count * team->thread / team->threads;
    if (team->threads > 1) atomic_store_explicit(&team->shared->cursors[team->thread].word, ++team->loops << 32 | first, memory_order_relaxed);
    return (Loop){count, first - 1, count * (team->thread + 1) / team->threads, team->thread};
}

static int take_item(const Team *team, Loop *loop) {
    if (team->threads == 1) return ++loop->item < loop->end;
    do {
        _Atomic uint64_t *cursor = &team->shared->cursors[loop->owner].word;
        uint64_t word = atomic_load_explicit(cursor, memory_order_relaxed);
        while (word >> 32 == team->loops && (loop->item = (uint32_t)word) < loop->end)
            if (atomic_compare_exchange_weak_explicit(cursor, &word, word + 1, memory_order_relaxed, memory_order_relaxed)) return 1;
        loop->owner = (loop->owner + 1) % team->threads;
        loop->end = loop->count * (loop->owner + 1) / team->threads;
    } while (loop->owner != team->thread);
    return 0;
}

// A waiting thread yields, since another may need its core. It never sleeps, since waking costs more than a layer.
static void barrier(Team *team) {
    if (team->threads == 1) return;
    const size_t complete = ++team->barriers * team->threads;
    team->shared->arrivals++;
    for (size_t spins = 0; team->shared->arrivals < complete; spins++)
        if (spins > SPINS_BEFORE_YIELD) sched_yield();
}

static void reset(Shared *shared, int threads) {
    shared->arrivals = 0;
    memset(shared->cursors, 0, threads * sizeof(Cursor));
}

#ifdef _OPENMP
#include <omp.h>

static void run_team(int threads, Task task, const void *arguments) {
    Shared shared;
    threads = MIN(threads, MAX_THREADS);
    reset(&shared, threads);
#pragma omp parallel num_threads(threads)
    {
        Team team = {omp_get_thread_num(), omp_get_num_threads(), &shared};
        task(&team, arguments);
        barrier(&team);
    }
}
#else
#include <pthread.h>

static struct {
    pthread_mutex_t in_use, lock;
    pthread_cond_t posted;
    int started, threads;  // `threads` is the size of the team for `task`
    size_t tasks_posted;
    Task task;
    const void *arguments;
    atomic_int running;
    Shared shared;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void *serve_tasks(void *number) {
    const int thread = (intptr_t)number;
    for (size_t last_task = 0;;) {
        pthread_mutex_lock(&pool.lock);
        while (pool.tasks_posted == last_task || thread >= pool.threads) pthread_cond_wait(&pool.posted, &pool.lock);
        last_task = pool.tasks_posted;
        pthread_mutex_unlock(&pool.lock);
        pool.task(&(Team){thread, pool.threads, &pool.shared}, pool.arguments);
        pool.running--;
    }
    return 0;
}

static void run_team(int threads, Task task, const void *arguments) {
    pthread_t id;
    pthread_mutex_lock(&pool.in_use);
    pthread_mutex_lock(&pool.lock);
    threads = MIN(threads, MAX_THREADS);
    while (pool.started + 1 < threads && !pthread_create(&id, 0, serve_tasks, (void *)(intptr_t)(pool.started + 1)))
        pool.started++;
    pool.threads = MIN(threads, pool.started + 1);
    pool.running = pool.threads - 1;
    pool.task = task;
    pool.arguments = arguments;
    pool.tasks_posted++;
    reset(&pool.shared, pool.threads);
    pthread_cond_broadcast(&pool.posted);
    pthread_mutex_unlock(&pool.lock);
    task(&(Team){0, pool.threads, &pool.shared}, arguments);
    while (pool.running) sched_yield();
    pthread_mutex_unlock(&pool.in_use);
}
#endif
