
/*
 * For LD_PRELOAD: a monotonic clock that moves by 20 microseconds whenever a
 * process's main thread reads it.  Every handler then costs the same, however
 * busy the machine is.
 */


#define _GNU_SOURCE

#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>


#define SECOND  1000000000L
#define STEP    20000L


int
clock_gettime(clockid_t clock, struct timespec *time)
{
    long                now;
    static atomic_long  last = 1000 * SECOND;

    if (clock != CLOCK_MONOTONIC) {
        return syscall(SYS_clock_gettime, clock, time);
    }

    now = atomic_fetch_add(&last, gettid() == getpid() ? STEP : 0);

    time->tv_sec = now / SECOND;
    time->tv_nsec = now % SECOND;

    return 0;
}
