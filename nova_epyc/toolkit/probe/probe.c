/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Measures the latency between the CPUs that this process may run on.
 *
 *     cc -O2 -o probe probe.c && ./probe > run.txt
 *     nova-epyc probe --from run.txt
 *
 * It needs no privileges, reads no file, and ends within a minute.
 */

#include "pairs.h"

/* This is every pair of 256 CPUs. A larger machine is sampled. */
#define ENOUGH_PAIRS 32768
/* Floating CPUs show themselves only in several passes, with pauses. */
#define LEAST_PASSES 5
#define LEAST_TIME (3 * SECOND)
#define PAUSE (30 * MS)
#define MOST_TIME (45 * SECOND)

/* The pairs of each pass, as indexes into cpus. */
static struct { short one, other; } pairs[ENOUGH_PAIRS + MAX_CPUS];
static long pair_count, samples;
static double began;

static void show_progress(int percent)
{
    enum { TERMINAL_SETTINGS = 0x5401 };
    static int shown = -1;
    char settings[64];

    if (percent == shown)
        return;
    shown = percent;
    if (call(IOCTL, 2, TERMINAL_SETTINGS, (long)settings, 0) < 0)
        return;
    flush(1);
    put("\r");
    if (percent < 100) {
        put_integer(percent);
        put("% measured");
    }
    put("\033[K");
    flush(2);
}

static int percent_done(void)
{
    long all = cpu_count * (cpu_count - 1) / 2;
    long per_pass = all < ENOUGH_PAIRS ? all : ENOUGH_PAIRS;
    double elapsed = now() - began;
    double done = (double)samples / (LEAST_PASSES * per_pass);

    if (done > elapsed / LEAST_TIME)
        done = elapsed / LEAST_TIME;
    if (done < elapsed / MOST_TIME)
        done = elapsed / MOST_TIME;
    return done < 0.99 ? 100 * done : 99;
}

static void finish(void)
{
    show_progress(100);
    put("end ");
    put_decimal((now() - began) / SECOND);
    put("\n");
    flush(1);
    call(EXIT, 0, 0, 0, 0);
}

/* Measure and print the latency of a pair. 0 means that it was lost. */
static double sample(int one, int other)
{
    double ns;

    if (now() - began > MOST_TIME)
        finish();
    ns = between(cpus[one], cpus[other], latency);
    put_integer(cpus[one]);
    put(" ");
    put_integer(cpus[other]);
    put(" ");
    put_decimal(ns);
    put("\n");
    samples++;
    show_progress(percent_done());
    return ns;
}

static void sample_memory(void)
{
    pin(0, cpus[0]);
    put("memory ");
    put_decimal(memory_latency());
    put("\n");
}

/*
 * Measure one CPU against all others, then the CPU that is farthest from
 * those done, and so on. However the CPUs are numbered, each L3 has had a
 * turn before any has a second.
 */
static void first_pass(void)
{
    static double nearest[MAX_CPUS];
    static char done[MAX_CPUS];

    for (int i = 0; i < cpu_count; i++)
        nearest[i] = SECOND;
    for (int one = 0; one >= 0 && pair_count < ENOUGH_PAIRS;) {
        int farthest = -1;

        done[one] = 1;
        for (int other = 0; other < cpu_count; other++) {
            double ns;

            if (done[other])
                continue;
            pairs[pair_count].one = one;
            pairs[pair_count++].other = other;
            ns = sample(one, other);
            if (ns && ns < nearest[other])
                nearest[other] = ns;
            if (farthest < 0 || nearest[other] > nearest[farthest])
                farthest = other;
        }
        one = farthest;
    }
}

int main(void)
{
    put("nova-epyc probe 1\nemulated ");
    put_integer(is_emulated());
    put("\namd ");
    put_integer(is_amd());
    find_cpus();
    if (cpu_count < 2)
        fail("the probe needs two CPUs, and may use only one");
    calibrate_clock();
    began = now();
    put("\ncpus");
    for (int i = 0; i < cpu_count; i++) {
        put(" ");
        put_integer(cpus[i]);
    }
    put("\n");

    sample_memory();
    start_partner();
    first_pass();
    for (int pass = 1; pass < LEAST_PASSES || now() - began < LEAST_TIME;
         pass++) {
        sleep_for(PAUSE);
        sample_memory();
        for (long i = 0; i < pair_count; i++)
            sample(pairs[i].one, pairs[i].other);
    }
    finish();
}
