#!/bin/bash
# Builds the Dockerfile from HEAD and runs the result, with no Docker engine and no image registry.
#
#   sudo scripts/check_image.sh WORK_FOLDER [cpu] [cuda]
#
# Needs buildah, debootstrap, curl, openssl and python3. WORK_FOLDER keeps the base for the next run, and needs
# about 20 GB. The cuda check is for a machine with no GPU.
set -euo pipefail

work=$(realpath -m "${1:?usage: check_image.sh WORK_FOLDER [cpu] [cuda]}")
shift
cd "$(dirname "$0")/.."
export BUILDAH_ISOLATION=chroot BUILDAH_FORMAT=docker # the OCI format has no HEALTHCHECK
certificates=/etc/ssl/certs/ca-certificates.crt
container='' server='' runner=''

buildah() { command buildah --storage-driver vfs --root "$work/storage" --runroot "$work/run" "$@"; }
fail() { echo "FAILED: $*" >&2; exit 1; }
free_port() { python3 -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1])'; }

clean_up() {
    [ -z "$server" ] || kill -KILL "$server" 2>/dev/null || true
    [ -z "$container" ] || buildah rm "$container" >/dev/null
    container=''
}
trap clean_up EXIT

make_base() {
    buildah inspect --type image rnnserve-base >/dev/null 2>&1 && return
    if [ ! -x "$work/base/usr/bin/python3" ]; then
        debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm "$work/base"
    fi
    rm -f "$work"/base/var/cache/apt/archives/*.deb
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$work/base" /
    buildah config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet "$container" rnnserve-base
    clean_up
}

# Sets `container`, and `entrypoint`, `cmd` and `healthcheck` to the image's own.
build() {
    # pip trusts what this machine trusts, during the build only.
    buildah build --pull-never --target "$1" --tag "rnnserve-$1" --build-arg BASE_IMAGE=rnnserve-base \
        --volume "$certificates:$certificates:ro" "$work/source"
    container=$(buildah from --pull-never "rnnserve-$1")
    mapfile -t entrypoint < <(setting Entrypoint)
    mapfile -t cmd < <(setting Cmd)
    mapfile -t healthcheck < <(setting Healthcheck.Test | tail -n +2)
    echo "$1: $(du -sh "$(buildah mount "$container")" | cut -f1) unpacked"
    inside "$container" sh -c '[ "$(id -u)" != 0 ]' || fail "the image runs as root"
    inside "$container" sh -c '! (command -v cc || command -v c++)' || fail "the image has a compiler"
    inside "$container" sh -c '! find / -xdev -writable ! -type l ! -type c ! -path /state 2>/dev/null | grep .' ||
        fail "the image's user can write outside /state"
}

setting() { buildah inspect --format "{{range .Docker.Config.$1}}{{println .}}{{end}}" "$container" | grep .; }

# buildah has no --read-only. This covers the only other folders that the image's user could write, as `build` confirms.
inside() {
    local mounts=()
    for folder in /tmp /var/tmp /run/lock /dev/shm; do mounts+=(--volume "$work/empty:$folder:ro"); done
    buildah run "${mounts[@]}" --env RNNSERVE_HOST=127.0.0.1 "$@"
}

# Runs the image's command with these options of `buildah run`, until its health check passes.
start() {
    : >"$work/log"
    inside "$@" "$container" sh -c 'echo $$; exec "$@"' - "${entrypoint[@]}" "${cmd[@]}" >"$work/log" 2>&1 &
    runner=$!
    for _ in $(seq 60); do
        sleep 1
        server=$(grep -m1 -xE '[0-9]+' "$work/log") || continue
        kill -0 "$server" 2>/dev/null || break
        inside "$@" "$container" "${healthcheck[@]}" "$server" 2>/dev/null && return
    done
    fail "the server did not become healthy: $(cat "$work/log")"
}

stop() {
    kill -TERM "$server"
    wait "$runner" || fail "the server did not exit with 0: $(cat "$work/log")"
    server=''
}

# infer URL [curl options]: the reply must be what PyTorch gave for the GRU demo's example.
infer() {
    local example=$work/source/service/rnnserve/demos/co2-gru/example.json
    python3 -c 'import json, sys; print(json.dumps({"sequences": json.load(sys.stdin)["sequences"]}))' <"$example" |
        curl --silent --show-error --fail --noproxy '*' --data-binary @- "$@" |
        python3 -c '
import json, sys
got, expected = (json.load(file)["outputs"][0] for file in (sys.stdin, open(sys.argv[1])))
sys.exit(not all(abs(a[0] - b[0]) < 1e-4 for a, b in zip(got, expected, strict=True)))' "$example" ||
        fail "no right answer from $1"
}

check_cpu() {
    build cpu
    local port
    port=$(free_port)
    start --env "RNNSERVE_PORT=$port"
    infer "http://127.0.0.1:$port/v1/models/co2-gru/infer"
    local stream=(curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$port/v1/models/co2-gru/streams/a")
    "${stream[@]}" --request PUT
    stop
    start --env "RNNSERVE_PORT=$port"
    "${stream[@]}" || fail "a restart lost a stream"
    for path in docs docs/home.js docs/chart.js docs/swagger-ui-bundle.js; do
        curl --silent --fail --noproxy '*' --output /dev/null "http://127.0.0.1:$port/$path" || fail "no /$path"
    done
    stop
    ! inside --env "RNNSERVE_PORT=$port" "$container" "${healthcheck[@]}" 2>/dev/null || fail "healthy when stopped"
    echo "cpu: serves the demos, and keeps a stream across a restart"

    rm -rf "$work/models" "$work/tls"
    mkdir "$work/models" "$work/tls"
    cp -r "$work/source/service/rnnserve/demos/co2-gru" "$work/models/mine"
    openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1 \
        -keyout "$work/tls/key.pem" -out "$work/tls/cert.pem" 2>/dev/null
    chmod -R a+rX "$work/models" "$work/tls"
    cmd+=(--port "$port" --tls-cert /tls/cert.pem --tls-key /tls/key.pem)
    start --volume "$work/models:/models:ro" --volume "$work/tls:/tls:ro" --env RNNSERVE_API_KEY=open-sesame
    local models=https://127.0.0.1:$port/v1/models trust=(--cacert "$work/tls/cert.pem")
    infer "$models/mine/infer" "${trust[@]}" --oauth2-bearer open-sesame
    [[ $(curl --silent --noproxy '*' "${trust[@]}" "$models") == *unauthorized* ]] || fail "the key is not required"
    stop
    echo "cpu: serves a mounted model with TLS and an API key"
}

check_cuda() {
    build cuda
    ! inside --env RNNSERVE_PORT=0 "$container" timeout 120 "${entrypoint[@]}" "${cmd[@]}" >"$work/log" 2>&1 ||
        fail "it started with no GPU"
    cat "$work/log"
    grep -q 'found no working NVIDIA driver' "$work/log" || fail "it did not say that there is no GPU"
    ! grep -q Traceback "$work/log" || fail "it showed a traceback"
    echo "cuda: refuses to start with no GPU"
}

rm -rf "$work/source"
mkdir -p "$work/source" "$work/empty"
git archive HEAD | tar -x -C "$work/source"
make_base
for target in "${@:-cpu}"; do
    "check_$target"
    clean_up
done
