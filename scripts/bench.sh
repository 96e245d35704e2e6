#!/usr/bin/env bash
# bench.sh [SECTION...]: see docs/performance.md.
set -euo pipefail
. "$(dirname "$0")/env.sh"
need_packages postgresql-15-pglogical iproute2
NEWEST_PG_BIN=$(dirname "$(pg_config_of 18)")
PG_BIN=$(sandbox 15 "")
export PG_BIN NEWEST_PG_BIN
mkdir -p target
cargo run --locked -q -p bench -- "$@"
