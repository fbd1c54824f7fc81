/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Times the exchange of data between two CPUs, on Linux for x86-64.
 *
 * This process runs on one CPU, and a partner process on the other. Nothing
 * here uses libc, so that a static program fits in a server's user data.
 */

#if !defined(__x86_64__) || !defined(__linux__)
#error "this program is for Linux on x86-64"
#endif

typedef unsigned long u64;

#define KIB 1024UL
#define MIB (1024 * KIB)
#define US 1e3
#define MS 1e6
#define SECOND 1e9
#define MAX_CPUS 2048
/* Two cache lines, because a CPU may fetch lines in pairs. */
#define OWN_LINE __attribute__((aligned(128)))
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define STORE(x, value) __atomic_store_n(&(x), value, __ATOMIC_RELEASE)

/* System calls and output */

enum {
    WRITE = 1, MMAP = 9, IOCTL = 16, MADVISE = 28, NANOSLEEP = 35,
    GETPID = 39, FORK = 57, WAIT4 = 61, GETPPID = 110, PRCTL = 157,
    FUTEX = 202, SETAFFINITY = 203, GETAFFINITY = 204, CLOCK_GETTIME = 228,
    EXIT = 231,
};

static long call(long number, long a, long b, long c, long d)
{
    register long r10 __asm__("r10") = d;
    /* Only mmap reads these two: no file, and no offset. */
    register long r8 __asm__("r8") = -1;
    register long r9 __asm__("r9") = 0;

    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

static char output[4 * KIB];
static long output_length;

static void flush(int file)
{
    for (long done = 0, more; done < output_length; done += more)
        if ((more = call(WRITE, file, (long)output + done,
                         output_length - done, 0)) < 0)
            call(EXIT, 1, 0, 0, 0);
    output_length = 0;
}

static void put(const char *text)
{
    for (; *text; text++) {
        if (output_length == sizeof output)
            flush(1);
        output[output_length++] = *text;
    }
}

static void put_integer(u64 number)
{
    char digit[] = {'0' + number % 10, 0};

    if (number >= 10)
        put_integer(number / 10);
    put(digit);
}

static void put_decimal(double number)
{
    u64 thousandths = number * 1000 + 0.5;

    put_integer(thousandths / 1000);
    put(".");
    for (int unit = 100; unit; unit /= 10)
        put_integer(thousandths / unit % 10);
}

static void fail(const char *reason)
{
    put("\nerror ");
    put(reason);
    put("\n");
    flush(1);
    call(EXIT, 1, 0, 0, 0);
}

enum sharing { SHARED = 1, PRIVATE = 2 };

static void *allocate(u64 bytes, enum sharing sharing)
{
    enum { READ_WRITE = 3, ANONYMOUS = 0x20, HUGE_PAGES = 14 };
    long address = call(MMAP, 0, bytes, READ_WRITE, sharing | ANONYMOUS);

    if (address < 0)
        fail("there is not enough memory");
    call(MADVISE, address, bytes, HUGE_PAGES, 0);
    return (void *)address;
}

/* Fork a process that ends when this one does. Return 0 in the child. */
static long start_child(void)
{
    enum { SIGNAL_AT_PARENTS_DEATH = 1, KILL = 9 };
    long parent = call(GETPID, 0, 0, 0, 0);
    long child;

    flush(1);
    if ((child = call(FORK, 0, 0, 0, 0)) < 0)
        fail("cannot start a process");
    if (!child) {
        call(PRCTL, SIGNAL_AT_PARENTS_DEATH, KILL, 0, 0);
        if (call(GETPPID, 0, 0, 0, 0) != parent)
            call(EXIT, 1, 0, 0, 0);
    }
    return child;
}

/* Time, in nanoseconds */

static double ns_per_tick;

static u64 ticks(void)
{
    unsigned low, high;

    __asm__ volatile("lfence; rdtsc; lfence"
                     : "=a"(low), "=d"(high) : : "memory");
    return (u64)high << 32 | low;
}

static double now(void)
{
    return ticks() * ns_per_tick;
}

static void sleep_for(long ns)
{
    long time[] = {ns / (long)SECOND, ns % (long)SECOND};

    call(NANOSLEEP, (long)time, 0, 0, 0);
}

/* Read the kernel's clock and the tick count at one moment. */
static double read_clocks(u64 *tick)
{
    enum { MONOTONIC = 1 };
    u64 least = -1;
    double ns = 0;

    /* The quickest try is one that nothing interrupted. */
    for (int try = 0; try < 9; try++) {
        long time[2];
        u64 before = ticks(), took;

        call(CLOCK_GETTIME, MONOTONIC, (long)time, 0, 0);
        if ((took = ticks() - before) < least) {
            least = took;
            *tick = before;
            ns = time[0] * SECOND + time[1];
        }
    }
    return ns;
}

static void calibrate_clock(void)
{
    u64 first = 0, last = 0;
    double began = read_clocks(&first), ended;

    sleep_for(10 * MS);
    ended = read_clocks(&last);
    ns_per_tick = (ended - began) / (last - first);
}

static void sort(double *values, int count)
{
    for (int i = 1; i < count; i++)
        for (int j = i; j && values[j] < values[j - 1]; j--) {
            double value = values[j];

            values[j] = values[j - 1];
            values[j - 1] = value;
        }
}

/* CPUs */

static int cpus[MAX_CPUS], cpu_count;

static void find_cpus(void)
{
    /* The kernel refuses a mask that is shorter than its own. */
    static u64 mask[8192 / 64];

    if (call(GETAFFINITY, 0, sizeof mask, (long)mask, 0) < 0)
        fail("cannot list the CPUs");
    for (int cpu = 0; cpu < MAX_CPUS; cpu++)
        if (mask[cpu / 64] >> cpu % 64 & 1)
            cpus[cpu_count++] = cpu;
}

/* Pin a process to a CPU. Process 0 is the caller. */
static void pin(long process, int cpu)
{
    static u64 mask[MAX_CPUS / 64];

    mask[cpu / 64] = 1UL << cpu % 64;
    if (call(SETAFFINITY, process, sizeof mask, (long)mask, 0) < 0)
        fail("cannot pin a process to a CPU");
    mask[cpu / 64] = 0;
}

/* Return the first four letters of the name in a leaf of CPUID. */
static unsigned cpuid_name(unsigned leaf)
{
    unsigned name, c = 0, d;

    __asm__("cpuid" : "+a"(leaf), "=b"(name), "+c"(c), "=d"(d));
    return name;
}

/* Return whether QEMU emulates the CPU. It then calls itself "TCGT...". */
static int is_emulated(void)
{
    return cpuid_name(0x40000000) == 0x54474354;
}

/* Return whether the CPU's vendor is "AuthenticAMD". */
static inline int is_amd(void)
{
    return cpuid_name(0) == 0x68747541;
}

/* The partner */

#define SLOTS 16
#define SLOT_WORDS (16 * KIB / sizeof(u64))

enum task { SLEEP, RETURN_BALL, READ_RING, TASKS };

static struct {
    /* A serial number times TASKS, plus the task. It is also a futex. */
    OWN_LINE unsigned job;
    OWN_LINE unsigned accepted_job;
    /* This process makes it odd, and the partner makes it even. */
    OWN_LINE u64 ball;
    OWN_LINE u64 slots_written;
    OWN_LINE u64 slots_read;
    u64 sum;
    OWN_LINE u64 ring[SLOTS][SLOT_WORDS];
} *shared;

static long partner;
/* How long one measurement may take. Every wait ends at the deadline. */
static double patience = 30 * MS, deadline;

/* Spin until a condition holds. Past the deadline, return 0: no result. */
#define AWAIT(condition)                                                     \
    for (unsigned spins = 1; !(condition); spins++)                          \
        if (spins % 1024 == 0 && now() > deadline)                           \
            return 0

static int replace(u64 *word, u64 old, u64 new)
{
    return __atomic_compare_exchange_n(word, &old, new, 0, __ATOMIC_RELAXED,
                                       __ATOMIC_RELAXED);
}

static void read_slot(void)
{
    u64 next = shared->slots_read, sum = 0;

    if (next == LOAD(shared->slots_written))
        return;
    for (u64 i = 0; i < SLOT_WORDS; i++)
        sum += shared->ring[next % SLOTS][i];
    shared->sum = sum;
    STORE(shared->slots_read, next + 1);
}

static void serve(void)
{
    enum { WAIT = 0 };

    for (;;) {
        unsigned job = LOAD(shared->job);

        STORE(shared->accepted_job, job);
        while (LOAD(shared->job) == job)
            if (job % TASKS == RETURN_BALL)
                replace(&shared->ball, 1, 0);
            else if (job % TASKS == READ_RING)
                read_slot();
            else
                call(FUTEX, (long)&shared->job, WAIT, job, 0);
    }
}

static void start_partner(void)
{
    shared = allocate(sizeof *shared, SHARED);
    if (!(partner = start_child()))
        serve();
}

static void assign(enum task task)
{
    enum { WAKE = 1 };

    STORE(shared->job, (shared->job / TASKS + 1) * TASKS + task);
    call(FUTEX, (long)&shared->job, WAKE, 1, 0);
}

/* Give the partner a task. Return whether it began before the deadline. */
static int begin(enum task task)
{
    assign(task);
    AWAIT(LOAD(shared->accepted_job) == shared->job);
    return 1;
}

/* Measurements. Each returns 0 if the two CPUs did not run together. */

/* Return the nanoseconds in which a cache line goes from CPU to CPU. */
static double latency(void)
{
    enum { BATCHES = 5, TRIPS = 32 };
    double ns[BATCHES];

    if (!begin(RETURN_BALL))
        return 0;
    for (int batch = 0; batch < BATCHES; batch++) {
        double began;

        AWAIT(replace(&shared->ball, 0, 1));
        began = now();
        for (int trip = 0; trip < TRIPS; trip++)
            AWAIT(replace(&shared->ball, 0, 1));
        ns[batch] = (now() - began) / (2 * TRIPS);
    }
    /* An interrupt spoils one batch, and the median leaves that out. */
    sort(ns, BATCHES);
    return ns[BATCHES / 2];
}

/* Return the GB/s that pass from CPU to CPU through a ring of 256 KiB. */
static inline double bandwidth(void)
{
    enum { BATCHES = 5, BATCH_SLOTS = 4 * SLOTS };
    double rates[BATCHES];

    if (!begin(READ_RING))
        return 0;
    for (int batch = 0; batch < BATCHES; batch++) {
        double began = now();

        for (int slot = 0; slot < BATCH_SLOTS; slot++) {
            u64 next = shared->slots_written;

            AWAIT(next - LOAD(shared->slots_read) < SLOTS);
            for (u64 i = 0; i < SLOT_WORDS; i++)
                shared->ring[next % SLOTS][i] = next;
            STORE(shared->slots_written, next + 1);
        }
        AWAIT(LOAD(shared->slots_read) == shared->slots_written);
        rates[batch] = BATCH_SLOTS * sizeof shared->ring[0] / (now() - began);
    }
    sort(rates, BATCHES);
    return rates[BATCHES / 2];
}

/* Return the nanoseconds that it takes to wake a CPU after 100 us idle. */
static inline double wake_time(void)
{
    enum { WAKES = 31 };
    double ns[WAKES];

    for (int wake = 0; wake < WAKES; wake++) {
        double began = now() + 100 * US;

        AWAIT(now() >= began);
        began = now();
        if (!begin(SLEEP))
            return 0;
        ns[wake] = now() - began;
    }
    sort(ns, WAKES);
    return ns[WAKES / 2];
}

/* Make one of the measurements above between two CPUs. */
static double between(int cpu, int other, double (*measurement)(void))
{
    double result;

    pin(partner, other);
    pin(0, cpu);
    deadline = now() + patience;
    result = measurement();
    assign(SLEEP);
    return result;
}

/* Return the nanoseconds that it takes to read a line from memory. */
static inline double memory_latency(void)
{
    /* One line in each page, in an order that no prefetcher follows. */
    enum { LINES = 64, STRIDE = (4 * KIB + 64) / sizeof(u64), TRIES = 9 };
    static volatile u64 chain[LINES * STRIDE];
    double ns[TRIES];

    for (u64 line = 0; line < LINES; line++)
        chain[line * STRIDE] = (line * 21 + 13) % LINES * STRIDE;
    for (int try = 0; try < TRIES; try++) {
        double began;

        for (u64 line = 0; line < LINES; line++)
            __asm__ volatile("clflush %0" : : "m"(chain[line * STRIDE]));
        __asm__ volatile("mfence" : : : "memory");
        began = now();
        for (u64 line = 0, next = 0; line < LINES; line++)
            next = chain[next];
        ns[try] = (now() - began) / LINES;
    }
    sort(ns, TRIES);
    return ns[TRIES / 2];
}
