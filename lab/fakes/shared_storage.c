/* SPDX-License-Identifier: Apache-2.0 */

/*
 * Preloaded into every libvirtd. The hosts do share one instances directory,
 * but libvirt live-migrates only from a file system that it knows to be
 * shared, so this calls that directory NFS. INSTANCES is defined when built.
 */

#define _GNU_SOURCE
#include <linux/magic.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

int statfs64(const char *path, struct statfs64 *info)
{
    int result = syscall(SYS_statfs, path, info);

    if (result == 0 && strncmp(path, INSTANCES, strlen(INSTANCES)) == 0)
        info->f_type = NFS_SUPER_MAGIC;
    return result;
}

int statfs(const char *path, struct statfs *info)
{
    return statfs64(path, (struct statfs64 *)info);
}
