#!/usr/bin/env bash
# Replicates live pgbench traffic between two scratch servers, and shows that both sides end up equal.
set -euo pipefail
. "$(dirname "$0")/env.sh"
BIN=${PG_BIN:-$(sandbox 15 "")}
. scripts/scratch.sh
publisher() { "$BIN/psql" -Xq -v ON_ERROR_STOP=1 -p 5501 "$@"; }
subscriber() { "$BIN/psql" -Xq -v ON_ERROR_STOP=1 -p 5502 "$@"; }

echo "== Starting a stock publisher with pgbench's tables, and an empty subscriber"
start_server 5501 wal_level=logical
start_server 5502 shared_preload_libraries=pg_receiver
"$BIN/pgbench" -p 5501 -i -q -s 5 2>/dev/null
publisher -e -c "CREATE PUBLICATION shop FOR ALL TABLES"

echo "== Subscribing, while pgbench writes for ten seconds"
PGOPTIONS="-c synchronous_commit=off" "$BIN/pgbench" -p 5501 -n -c 2 -T 10 | grep -E '^(number of transactions actually|tps)' &
subscriber -et -c "CREATE EXTENSION pg_receiver" -c "SELECT receiver.subscribe('shop', 'host=$SCRATCH port=5501 user=postgres', '{shop}')"
wait $!
subscriber -et -c "SELECT receiver.wait('shop')"
subscriber -ex -c "TABLE receiver.status"

echo "== Each table's row count and checksum"
for table in pgbench_accounts pgbench_branches pgbench_tellers pgbench_history; do
    sums="SELECT count(*), sum(hashtext(r::text)) FROM $table r"
    there=$(publisher -At -c "$sums") here=$(subscriber -At -c "$sums")
    printf '%-18s publisher %-24s subscriber %s\n' "$table" "$there" "$here"
    [ "$there" = "$here" ]
done
echo "== Both sides are equal"
