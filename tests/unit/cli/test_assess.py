# SPDX-License-Identifier: Apache-2.0
"""``--topology`` and ``assess``, on hosts that run the stock driver."""

import collections
import dataclasses
import json
import shlex
from unittest import mock

from nova_epyc.core.flavor import traits
from nova_epyc.core.stock.placement import ProviderTree
from nova_epyc.core.topology import cpuset
from nova_epyc.toolkit import assessment
from nova_epyc.toolkit.cloud import inventory
from nova_epyc.toolkit.cloud.collect import records
from nova_epyc.toolkit.readers import parts
from nova_epyc.toolkit.simulation import fleet
from tests.unit.cli import samples
from tests.unit.cli import shell
from tests.unit.cli import test_cloud
from tests.unit.cli.test_servers import PLAIN
from tests.unit.cli.test_servers import put

ROME = '--topology=*=1x7502'


def stock(host):
    """Return a host as Nova would record it on the stock driver."""
    layout = host.host_map.host
    [root] = host.provider_tree.providers
    return dataclasses.replace(
        host,
        map_text=None,
        provider_tree=ProviderTree(
            (root._replace(traits=root.traits - traits.ALL),)
        ),
        shared=layout.cpus & ~host.ledger.dedicated,
        processor=inventory.Processor(
            'x86_64',
            'AMD',
            layout.generation.guest_model,
            layout.cpus.bit_count(),
            ' '.join(map(cpuset.to_text, layout.cores)),
        ),
    )


def scattered(name):
    """Return a Rome host. A CCX has 4 cores, and the first is shared."""
    made = test_cloud.host(name)
    for guest, flavor, cores, project in (
        ('wide', 'big', '4,8,16,24', 'p'),
        ('tight', 'big', '12-15', 'p'),
        ('other', 'small', '9', 'q'),
    ):
        text = f'{PLAIN(8 if flavor == "big" else 2)},name={flavor}'
        made = put(made, f'{name}-{guest}', text, cores, project=project)
    return made


def figures(rows):
    found = collections.defaultdict(dict)
    for row in rows:
        found[row['name']][row['figure']] = row['value']
    return found


class TopologyTest(test_cloud.TestCase):
    def test_a_source_that_contradicts_nova_is_refused(self):
        cloud = self.saved(stock(scattered('a')))
        renumbered = samples.lscpu_p(parts.named('1x7502')).splitlines()
        renumbered[2:] = [
            f'{cpu},{cpu // 2},0,0,,0,0,0,{cpu // 8}' for cpu in range(64)
        ]
        for cause, option in (
            ('it has 4 NUMA nodes, and the host has 1', '*=1x7502:nps4'),
            ('it lacks CPUs 32-63', '*=1x7502:nosmt'),
            ('it has 128 CPUs, and the host has 64', '*=1x7742'),
            ('it is an EPYC Milan', 'a=1x7543'),
            ('CPUs 0-1 in it', f'a={self.file(chr(10).join(renumbered))}'),
            ("no compute host matches 'b*'", 'b*=1x7502'),
            ('is not GLOB=SOURCE', '1x7502'),
            ('No such file', 'a=nothing.xml'),
        ):
            self.assert_fails(cause, 'capacity', cloud, f'--topology={option}')

    def test_the_most_precise_pattern_wins(self):
        milan = stock(test_cloud.host('m', part='1x7543'))
        argv = 'host', 'show', self.saved(milan), '--topology=*=1x7543'
        self.assert_fails('their caches differ', *argv, '--topology=*=1x7513')
        self.assert_fails('contradicts', *argv, '--topology=m=1x7502')
        [row] = self.rows(*argv, '--topology=m=1x7513')
        self.assertEqual(':...', row['strip'])

    def test_nova_names_the_generation_that_lscpu_lacks(self):
        path = self.file(samples.lscpu_e(parts.named('1x7502')))
        cloud = self.saved(stock(test_cloud.host('a')))
        [row] = self.rows('host', 'show', cloud, f'--topology=a={path}')
        self.assertEqual((3, 7), (row['free_ccds'], row['free_ccxs']))

    def test_features_correct_the_model_that_libvirt_names(self):
        info = {'vendor': 'AMD', 'model': 'EPYC-Rome', 'features': ['vaes']}
        self.assertEqual(
            'EPYC-Milan', records.processor(json.dumps(info), None).model
        )
        self.assertEqual('', records.processor('baremetal cpu', None).model)

    def test_the_advice_can_be_followed(self):
        kinds = {'c1': '1x7502', 'c2': '1x7543', 'c3': '1x7502'}
        kinds |= {'genoa-1': '1x9354', 'genoa-2': '1x9354'}
        hosts = [stock(test_cloud.host(n, part=p)) for n, p in kinds.items()]
        # One kind has no dedicated CPUs, and still matches the pattern '*'.
        [node] = hosts[1].nodes
        node = node._replace(dedicated=0, free=0)
        hosts[1] = dataclasses.replace(hosts[1], nodes=(node,))
        cloud = self.saved(*hosts)
        page = self.text('assess', cloud)
        self.assertIn('2 hosts: AMD EPYC-Rome, 1 NUMA node, 64 CPUs', page)
        options = [
            shlex.split(line)[1].removesuffix('.xml').split('=')
            for line in page.splitlines()
            if '--topology' in line
        ]
        self.assertEqual(
            [['*', 'c1'], ['genoa-*', 'genoa-1'], ['c2', 'c2']], options
        )
        given = [f'--topology={glob}={kinds[n]}' for glob, n in options]
        found = figures(self.rows('assess', cloud, *given))
        self.assertEqual(5, found['all']['assessed_hosts'])

    def test_what_is_unknown_is_null(self):
        cloud = self.saved(stock(scattered('a')))
        for argv, keys in (
            (('server', 'list'), 'broken_l3_domains neighbours ccds aligned'),
            (('server', 'show', 'a-wide'), 'l3_cpus undedicated_l3_cpus'),
            (('host', 'show'), 'misaligned free_ccds free_ccxs stranded'),
            (('capacity', '--scope=host'), 'free_ccds free_ccxs stranded'),
            (('capacity', '--scope=cloud'), 'free_ccds free_ccxs stranded'),
        ):
            unknown = self.rows(*argv, cloud)[0]
            known = self.rows(*argv, cloud, ROME)[0]
            for key in keys.split():
                self.assertIsNone(unknown[key], (argv, key))
                self.assertIsNotNone(known[key], (argv, key))
            self.assertRegex(
                self.text(*argv, cloud), r'(?s) \? .*Capture|\?\n'
            )
            self.assertNotIn('?', self.text(*argv, cloud, ROME))
        self.assertIn('? misaligned', self.text('server', 'list', cloud))
        plan = self.text('defragment', cloud)
        self.assertIn('leave out 1 host on the stock driver', plan)
        self.assertNotIn('0', plan)
        err = self.cli('server', 'list', '--fragmenting', cloud).err
        self.assertIn('Leaving out the guests of 1 host', err)
        found = figures(self.rows('assess', cloud))
        self.assertIsNone(found['all']['scattered_guests'])
        path = self.folder() / 'metrics'
        self.text('capacity', cloud, '--prometheus', path)
        self.assertNotRegex(path.read_text(), 'stranded"|unit="|aligned"')

    def test_a_stock_host_is_never_taken_for_ours(self):
        ccx = shell.flavor(8)
        cloud = self.saved(
            test_cloud.host('ours', ccx), stock(test_cloud.host('stock', ccx))
        )
        for argv, status in (
            (('audit',), 1),
            (('audit', '--project=p'), 1),
            (('backout', 'check'), 1),
            (('explain', ccx), 0),
            (('drain', 'ours'), 1),
        ):
            self.assertEqual(
                self.rows(*argv, cloud, status=status),
                self.rows(*argv, cloud, ROME, status=status),
            )
        row = self.rows('capacity', cloud, ROME, f'--flavor={ccx},name=x')[1]
        self.assertEqual((6, 0), (row['free_ccxs'], row['fits:x']))

    def test_simulate_takes_the_hosts_as_adopted(self):
        argv = 'simulate', '--requests=20', '--policy=epyc'
        host = test_cloud.host('a')
        cloud = self.saved(stock(host))
        self.assert_fails('--topology', *argv, cloud)
        self.assertEqual(
            self.rows(*argv, self.saved(host)), self.rows(*argv, cloud, ROME)
        )


class AssessTest(test_cloud.TestCase):
    def assess(self, *hosts):
        return figures(self.rows('assess', self.saved(*hosts), ROME))

    def test_guests_free_space_and_keys(self):
        found = self.assess(stock(scattered('a')))
        expected = {
            'pinned_guests': 3,
            'scattered_guests': 1,
            'guests_sharing_l3': 2,
            'guests_sharing_core': 0,
            'dedicated_cpus': 56,
            'unused_cpus': 38,
            'stranded_cpus': 22,
            'ccds': 3,
            'free_ccds': 0,
            'fenced_with_ccx': 6,
            'worst_host': 'a',
        }
        self.assertEqual(expected, {k: found['all'][k] for k in expected})
        keys = 'key', 'fenced', 'fenced:ccx', 'fenced:ccd'
        self.assertEqual(
            [
                ('hw:l3_pinning=ccx', 0, 0, 16),
                ('hw:l3_pinning=auto', 0, 6, 14),
            ],
            [tuple(map(found[name].get, keys)) for name in ('big', 'small')],
        )

    def test_odd_sizes_floating_guests_and_shared_cores(self):
        host = test_cloud.host(
            'a',
            f'{PLAIN(1)},name=one',
            f'{PLAIN(1)},name=one',
            'vcpus=2,name=f',
        )
        first, second, floating = host.guests
        [cell] = first.cells
        sibling = dataclasses.replace(cell, pins={0: cell.pins[0] + 32})
        second = dataclasses.replace(second, project='q', cells=(sibling,))
        host = dataclasses.replace(host, guests=(first, second, floating))
        found = self.assess(stock(host))
        self.assertEqual(2, found['all']['guests_sharing_core'])
        self.assertEqual(
            ('hw:l3_pinning=thread', 2, 'hw:l3_affinity=true'),
            (
                found['one']['key'],
                found['one']['fenced:auto'],
                found['f']['key'],
            ),
        )

    def test_one_row_for_each_name_and_no_key_that_would_refuse_boots(self):
        host = scattered('a')
        wide, tight, other = host.guests
        specs = {**tight.flavor.extra_specs, 'hw:watchdog_action': 'reset'}
        edited = dataclasses.replace(tight.flavor, extra_specs=specs)
        guests = (
            wide,
            dataclasses.replace(tight, flavor=edited),
            dataclasses.replace(
                other,
                flavor=dataclasses.replace(other.flavor, extra_specs={}),
                image=(('hw_cpu_policy', 'dedicated'),),
            ),
        )
        found = self.assess(stock(dataclasses.replace(host, guests=guests)))
        self.assertEqual(
            [(2, 'hw:l3_pinning=ccx'), (1, None)],
            [(found[n]['guests'], found[n]['key']) for n in ('big', 'small')],
        )

    def test_the_gain_is_what_defragment_plans_after_adoption(self):
        hosts = [scattered('a'), scattered('b')]
        gain = self.assess(*map(stock, hosts))['1']
        adopted = self.saved(*map(fleet.packing_unmarked, hosts))
        self.assertEqual({'moves': 1, 'ccds': 2, 'gathered': 1}, gain)
        self.assertIn(
            '1 move would give 2 free CCDs', self.text('defragment', adopted)
        )

    def test_a_large_cloud_is_sampled_and_says_so(self):
        cloud = self.saved(*(stock(scattered(name)) for name in 'abcd'))
        with mock.patch.object(assessment, 'MOST_HOSTS_PLANNED', 2):
            page = ' '.join(self.text('assess', cloud, ROME).split())
        self.assertIn('from a sample of 2 hosts', page)
        self.assertIn('2 4 2', page)
        self.assertIn('Guest A, of flavor big, spans 4 L3 caches', page)
        self.assertIn('[AA CC .. ..] [BB BB BB BB]', page)
