/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Print the script that is on a lab guest's config drive.
 *
 * The lab's kernel has no modules, so it knows neither CD drives nor ISO 9660.
 * This reads the first IDE drive through its I/O ports. A file begins a
 * sector and is padded with zeros, and only user data begins with "#!".
 */

#include <stdio.h>
#include <string.h>
#include <sys/io.h>

enum {
    DATA = 0x1f0, FEATURES, COUNT_LOW = 0x1f4, COUNT_HIGH, DRIVE,
    STATUS, COMMAND = STATUS, CONTROL = 0x3f6,
};
enum { FAILED = 0x01, HAS_DATA = 0x08, BUSY = 0x80 };
enum { SECTOR = 2048 };

static int wants_transfer(void)
{
    int status;

    while ((status = inb(STATUS)) & BUSY && status != 0xff)
        ;
    return (status & (HAS_DATA | FAILED)) == HAS_DATA;
}

static int read_sector(unsigned number, char *sector)
{
    enum { MASTER = 0xa0, NO_INTERRUPTS = 2, PACKET = 0xa0, READ_10 = 0x28 };
    unsigned char request[12] = {
        READ_10, [4] = number >> 8, [5] = number, [8] = 1,
    };

    outb(MASTER, DRIVE);
    outb(NO_INTERRUPTS, CONTROL);
    outb(0, FEATURES);
    outb(SECTOR % 256, COUNT_LOW);
    outb(SECTOR / 256, COUNT_HIGH);
    outb(PACKET, COMMAND);
    if (!wants_transfer())
        return 0;
    outsw(DATA, request, sizeof request / 2);
    if (!wants_transfer())
        return 0;
    insw(DATA, sector, SECTOR / 2);
    return 1;
}

int main(void)
{
    static char sector[SECTOR + 1];
    int found = 0;

    if (iopl(3)) {
        perror("iopl");
        return 1;
    }
    /* After a reset, a drive may refuse its first request. */
    read_sector(0, sector);
    for (unsigned number = 0; read_sector(number, sector); number++) {
        if (!(found |= !strncmp(sector, "#!", 2)))
            continue;
        fputs(sector, stdout);
        if (strlen(sector) < SECTOR)
            return 0;
    }
    fputs("found no script on a config drive\n", stderr);
    return 1;
}
