#!/usr/bin/env bash
# Moves an application's database between two scratch servers under pgbench traffic, and shows the pause that writers saw.
set -euo pipefail
. "$(dirname "$0")/env.sh"
BIN=${PG_BIN:-$(sandbox 15 "")}
[ -n "${PG_BIN:-}" ] || put_command "$BIN"
. scripts/scratch.sh
old() { "$BIN/psql" -Xq -v ON_ERROR_STOP=1 -p 5501 "$@"; }
new() { "$BIN/psql" -Xq -v ON_ERROR_STOP=1 -p 5502 "$@"; }
step() {
    echo "\$ pg_receiver $1 --from port=5501 --to port=5502"
    "$BIN/pg_receiver" "$1" --from port=5501 --to port=5502
}

echo "== Starting a stock server with a bank's tables, a view, a trigger and a role; and an empty one"
start_server 5501 wal_level=logical
start_server 5502 shared_preload_libraries=pg_receiver
"$BIN/pgbench" -p 5501 -i -q -s 5 2>/dev/null
old <<'SQL'
ALTER TABLE pgbench_history ADD id bigserial PRIMARY KEY, ADD at timestamptz DEFAULT clock_timestamp();
CREATE TABLE large_payments (id bigint PRIMARY KEY, delta int);
CREATE FUNCTION flag() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO public.large_payments VALUES (NEW.id, NEW.delta); RETURN NULL; END';
CREATE TRIGGER flag AFTER INSERT ON pgbench_history FOR EACH ROW WHEN (NEW.delta > 4000) EXECUTE FUNCTION flag();
CREATE VIEW books AS SELECT (SELECT sum(abalance) FROM pgbench_accounts) = sum(delta) AS balanced, count(*) AS payments,
    count(*) FILTER (WHERE delta > 4000) = (SELECT count(*) FROM large_payments) AS each_flagged_once FROM pgbench_history;
CREATE ROLE bank LOGIN;
GRANT SELECT, INSERT, UPDATE ON ALL TABLES IN SCHEMA public TO bank;
GRANT USAGE ON pgbench_history_id_seq TO bank;
SQL

# The application writes to the old server until that refuses, and then to the new one.
mkfifo switched
application() {
    "$BIN/pgbench" -p 5501 -U bank -n -c 2 -R 500 -T 600 >/dev/null 2>refused || true
    read -r < switched
    "$BIN/pgbench" -p 5502 -U bank -n -s 5 -c 2 -t 200 >/dev/null 2>&1
}
application &
exec 3<> switched

echo "== Cloning, while the application writes"
step clone

echo "== Comparing rows, and all else"
step verify

echo "== Switching over"
step switchover
echo >&3
wait $!
echo "The old server now says: $(grep -om1 'ERROR.*' refused)"

echo "== The books on the new server, read as the application's role"
new -U bank -c "TABLE books"
last=$(old -At -c "SELECT max(id) FROM pgbench_history")
[ "$(new -At -c "SELECT balanced AND each_flagged_once AND payments = $(old -At -c 'SELECT payments FROM books') + 400 FROM books")" = t ]
new -At -c "SELECT format('== No payment is lost or doubled. Writers saw a pause of %s ms',
                          round(1000 * extract(epoch FROM min(at) FILTER (WHERE id > $last) - max(at) FILTER (WHERE id <= $last)))) FROM pgbench_history"
