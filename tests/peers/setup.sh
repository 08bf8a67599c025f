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

# Unpacks a package from another suite of Debian into a folder of the cache. apt gets a source list and
# a state of its own, so that the system's are left alone.
unpack_from_suite() {
  local suite=$1 package=$2 folder="$TOKENCLOCK_TEST_CACHE/$3" state="$TOKENCLOCK_TEST_CACHE/apt/$1"
  local keyring=/usr/share/keyrings/debian-archive-keyring.gpg
  [ -d "$folder" ] && return
  [ -f "$keyring" ] || need_debian "$keyring" debian-archive-keyring
  mkdir -p "$state/lists/partial"
  echo "deb [signed-by=$keyring] http://deb.debian.org/debian $suite main" >"$state/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o Acquire::Languages=none)
  "${apt[@]}" update
  (cd "$state" && "${apt[@]}" download "$package" && dpkg -x "$package"_*.deb unpacked && rm "$package"_*.deb)
  mv "$state/unpacked" "$folder"
}

# These three stay off PATH, where Prometheus 2 is. Their checks know their folders.
need_prometheus3() {
  unpack_from_suite sid prometheus prometheus3
}

need_victoria_metrics() {
  unpack_from_suite sid victoria-metrics victoria-metrics
}

need_gvisor() {
  unpack_from_suite bookworm-backports runsc gvisor
}

need_python() {
  local venv="$TOKENCLOCK_TEST_CACHE/venv"
  cmp -s tests/peers/requirements.txt "$venv/requirements.txt" && return
  [ -d "$venv" ] || python3 -m venv "$venv"
  "$venv/bin/pip" install -q -r tests/peers/requirements.txt
  cp tests/peers/requirements.txt "$venv/"
}

need_node() {
  [ -d "$TOKENCLOCK_TEST_CACHE/node/node_modules/prettier" ] && return
  npm install --silent --no-audit --no-fund --prefix "$TOKENCLOCK_TEST_CACHE/node" @grafana/schema@13.2.3 typescript@5 oxlint@1 \
    prettier@3.6 @kubernetes-models/prometheus-operator @kubernetes-models/keda
}

need_compose() {
  command -v docker-compose >/dev/null && return
  micromamba create -qy -p "$TOKENCLOCK_TEST_CACHE/compose" -c conda-forge docker-compose
}
