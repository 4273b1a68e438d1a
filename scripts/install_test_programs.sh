#!/bin/sh
# Installs PostgreSQL and Chromium for the tests, unless they are there. tests/programs.py finds them.
set -eu
bin=$1

has() { "$bin/python" tests/programs.py "$1"; }
is_root_on_debian() { [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; }
apt_install() {
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1" >/dev/null
}
sudo=$(is_root_on_debian || echo sudo)

if ! has initdb; then
    conda=$(command -v micromamba || command -v mamba || command -v conda || true)
    if [ -n "$conda" ] && ! is_root_on_debian; then
        "$conda" create -q -y -p "$PWD/.venv-postgresql" --override-channels -c conda-forge postgresql
    elif command -v apt-get >/dev/null; then
        apt_install postgresql
    else
        echo "The tests need PostgreSQL. Install it, or micromamba, and put it on PATH." >&2
        exit 1
    fi
fi

if ! has chromium; then
    # Ubuntu's package is only a pointer to a snap, so elsewhere Playwright fetches its own build.
    if is_root_on_debian && grep -qx ID=debian /etc/os-release; then
        apt_install chromium
    else
        "$bin/playwright" install --only-shell chromium
    fi
fi
