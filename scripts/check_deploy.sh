#!/bin/bash
# Checks deploy/ with the tools that read it. Needs no Docker engine and no cluster, only these on the PATH:
# docker compose (or docker-compose), kubectl, kubernetes-validate (from PyPI), promtool, haproxy, and valkey-server
# or redis-server. Run `make test` first, for its .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

compose=(docker compose)
docker compose version >/dev/null 2>&1 || compose=(docker-compose)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# expect_services NAMES [options of docker compose]
expect_services() {
    local found
    "${compose[@]}" "${@:2}" config --quiet
    found=$("${compose[@]}" "${@:2}" config --services | sort | xargs)
    [ "$found" = "$1" ] || { echo "docker compose ${*:2} has $found; expected $1" >&2; exit 1; }
    echo "docker compose ${*:2}: $found"
}

cd deploy/compose
expect_services rnnserve -f compose.yaml
expect_services rnnserve -f compose.yaml -f compose.gpu.yaml
expect_services "prometheus proxy replica rnnserve valkey" -f compose.yaml --profile replicas
expect_services "prometheus proxy replica rnnserve valkey" -f compose.yaml -f compose.gpu.yaml --profile replicas

haproxy -c -dW -f haproxy.cfg
promtool check config --syntax-only prometheus.yml # the key's file exists only in the container
promtool check rules alerts.yml
promtool test rules ../../tests/deploy/alerts_test.yml

for overlay in base gpu; do
    kubectl kustomize "../kubernetes/$overlay" >"$work/$overlay.yaml"
    kubernetes-validate --strict "$work/$overlay.yaml"
done

cd ../..
.venv/bin/python -m pytest --quiet tests/deploy/live_proxy.py
