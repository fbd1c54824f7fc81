/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Measures one moment for sharing.py, on the first two CPUs that it may use.
 *
 * It probes, runs the command in its arguments on the second CPU, and probes
 * again. Its own lines are NAME,VALUE, like those of redis-benchmark --csv.
 */

#include "pairs.h"

enum { EXECVE = 59, SETSCHEDULER = 144 };

static void report(const char *name, double value)
{
    put(name);
    put(",");
    put_decimal(value);
    put("\n");
}

/* Keep a vCPU from sleeping, since a host mostly moves one as it wakes. */
static void hold(int cpu)
{
    enum { ONLY_WHEN_IDLE = 5 };
    int priority = 0;
    long child = start_child();

    while (!child)
        __asm__ volatile("");
    if (call(SETSCHEDULER, child, ONLY_WHEN_IDLE, (long)&priority, 0) < 0)
        fail("cannot lower a process's priority");
    pin(child, cpu);
}

static void run(char **command, char **environment)
{
    long child = start_child();
    int status;

    if (!child) {
        call(EXECVE, (long)command[0], (long)command, (long)environment, 0);
        fail("cannot start the command");
    }
    if (call(WAIT4, child, (long)&status, 0, 0) < 0 || status)
        fail("the command failed");
}

int main(int count, char **arguments, char **environment)
{
    find_cpus();
    if (count < 2 || cpu_count < 2)
        fail("this needs a command and two CPUs");
    hold(cpus[0]);
    hold(cpus[1]);
    calibrate_clock();
    patience = 250 * MS;
    start_partner();
    report("emulated", is_emulated());
    report("amd", is_amd());
    report("memory", memory_latency());
    /* This also leaves the process, and so the command, on the second CPU. */
    report("before", between(cpus[1], cpus[0], latency));
    report("bandwidth", between(cpus[1], cpus[0], bandwidth));
    run(arguments + 1, environment);
    report("after", between(cpus[1], cpus[0], latency));
    flush(1);
    return 0;
}
