
/*
 * The distributions of delays.  All are drawn before anything is timed.
 */


#include <math.h>


#define HOUR  3600000

#define is(name, text)  (strcmp(name, text) == 0)


static uint64_t  random_state;


/* splitmix64 */

static uint64_t
below(uint64_t bound)
{
    uint64_t  z = (random_state += 0x9e3779b97f4a7c15);

    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;

    return (z ^ z >> 31) % bound;
}


static double
fraction(void)
{
    return (below(1 << 30) + 1.0) / (1 << 30);
}


/* the next delay of a timer whose last was "last" */

static uint32_t
next_delay(const char *name, uint32_t last)
{
    /* a keep-alive connection: the read timeout, then keepalive_timeout */

    if (is(name, "defaults")) {
        return last == 60000 ? 75000 : 60000;
    }

    /* Pareto from 5 s: a tenth are over a minute, and a few over a day */

    if (is(name, "heavy-tailed")) {
        return fmin(5000 / pow(fraction(), 1 / 0.9), 240.0 * HOUR);
    }

    abort();
}


/* what is left of a delay that began at some time before the measurement */

static uint32_t
aged_delay(const char *name)
{
    uint32_t  delay = next_delay(name, 0);

    return 5000 + below(delay - 4999);
}
