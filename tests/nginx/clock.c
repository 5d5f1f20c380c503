
/*
 * For LD_PRELOAD: a monotonic clock that is kept in the file TEST_CLOCK, and
 * that takes a step whenever a process's main thread reads it.  clock.py is
 * the other side.
 */


#define _GNU_SOURCE

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>


#define SECOND  1000000000L


static struct {
    atomic_long  now;
    long         step;
} *shared;


__attribute__((constructor)) static void
map_clock(void)
{
    int  fd;

    fd = open(getenv("TEST_CLOCK"), O_RDWR);
    shared = mmap(NULL, sizeof(*shared), PROT_READ|PROT_WRITE, MAP_SHARED, fd,
                  0);

    if (shared == MAP_FAILED) {
        abort();
    }

    close(fd);
}


int
clock_gettime(clockid_t clock, struct timespec *time)
{
    long  now;

    if (clock != CLOCK_MONOTONIC || shared == NULL) {
        return syscall(SYS_clock_gettime, clock, time);
    }

    now = shared->step && gettid() == getpid()
          ? atomic_fetch_add(&shared->now, shared->step) : shared->now;

    time->tv_sec = now / SECOND;
    time->tv_nsec = now % SECOND;

    return 0;
}
