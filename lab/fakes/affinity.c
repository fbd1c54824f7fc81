/* SPDX-License-Identifier: Apache-2.0 */

/*
 * Preloaded into the libvirtd and QEMUs of a simulated host. The kernel would
 * refuse to bind a guest to CPUs and nodes that do not exist, so binding
 * succeeds here and does nothing.
 */

#define _GNU_SOURCE
#include <sched.h>

int sched_setaffinity(pid_t pid, size_t size, const cpu_set_t *mask)
{
    return 0;
}

long mbind(void *start, unsigned long length, int mode,
           const unsigned long *nodes, unsigned long max_node, unsigned flags)
{
    return 0;
}

long set_mempolicy(int mode, const unsigned long *nodes,
                   unsigned long max_node)
{
    return 0;
}

void numa_set_membind(void *nodes)
{
}
