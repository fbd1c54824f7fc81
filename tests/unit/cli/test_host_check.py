# SPDX-License-Identifier: Apache-2.0
import json
import textwrap
import unittest

from nova_epyc.toolkit.advice import checks
from nova_epyc.toolkit.readers import parts
from tests.unit.cli import samples
from tests.unit.cli import shell

CPU = f'{samples.SYSTEM}/cpu'
PAGES = (
    f'{samples.SYSTEM}/node/node1/hugepages/hugepages-1048576kB/nr_hugepages'
)
KVM = 'sys/module/kvm_amd/parameters'
NIC = 'sys/bus/pci/devices/0000:c1:00.0'
SCHED = 'sys/kernel/debug/sched'
CONF = 'etc/nova/nova.conf'
RESERVE = 'reserved_huge_pages = node:1,'
KINDS = 'sev', 'sev-es', 'sev-snp'


def encrypted(kind):
    return shell.flavor(2, 'core', f'name={kind}', f'hw:sev={kind}')


def conf(
    dedicated='2-7,10-15,18-23,26-31', shared='0-1', memory=6000, ratio=1
):
    return (
        f'[DEFAULT]\nreserved_host_memory_mb = {memory}\n'
        f'compute_driver = epyc.EpycDriver\n'
        f'ram_allocation_ratio = {ratio}\ntransport_url = rabbit://a:100%@b\n'
        f'[compute]\ncpu_dedicated_set = 1\ncpu_shared_set = {shared}\n'
        f'cpu_dedicated_set = "{dedicated}"\n'
    )


TUNED = {
    **samples.sysfs(),
    CONF: conf(),
    'etc/tuned/active_profile': 'virtual-host',
    'proc/2/comm': 'kthreadd',
    'proc/700/comm': 'tuned',
    'proc/cmdline': 'ro hugepagesz=1G hugepages=58',
    'proc/irq/90/effective_affinity_list': '8',
    'proc/irq/91/effective_affinity_list': '12',
    'proc/irq/91/vfio-msix[0]/x': '',
    'proc/sys/kernel/numa_balancing': 0,
    'sys/kernel/mm/ksm/run': 0,
    'sys/kernel/mm/transparent_hugepage/enabled': 'always madvise [never]',
    f'{CPU}/cpu0/cpuidle/state2/name': 'C2',
    f'{CPU}/cpu0/cpuidle/state3/disable': 1,
    f'{CPU}/cpufreq/policy0/scaling_governor': 'performance',
    f'{CPU}/vulnerabilities/spectre_v2': 'Mitigation: Retpolines',
    f'{KVM}/avic': 'Y',
    f'{KVM}/npt': 'Y',
    f'{KVM}/sev': 'Y',
    f'{NIC}/class': '0x020000',
    f'{NIC}/msi_irqs/90': 'msix',
    f'{NIC}/msi_irqs/91': 'msix',
    f'{NIC}/numa_node': 1,
    f'{SCHED}/features': '',
}

# What to change, the check that must object, and words from its fix.
FAULTS = (
    ({CONF: conf(shared='0-2')}, 'cpu-sets', '26-31 and cpu_shared_set = 0-1'),
    ({CONF: conf('2-7,18-23,99')}, 'cpu-sets', 'set = 2-7,18-23 and'),
    ({CONF: conf('2-7,10-15')}, 'cpu-sets', '18-23,26-31 become dedicated'),
    ({CONF: conf('^2')}, 'cpu-sets', 'a range before'),
    ({CONF: conf() + '[DEFAULT]\nvcpu_pin_set=2'}, 'cpu-sets', 'remove vcpu'),
    ({CONF: conf('') + '[DEFAULT]\nvcpu_pin_set=2'}, 'cpu-sets', 'rename'),
    (
        {CONF: conf('') + '[DEFAULT]\nreserved_host_cpus = 2'},
        'cpu-sets',
        'remove reserved_host_cpus',
    ),
    ({CONF: conf('3-7,10-15,19-23,26-31')}, 'l3-boundaries', '2-7,10-15'),
    ({CONF: conf('2-15,18-31')}, 'kept-cpus', 'any guest off CPUs 8,24'),
    ({CONF: conf().replace('epyc.Epyc', 'libvirt.Libvirt')}, 'driver', 'Epyc'),
    ({'proc/cmdline': 'isolcpus=nohz,domain,1-7'}, 'isolation', 'isolcpus'),
    (
        {CONF: conf() + '[pci]\ndevice_spec={}', 'proc/cmdline': 'iommu=off'},
        'iommu',
        'iommu=pt',
    ),
    (
        {CONF: conf() + f'[DEFAULT]\n{RESERVE}size:2MB,count:1'},
        'huge-pages',
        'reserve fewer',
    ),
    (
        {CONF: conf() + f'[DEFAULT]\n{RESERVE}size:1048576,count:4'},
        'kept-memory',
        'between 7373 and',
    ),
    ({CONF: conf(memory=512)}, 'kept-memory', 'reserved_host_memory_mb'),
    ({PAGES: 32}, 'kept-memory', 'fewer huge pages'),
    ({PAGES: 0}, 'huge-pages', 'hugepages=58'),
    ({'proc/cmdline': 'ro'}, 'huge-pages', 'hugepages=58'),
    (
        {'sys/kernel/mm/transparent_hugepage/enabled': '[always] never'},
        'transparent-huge-pages',
        'never',
    ),
    ({'proc/sys/kernel/numa_balancing': 1}, 'numa-balancing', 'disable'),
    ({'proc/9/comm': 'numad'}, 'numad', 'disable'),
    ({'sys/kernel/mm/ksm/run': 1}, 'ksm', 'ksm/run'),
    ({CONF: conf(ratio=1.5)}, 'memory-overcommit', '= 1.0'),
    (
        {f'{CPU}/cpufreq/policy9/scaling_governor': 'schedutil'},
        'governor',
        'performance',
    ),
    ({f'{CPU}/cpu0/cpuidle/state3/disable': 0}, 'idle-states', 'max_cstate=2'),
    ({'proc/cmdline': 'idle=poll'}, 'idle-states', 'drop idle=poll'),
    (
        {'etc/tuned/active_profile': 'cpu-partitioning'},
        'tuned',
        'virtual-host',
    ),
    ({f'{KVM}/npt': 'N'}, 'nested-paging', 'npt=1'),
    (
        {f'{CPU}/vulnerabilities/retbleed': 'Vulnerable'},
        'mitigations',
        'kernel',
    ),
    ({'proc/irq/90/effective_affinity_list': 10}, 'interrupts', '8-9,24-25'),
    ({'proc/irq/90/effective_affinity_list': 0}, 'interrupts', 'irq/90'),
)


class HostCheckTest(shell.Mixin, unittest.TestCase):
    def check(self, source, *options):
        if isinstance(source, dict):
            source = self.file(samples.tar(source, 'w'))
        status, out, _ = self.cli('host', 'check', source, '-f=json', *options)
        rows = {row['check']: row for row in json.loads(out)}
        warned = any(row['status'] == 'warning' for row in rows.values())
        self.assertEqual(int(warned), status)
        return rows

    def statuses(self, *argv):
        return {name: row['status'] for name, row in self.check(*argv).items()}

    def test_a_tuned_host_passes_and_is_not_changed(self):
        root = samples.write(TUNED, self.folder())
        before = {path: path.stat().st_mtime_ns for path in root.rglob('*')}
        self.assertEqual(
            dict.fromkeys(checks.CHECKS, 'ok'), self.statuses(root)
        )
        self.assertEqual(
            before, {path: path.stat().st_mtime_ns for path in root.rglob('*')}
        )

    def test_each_fault_is_found_with_its_fix(self):
        for change, name, fix in FAULTS:
            with self.subTest(change):
                row = self.check({**TUNED, **change})[name]
                self.assertEqual('warning', row['status'])
                self.assertIn(fix, row['fix'])
        self.assertEqual(
            {'avic', 'sched-cache', 'sev'},
            set(checks.CHECKS) - {name for _, name, _ in FAULTS},
        )

    def test_sev_that_is_off_is_only_reported(self):
        row = self.check({**TUNED, f'{KVM}/sev': 'N'})['sev']
        self.assertEqual('info', row['status'])
        self.assertIn('kvm_amd.sev=1', row['fix'])

    def test_avic_and_what_inhibits_it(self):
        def cpu(family, model, flags='svm avic x2avic'):
            return {
                'proc/cpuinfo': 'processor\t: 0\nvendor_id\t: AuthenticAMD\n'
                f'cpu family\t: {family}\nmodel\t\t: {model}\n'
                f'flags\t\t: {flags}\nbugs\t\t: avic'
            }

        genoa = cpu(25, 17)
        for change, status, said in (
            ({f'{KVM}/avic': 1}, 'ok', 'timer policy'),
            (cpu(25, 1), 'ok', 'before Zen 4'),
            (genoa, 'info', 'only idle polling'),
            (cpu(26, 2, 'svm x2avic'), 'info', 'does not offer it'),
            (genoa | {f'{KVM}/npt': 'N'}, 'info', 'nested paging'),
            (genoa | {f'{KVM}/sev_snp': 'Y'}, 'info', 'SEV-SNP'),
        ):
            row = self.check({**TUNED, f'{KVM}/avic': 'N', **change})['avic']
            self.assertEqual(status, row['status'], change)
            self.assertIn(said, row['detail'])

    def test_sched_cache_and_whether_homes_still_help(self):
        files = {k: v for k, v in TUNED.items() if not k.startswith(SCHED)}
        files['proc/sys/kernel/osrelease'] = '7.3.0'
        switch, config = f'{SCHED}/llc_balancing/enabled', 'boot/config-7.3.0'
        for change, role, status, said in (
            ({switch: 1}, 'shared', 'info', 'up to 1 busy vCPU in'),
            ({switch: 1}, 'mixed', 'info', 'homes still help'),
            ({switch: 1}, 'pinned', 'ok', 'on; it does not affect'),
            ({switch: 0}, 'shared', 'ok', 'only homes'),
            ({f'{SCHED}/features': ''}, 'shared', 'ok', 'only homes'),
            ({config: 'CONFIG_SMP=y'}, 'shared', 'ok', 'only homes'),
            ({config: 'CONFIG_SCHED_CACHE=y'}, 'shared', 'unknown', SCHED),
            ({f'{SCHED}/llc_balancing/x': 1}, 'shared', 'unknown', SCHED),
        ):
            row = self.check(files | change, '--role', role)['sched-cache']
            self.assertEqual(status, row['status'], change)
            self.assertIn(said, row['detail'])
        # The kernel's manual gives 6 threads for an L3 of 8 cores with SMT.
        milan = {**samples.sysfs(parts.named('1x7763')), switch: 1}
        row = self.check(milan, '--role=shared')['sched-cache']
        self.assertIn('up to 6 busy vCPUs', row['detail'])

    def test_nothing_asks_for_mem_encrypt(self):
        off = {**TUNED, f'{KVM}/sev': 'N'}
        self.assertNotIn('mem_encrypt', str(self.check(off)))
        self.assertNotIn('mem_encrypt', self.text('host', 'advise', '2x9654'))
        booted = {**TUNED, 'proc/cmdline': 'hugepages=58 mem_encrypt=on'}
        row = self.check(booted)['sev']
        self.assertEqual('info', row['status'])
        self.assertIn('remove mem_encrypt=on', row['fix'])

    def test_snp_takes_the_place_of_sev_es(self):
        files = {**TUNED, f'{KVM}/sev_es': 'Y', f'{KVM}/sev_snp': 'N'}
        for snp, detail, fits in (
            ('N', 'on: sev, sev-es', [True, True, False]),
            ('Y', 'on: sev, sev-snp', [True, False, True]),
        ):
            source = self.file(samples.tar({**files, f'{KVM}/sev_snp': snp}))
            said = self.check(source)['sev']['detail']
            self.assertEqual(detail, said.split(';')[0])
            rows = self.rows(
                *('flavor', 'check', *map(encrypted, KINDS), source), status=1
            )
            self.assertEqual(fits, [row['fits'] for row in rows])

    def test_no_planned_host_has_both_sev_es_and_snp(self):
        for part, kinds, fits in (
            ('1x9654', KINDS, [True, True, False]),
            ('1x9654', KINDS[::-1], [True, False, True]),
            ('1x7742', KINDS[::-1], [False, True, True]),
        ):
            options = [f'--flavor={encrypted(kind)}' for kind in kinds]
            rows = self.rows('plan', part, *options, status=1)
            self.assertEqual(fits, [row['fits'] for row in rows])
        # flavor check tries each flavor alone.
        self.text('flavor', 'check', *map(encrypted, KINDS), '1x9654')

    def test_drop_in_files_are_read_in_novas_order(self):
        def driver(name):
            return f'[DEFAULT]\ncompute_driver = {name}.EpycDriver'

        names = [
            'nova.conf',
            'nova-compute.conf',
            'nova.conf.d/10-a.conf',
            'nova.conf.d/9-b.conf',
            'nova-compute.conf.d/00.conf',
            'nova-cpu.conf',
        ]
        files = {
            **TUNED,
            'etc/nova/nova.conf.d/z.conf.rpmsave': 'not an option',
            'etc/nova/nova.conf.d/.z.conf': 'not an option',
        }
        for name in names:
            files[f'etc/nova/{name}'] = driver('epyc')
            self.assertEqual('ok', self.statuses(files)['driver'], name)
            files[f'etc/nova/{name}'] = driver('other')
        folder = samples.write(
            {'b.conf': conf(), 'a.conf': conf('1-31'), 'c.txt': '?'},
            self.folder(),
        )
        self.assertEqual(
            self.check(TUNED), self.check(TUNED, f'--config-file={folder}')
        )

    def test_a_huge_nova_conf_is_refused(self):
        text = '\n' * (2 << 20) + conf()
        archive = self.file(samples.tar({**TUNED, CONF: conf() + text}))
        for argv in [archive], ['2x7742', f'--config-file={self.file(text)}']:
            self.assert_fails('limit of 1 MiB', 'host', 'check', *argv)

    def test_reserved_small_pages_are_the_hosts_memory(self):
        def reserving(size, mib):
            return conf(memory=512) + ''.join(
                f'[DEFAULT]\nreserved_huge_pages = node:{node},size:{size},'
                f'count:{mib * 256}\n'
                for node in (0, 1)
            )

        for size in '4', '4KB':
            rows = self.check({**TUNED, CONF: reserving(size, 2048)})
            self.assertEqual({'ok'}, {row['status'] for row in rows.values()})
            self.assertIn('keeps 4096 MiB', rows['kept-memory']['detail'])
        row = self.check({**TUNED, CONF: reserving(4, 4096)})['huge-pages']
        self.assertIn('from node 0, which has 3072 MiB', row['detail'])

    def test_governors_that_nova_sets(self):
        managed = conf() + (
            '[libvirt]\ncpu_power_management = true\n'
            'cpu_power_management_strategy = governor\n'
        )
        for text, cpu, name, status in (
            (managed, 2, 'powersave', 'ok'),
            (managed, 1, 'powersave', 'warning'),
            (managed, 2, 'ondemand', 'warning'),
            (f'{managed}cpu_power_governor_low=ondemand', 2, 'ondemand', 'ok'),
            (f'{managed}cpu_power_governor_high=x', 2, 'powersave', 'warning'),
            (managed.replace('true', 'false'), 2, 'powersave', 'warning'),
        ):
            path = f'{CPU}/cpufreq/policy{cpu}/scaling_governor'
            statuses = self.statuses({**TUNED, CONF: text, path: name})
            self.assertEqual(status, statuses['governor'], (text, cpu, name))
        # Under this strategy, Nova does not start with offline CPUs.
        files = {**TUNED, CONF: managed, f'{CPU}/online': '0-14,16-30'}
        self.assertEqual('warning', self.statuses(files)['cpu-sets'])

    def test_a_node_without_cpus_gets_no_huge_pages(self):
        node = f'{samples.SYSTEM}/node'
        files = {
            **{k: v for k, v in TUNED.items() if 'distance' not in k},
            f'{node}/online': '0-2',
            f'{node}/node2/cpulist': '',
            f'{node}/node2/meminfo': f'Node 2 MemTotal: {256 << 20} kB',
        }
        argv = 'host', 'advise', self.file(samples.tar(files))
        for options, pages in (
            ([], '0:29,1:29,2:0'),
            (['--huge-pages=21'], '0:11,1:10,2:0'),
        ):
            self.assertIn(f'hugepages={pages} ', self.text(*argv, *options))
        self.assert_fails('at most 60', *argv, '--huge-pages=64')
        self.assertEqual('ok', self.statuses(files)['huge-pages'])
        files[PAGES.replace('node1', 'node2')] = 9
        self.assertIn('no CPUs', self.check(files)['huge-pages']['detail'])

    def test_another_vendor_gets_no_advice_for_amd(self):
        files = {k: v for k, v in TUNED.items() if not k.startswith(KVM)}
        files[f'{CPU}/cpu0/cpuidle/state3/disable'] = 0
        for sign in (
            {'proc/cpuinfo': 'processor : 0\nvendor_id\t: GenuineIntel'},
            {
                'proc/cpuinfo': '',
                f'{CPU}/modalias': 'cpu:type:x86,ven0000fam0006mod008F:',
            },
        ):
            source = self.file(samples.tar(files | sign))
            for command in 'advise', 'check':
                text = self.text('host', command, source)
                self.assertIn('not an AMD host', text)
                self.assertNotRegex(text, 'kvm_amd|max_cstate|EpycDriver')
        unnamed = self.text('host', 'advise', self.file(samples.lscpu_e()))
        self.assertIn('If this is not an AMD host', unnamed)

    def test_what_cannot_be_seen_is_unknown(self):
        unknown = dict.fromkeys(checks.CHECKS, 'unknown')
        self.assertEqual(unknown, self.statuses('2x7742'))
        container = {**samples.sysfs(), 'proc/2/comm': 'bash'}
        self.assertEqual(unknown, self.statuses(container))
        self.assertEqual(unknown, self.statuses(self.file(samples.lscpu_e())))

    def test_it_says_when_most_checks_could_not_be_made(self):
        option = f'--config-file={self.file(conf())}'
        argv = 'host', 'check', self.file(samples.lscpu_e()), option
        self.assertIn('Most checks (17 of 22)', self.text(*argv))
        self.assertIn('Most checks', self.cli(*argv, '-f=json').err)
        tuned = self.file(samples.tar(TUNED))
        self.assertNotIn('Most checks', self.text('host', 'check', tuned))

    def test_what_harms_pinned_guests_is_allowed_for_shared_ones(self):
        files = {
            **TUNED,
            'proc/9/comm': 'numad',
            'proc/sys/kernel/numa_balancing': 1,
            'sys/kernel/mm/ksm/run': 1,
        }
        for text, wanted in (
            (conf('', '1-15,17-31', ratio=1.5), []),
            (conf('', ''), []),
            (
                conf('4-7,12-15,20-23,28-31', '1-3,8-11,17-19,24-27', ratio=2),
                ['numad', 'memory-overcommit'],
            ),
        ):
            statuses = self.statuses({**files, CONF: text})
            warned = [name for name in statuses if statuses[name] == 'warning']
            self.assertEqual(wanted, warned)

    def test_a_role_that_the_sets_do_not_give(self):
        for role, text in (
            ('pinned', conf('')),
            ('shared', conf()),
            ('mixed', conf(shared='')),
        ):
            row = self.check({**TUNED, CONF: text}, '--role', role)['cpu-sets']
            self.assertEqual('warning', row['status'])
            self.assertIn(f'--role {role}', row['fix'])

    def test_an_nfv_host_may_poll(self):
        files = {**TUNED, 'etc/tuned/active_profile': 'cpu-partitioning'}
        self.assertEqual('info', self.statuses(files, '--taken=9')['tuned'])

    def test_later_files_override_and_any_source_will_do(self):
        first = f'--config-file={self.file(conf("1-31", ""))}'
        second = f'--config-file={self.file(conf().encode("utf-16"))}'
        host = self.file(samples.lscpu_e())
        self.assertEqual('warning', self.statuses(host, first)['cpu-sets'])
        self.assertEqual('ok', self.statuses(host, first, second)['cpu-sets'])

    def test_cpus_that_nova_took_offline_are_no_fault(self):
        files = {**TUNED, f'{CPU}/online': '0-14,16-30'}
        self.assertEqual('warning', self.statuses(files)['cpu-sets'])
        files[CONF] += '[libvirt]\ncpu_power_management = true'
        self.assertEqual('ok', self.statuses(files)['cpu-sets'])
        files[CONF] = files[CONF].replace('26-31', '26-31,99')
        for each in files, {**TUNED, CONF: files[CONF]}:
            self.assertIn('CPUs 99 ', self.check(each)['cpu-sets']['detail'])

    def test_an_empty_nova_conf_is_pointed_out(self):
        row = self.check({**TUNED, CONF: ''})['cpu-sets']
        self.assertIn('names no CPU set', row['detail'])

    def test_nova_conf_is_read_as_nova_reads_it(self):
        plain = conf(shared='0-1,8-9,16-17,24-25')
        wanted = self.check({**TUNED, CONF: plain})
        for text in (
            conf('0-31,^0-1,^8-9,^16-17,^24-25', '0-1,8-9,\n 16-17,24-25'),
            plain.replace('= 6000', '= $reserved_host_disk_mb')
            + '[DEFAULT]\nreserved_host_disk_mb = 6000\n',
            plain.replace('ratio = 1', 'ratio = ${epyc.max_die_cores}')
            + '[epyc]\nmax_die_cores = 1\n',
            plain + '[DEFAULT]\nconfig_dir = /no/such/folder\n',
            plain + '[database]\nconnection = mysql://a:$b@c\n',
            textwrap.indent(plain, '    '),
        ):
            option = f'--config-file={self.file(text)}'
            self.assertEqual(wanted, self.check(TUNED, option), text)

    def test_a_bad_nova_conf_is_not_quoted(self):
        for cause, content in (
            ('line 2', '[DEFAULT]\nhunter2\n'),
            ('line 1', 'password = hunter2\n'),
            ('limit of', conf('0-4000000000')),
            ('not a number', conf(ratio='hunter2')),
            ('not a list', conf() + ' password = hunter2\n'),
            ('not a list', '[DEFAULT]\nkey = hunter2\n' + conf('$key')),
            ('not a list', conf('$hunter2')),
            ('not like', f'[DEFAULT]\n{RESERVE}size:hunter2,count:1'),
            ('not a list', conf('$cpu_dedicated_set')),
        ):
            option = f'--config-file={self.file(content)}'
            err = self.assert_fails(cause, 'host', 'check', '2x7742', option)
            self.assertNotIn('hunter2', err)
