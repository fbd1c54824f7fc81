#!/bin/bash
# SPDX-License-Identifier: Apache-2.0
#
# Install what the lab needs, then run it. See doc/source/lab.rst.
#
# NOVA_EPYC_LAB_DIR    where the lab keeps its files
# NOVA_EPYC_LAB_STACK  whose libvirt, QEMU and guest kernel: backports or system
# NOVA_EPYC_LAB_WHEEL  a wheel to test, in place of one built from this tree

set -o errexit -o nounset -o pipefail

SOURCE=$(dirname "$(dirname "$(readlink -f "$0")")")
NOVA_EPYC_LAB_DIR=$(readlink -m "${NOVA_EPYC_LAB_DIR:-/var/lib/nova-epyc-lab}")
export NOVA_EPYC_LAB_DIR NOVA_EPYC_LAB_STACK=${NOVA_EPYC_LAB_STACK:-backports}
VENV=$NOVA_EPYC_LAB_DIR/venv
# -P keeps the source tree's nova_epyc from hiding the wheel's.
LAB=("$VENV/bin/python" -P -m lab)
PACKAGES=(
    busybox-static cpio gcc genisoimage iproute2 libc6-dev libvirt-clients
    libvirt-daemon libvirt-daemon-system libvirt-dev mariadb-server ovmf
    pkg-config procps python3-dev python3-venv qemu-system-x86 qemu-utils
    rabbitmq-server util-linux
)
# The packages above bring every library that these need.
BACKPORTS=(
    libvirt-clients libvirt-common libvirt-daemon libvirt-daemon-common
    libvirt-daemon-driver-nodedev libvirt-daemon-driver-qemu
    libvirt-daemon-driver-secret libvirt-daemon-log libvirt0
    qemu-system-common qemu-system-data qemu-system-x86 qemu-utils seabios
)

# Without bytecode, every service and every client call compiles its imports.
unset PYTHONDONTWRITEBYTECODE PYTHONPATH

function fail {
    echo "lab: $*" >&2
    exit 2
}

# The lab's code comes from this tree, and the product from the wheel.
function link_lab {
    ln -sfn "$SOURCE/lab" "$("$VENV/bin/python" -c \
        'import sysconfig; print(sysconfig.get_path("purelib"))')/lab"
}

function is_up {
    [[ -x $VENV/bin/python ]] && link_lab && "${LAB[@]}" status &> /dev/null
}

function install_debian_packages {
    local package missing=()
    for package in "${PACKAGES[@]}"; do
        if [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>&1) \
                != installed ]]; then
            missing+=("$package")
        fi
    done
    if (( ${#missing[@]} )); then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive \
            apt-get install -qq --no-install-recommends "${missing[@]}"
    fi
}

# Write apt options that see only the backports, on the machine's own mirror.
function configure_backports {
    local mirror
    # shellcheck disable=SC2016  # apt fills in its own $(FIELD).
    mirror=$(apt-get indextargets --format '$(REPO_URI)' \
        'Origin: Debian' 'Codename: bookworm' | sed -n 1p)
    [[ -n $mirror ]] || fail "the backports stack needs Debian 12's apt sources"
    mkdir -p "$SCRATCH/lists/partial"
    echo "deb $mirror bookworm-backports main" > "$SCRATCH/sources.list"
    cat > "$SCRATCH/apt.conf" <<EOF
Dir::Etc::SourceList "$SCRATCH/sources.list";
Dir::Etc::SourceParts "/dev/null";
Dir::State::Lists "$SCRATCH/lists";
Dir::State::Status "/dev/null";
Dir::Cache "$SCRATCH";
EOF
}

# A stack is unpacked, not installed, so that one machine can hold both.
function fetch_stack {
    local stack=$NOVA_EPYC_LAB_DIR/stacks/$NOVA_EPYC_LAB_STACK
    [[ -d $stack ]] && return
    local apt=(-qq -o APT::Sandbox::User=root) packages=() kernel deb
    apt-get update -qq
    if [[ $NOVA_EPYC_LAB_STACK == backports ]]; then
        configure_backports
        apt+=(--config-file "$SCRATCH/apt.conf")
        packages=("${BACKPORTS[@]}")
        apt-get "${apt[@]}" update
    fi
    kernel=$(apt-cache "${apt[@]}" depends linux-image-cloud-amd64 |
        awk '/Depends: linux-image/ { print $2 }')
    [[ -n $kernel ]] || fail "apt knows no linux-image-cloud-amd64"
    env --chdir "$SCRATCH" \
        apt-get "${apt[@]}" download "$kernel" "${packages[@]}"
    rm -rf "$stack.partial"
    mkdir -p "$stack.partial"
    for deb in "$SCRATCH"/*.deb; do
        if [[ $deb == "$SCRATCH/$kernel"_* ]]; then
            dpkg-deb --fsys-tarfile "$deb" |
                tar -xO --wildcards './boot/vmlinuz-*' \
                > "$stack.partial/vmlinuz"
        else
            dpkg-deb --extract "$deb" "$stack.partial"
        fi
    done
    mv "$stack.partial" "$stack"
}

function uv_pip_install {
    "$VENV/bin/uv" pip install --quiet --python "$VENV/bin/python" "$@"
}

function install_openstack {
    if [[ ! -x $VENV/bin/uv ]]; then
        python3 -m venv "$VENV"
        "$VENV/bin/pip" install --quiet --disable-pip-version-check uv
    fi
    uv_pip_install --requirement "$SOURCE/lab/requirements.txt"
}

function install_wheel {
    local wheel=${NOVA_EPYC_LAB_WHEEL:-}
    if [[ -z $wheel ]]; then
        "$VENV/bin/uv" build --quiet --python "$VENV/bin/python" \
            --out-dir "$SCRATCH" "$SOURCE"
        wheel=$(echo "$SCRATCH"/*.whl)
    fi
    # The extra brings the in-process cloud, which writes the samples' XML.
    uv_pip_install --reinstall-package nova-epyc "${wheel}[demo]"
}

function install_everything {
    command -v apt-get > /dev/null || fail "needs Debian's packages"
    [[ -z ${NOVA_EPYC_LAB_WHEEL:-} || -f $NOVA_EPYC_LAB_WHEEL ]] ||
        fail "NOVA_EPYC_LAB_WHEEL: no such file: $NOVA_EPYC_LAB_WHEEL"
    if is_up; then
        fail "the lab is already up; stop it with: $0 down"
    fi
    echo "lab: installing into $NOVA_EPYC_LAB_DIR"
    mkdir -p "$NOVA_EPYC_LAB_DIR"
    SCRATCH=$(mktemp -d)
    trap 'rm -rf "$SCRATCH"' EXIT
    install_debian_packages
    fetch_stack
    install_openstack
    install_wheel
    rm -rf "$SCRATCH"
}

[[ $EUID == 0 ]] || fail "needs root, to make namespaces and run libvirtd"
[[ $NOVA_EPYC_LAB_STACK =~ ^(backports|system)$ ]] ||
    fail "NOVA_EPYC_LAB_STACK is backports or system, not $NOVA_EPYC_LAB_STACK"
[[ $# != 0 ]] || set -- run

case $1 in
    run | up)
        install_everything
        ;;
    check | down | exec | status)
        [[ -x $VENV/bin/python ]] || fail "not installed; start it with: $0 up"
        ;;
    *)
        fail "usage: $0 run [SCENARIO...] | up | check [SCENARIO...] |" \
            "exec [--host HOST] [COMMAND...] | status | down"
        ;;
esac
link_lab
exec "${LAB[@]}" "$@"
