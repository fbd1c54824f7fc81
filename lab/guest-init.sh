#!/bin/busybox sh
# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=sh
#
# The whole of a lab guest: print what the kernel believes about its CPUs,
# again and again, so that there is a fresh report after a live migration.
# lab/guests.py reads the reports. With run_user_data=yes on the kernel's
# command line, run the user data instead. With report_devices=yes, print the id
# and the NUMA node of each PCI device, for lab/device_guest.py.

/bin/busybox mkdir /proc /sys
/bin/busybox mount -t proc proc /proc
/bin/busybox mount -t sysfs sysfs /sys

if [ -n "${run_user_data-}" ]; then
    /bin/busybox --install -s /bin
    mount -t devtmpfs devtmpfs /dev
    read-user-data > /user-data && chmod +x /user-data && /user-data
    while true; do
        sleep 3600
    done
fi

if [ -n "${report_devices-}" ]; then
    cd /sys/bus/pci/devices || exit
    while true; do
        /bin/busybox grep . ./*/device ./*/numa_node
        echo "report end"
        /bin/busybox sleep 1
    done
fi

cd /sys/devices/system || exit

while true; do
    echo "report begin"
    /bin/busybox grep . /proc/sys/kernel/random/boot_id \
        cpu/cpu*/topology/thread_siblings_list \
        cpu/cpu*/cache/index3/shared_cpu_list \
        node/node*/cpulist node/node*/distance
    /bin/busybox grep -H -m 1 'model name' /proc/cpuinfo
    echo "report end"
    /bin/busybox sleep 5
done
