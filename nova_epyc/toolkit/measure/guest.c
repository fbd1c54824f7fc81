/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The program that "nova-epyc measure" runs in a guest.
 *
 * The compiler's options define MEMORY_MIB, the memory to use, and TEST_MS,
 * the time for each test. With THRASH the program is a noisy neighbour, and
 * never ends. Otherwise it prints one line of NAME=VALUE, where 0 is no result.
 */

#include "pairs.h"

#define TEST_TIME (TEST_MS * MS)
/* This is larger than the L2 of any EPYC, and fits in its L3. */
#define L3_SET_BYTES (8 * MIB)

/* Work on a buffer for a short time, and return how much was done. */
typedef u64 work(u64 *buffer, u64 words);

static u64 random_state = 1;

static u64 random_below(u64 limit)
{
    random_state = random_state * 6364136223846793005UL + 1442695040888963407;
    return (unsigned __int128)random_state * limit >> 64;
}

/* Add two parts of the buffer into a third. Return the bytes moved. */
static u64 add_arrays(u64 *buffer, u64 words)
{
    enum { STEP = 8 * KIB };
    static u64 offset;
    u64 third = words / 3 / STEP * STEP;
    u64 *restrict sum = buffer + offset;
    const u64 *restrict a = sum + third, *restrict b = a + third;

    for (u64 i = 0; i < STEP; i++)
        sum[i] = a[i] + b[i];
    offset = (offset + STEP) % third;
    return 3 * STEP * sizeof(u64);
}

/* Read random words, each after the last has arrived. Return how many. */
static u64 read_randomly(u64 *buffer, u64 words)
{
    enum { READS = 1024 };

    for (int i = 0; i < READS; i++)
        random_state += buffer[random_below(words)];
    return READS;
}

static u64 *filled_buffer(u64 bytes)
{
    u64 *buffer = allocate(bytes, PRIVATE);

    /* No two pages are alike, so the host cannot merge them. */
    for (u64 i = 0; i < bytes / sizeof(u64); i++)
        buffer[i] = random_below(-1UL);
    return buffer;
}

/*
 * Run work on all vCPUs at once, and return how much they do in a nanosecond.
 * Without a common buffer, each has its own part of MEMORY_MIB.
 */
static double on_all_cpus(work *work, u64 *common, u64 bytes)
{
    struct { int ready; double rates[MAX_CPUS]; } *results;
    double total = 0;

    results = allocate(sizeof *results, SHARED);
    for (int i = 0; i < cpu_count; i++) {
        u64 *buffer, done = 0;
        double began, elapsed;

        if (start_child())
            continue;
        /* Pin first, so that the memory comes from the vCPU's own node. */
        pin(0, cpus[i]);
        random_state = ticks() + i;
        buffer = common ? common : filled_buffer(bytes);
        __atomic_add_fetch(&results->ready, 1, __ATOMIC_RELEASE);
        if (THRASH && LOAD(results->ready) == cpu_count) {
            put("thrashing\n");
            flush(1);
        }
        while (LOAD(results->ready) < cpu_count)
            sleep_for(MS);
        began = now();
        do
            done += work(buffer, bytes / sizeof(u64));
        while ((elapsed = now() - began) < TEST_TIME || THRASH);
        results->rates[i] = done / elapsed;
        call(EXIT, 0, 0, 0, 0);
    }
    for (int i = 0, status = 0; i < cpu_count; i++)
        if (call(WAIT4, -1, (long)&status, 0, 0) < 0 || status)
            fail("a test was killed; the flavor may have too little memory");
    for (int i = 0; i < cpu_count; i++)
        total += results->rates[i];
    return total;
}

/* Return the mean of a measurement over random pairs of vCPUs. */
static double mean_of_pairs(double (*measurement)(void))
{
    double began = now(), total = 0;
    u64 count = 0;

    /* On a busy host it can take a while until two vCPUs run together. */
    while (cpu_count > 1 && now() - began < TEST_TIME + !count * 5 * SECOND) {
        int one = random_below(cpu_count);
        int other = (one + 1 + random_below(cpu_count - 1)) % cpu_count;
        double result = between(cpus[one], cpus[other], measurement);

        total += result;
        count += result > 0;
    }
    return count ? total / count : 0;
}

static void report(const char *name, double value)
{
    put(name);
    put("=");
    put_decimal(value);
    put(" ");
}

/* The kernel starts a program with a stack that is not aligned for C. */
__attribute__((force_align_arg_pointer)) void _start(void)
{
    u64 bytes;

    find_cpus();
    calibrate_clock();
    bytes = MEMORY_MIB * MIB / cpu_count;
    if (bytes < MIB)
        bytes = MIB;
    if (THRASH)
        on_all_cpus(add_arrays, 0, bytes);

    patience = 250 * MS;
    start_partner();
    report("emulated", is_emulated());
    report("memory_bandwidth", on_all_cpus(add_arrays, 0, bytes));
    report("random_access", cpu_count / on_all_cpus(read_randomly, 0, bytes));
    report("l3_access", cpu_count / on_all_cpus(read_randomly,
                                                filled_buffer(L3_SET_BYTES),
                                                L3_SET_BYTES));
    /* These come last, because they pin this process. */
    report("vcpu_latency", mean_of_pairs(latency));
    report("vcpu_bandwidth", mean_of_pairs(bandwidth));
    report("wake_time", mean_of_pairs(wake_time) / US);
    put("\n");
    flush(1);
    call(EXIT, 0, 0, 0, 0);
}
