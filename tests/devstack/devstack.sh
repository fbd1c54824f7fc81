#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
#
# Run phases of the plugin as devstack would: devstack.sh "stack install" ...
#
# With DEVSTACK_DIR set to a devstack checkout, its own functions load the
# plugin and edit the files. Otherwise the stand-ins below do. Either way,
# whatever would install or wait is only written to $DEST/calls.

set -o errexit

if [[ -n $DEVSTACK_DIR ]]; then
    export TOP_DIR=$DEVSTACK_DIR
    # shellcheck source=/dev/null
    source "$DEVSTACK_DIR/functions"
    enable_plugin nova-epyc unused main
    # Not devstack's own tempest hook.
    TOP_DIR=$DEST
else
    function define_plugin {
        :
    }
    function die {
        echo "$2" >&2
        exit 1
    }
    function trueorfalse {
        echo "${!2:-$1}"
    }
    function is_service_enabled {
        [[ ,$ENABLED_SERVICES, == *,$1,* ]] ||
            [[ $1 == nova && ,$ENABLED_SERVICES == *,n-* ]]
    }
    function iniget_multiline {
        awk -F ' = ' -v section="[$2]" -v option="$3" \
            '/^\[/ { here = $0 == section }
            here && $1 == option { print $2 }' "$1" | xargs
    }
    function iniget {
        iniget_multiline "$@"
    }
    function iniset {
        touch "$1"
        sed -i "/^$3 = /d" "$1"
        printf '[%s]\n%s = %s\n' "$2" "$3" "$4" >> "$1"
    }
    function iniset_multiline {
        local value
        sed -i "/^$3 = /d" "$1"
        # shellcheck disable=SC2068  # devstack splits the values too
        for value in ${@:4}; do
            printf '[%s]\n%s = %s\n' "$2" "$3" "$value" >> "$1"
        done
    }
    # shellcheck source=/dev/null
    function run_phase {
        if [[ $1 == source ]]; then
            source "$DEST/nova-epyc/devstack/settings"
        else
            source "$DEST/nova-epyc/devstack/plugin.sh" "$@"
        fi
    }
fi

function echo_summary {
    :
}
function setup_develop {
    echo "setup_develop $*" >> "$DEST/calls"
}
function sudo {
    "$@"
}
function pip_uninstall {
    echo "pip_uninstall $*" >> "$DEST/calls"
}
# Like the job that it waits for, this writes back what it read earlier.
function async_wait {
    if [[ $1 == configure_neutron_nova && -f $DEST/neutron-job ]]; then
        mv "$DEST/neutron-job" "$NOVA_CONF"
    fi
}

run_phase source
for phase; do
    case $phase in
        "write nova.conf")
            iniset "$NOVA_CONF" DEFAULT compute_driver libvirt.LibvirtDriver
            iniset "$NOVA_CONF" filter_scheduler enabled_filters \
                "$NOVA_FILTERS"
            cp "$NOVA_CONF" "$DEST/neutron-job"
            iniset "$DEST/neutron-job" neutron auth_type password
            ;;
        "start nova")
            async_wait configure_neutron_nova
            cp "$NOVA_CONF" "$NOVA_CPU_CONF"
            ;;
        *)
            # shellcheck disable=SC2086  # a mode and a phase
            run_phase $phase
            ;;
    esac
done
