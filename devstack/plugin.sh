#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
#
# devstack sources this once for each phase. See doc/source/devstack.rst.

# shellcheck source=devstack/lib/nova-epyc
source "$NOVA_EPYC_DIR/devstack/lib/nova-epyc"

case "$1 ${2:-}" in
    "stack pre-install")
        check_nova_epyc
        ;;
    "stack install")
        echo_summary "Installing nova-epyc"
        install_nova_epyc
        ;;
    "stack post-config")
        echo_summary "Configuring nova-epyc"
        configure_nova_epyc
        ;;
    "stack extra")
        init_nova_epyc
        ;;
    "stack test-config")
        configure_nova_epyc_tempest
        ;;
    unstack*)
        unconfigure_nova_epyc
        ;;
    clean*)
        cleanup_nova_epyc
        ;;
esac
