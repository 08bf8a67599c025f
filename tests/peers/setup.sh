# shellcheck shell=bash
# Sourced from the project's root. Installs what the checks against other programs need, into a
# cache outside the checkout, and puts it on PATH. Written for Debian and Ubuntu.

export TOKENCLOCK_TEST_CACHE="${TOKENCLOCK_TEST_CACHE:-$HOME/.cache/tokenclock}"
mkdir -p "$TOKENCLOCK_TEST_CACHE"
PATH="$TOKENCLOCK_TEST_CACHE/venv/bin:$TOKENCLOCK_TEST_CACHE/node/node_modules/.bin:$PATH"
PATH="$PATH:$TOKENCLOCK_TEST_CACHE/prometheus/usr/bin:$TOKENCLOCK_TEST_CACHE/compose/bin"

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

need_debian() {
  local program=$1
  shift
  command -v "$program" >/dev/null && return
  as_root apt-get update -qq
  as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# Unpacked and not installed, because the package would start a service on every interface.
need_prometheus() {
  command -v prometheus >/dev/null && command -v promtool >/dev/null && return
  as_root apt-get update -qq
  (cd "$TOKENCLOCK_TEST_CACHE" && apt-get download -qq prometheus && dpkg -x prometheus_*.deb prometheus && rm prometheus_*.deb)
}

need_python() {
  local venv="$TOKENCLOCK_TEST_CACHE/venv"
  cmp -s tests/peers/requirements.txt "$venv/requirements.txt" && return
  [ -d "$venv" ] || python3 -m venv "$venv"
  "$venv/bin/pip" install -q -r tests/peers/requirements.txt
  cp tests/peers/requirements.txt "$venv/"
}

need_node() {
  [ -d "$TOKENCLOCK_TEST_CACHE/node/node_modules/@grafana/schema" ] && return
  npm install --silent --no-audit --no-fund --prefix "$TOKENCLOCK_TEST_CACHE/node" @grafana/schema@13.2.3 typescript@5 oxlint@1 \
    @kubernetes-models/prometheus-operator @kubernetes-models/keda
}

need_compose() {
  command -v docker-compose >/dev/null && return
  micromamba create -qy -p "$TOKENCLOCK_TEST_CACHE/compose" -c conda-forge docker-compose
}
