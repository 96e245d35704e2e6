# Sourced. Scratch servers from $BIN, on sockets in one directory, removed when the script ends.
SCRATCH=$(mktemp -d)
as_server() { if [ "$(id -u)" = 0 ]; then runuser -u postgres -- "$@"; else "$@"; fi; }
[ "$(id -u)" != 0 ] || chown postgres "$SCRATCH"
export PGHOST=$SCRATCH PGUSER=postgres PGDATABASE=postgres

clean_up() {
    for data in "$SCRATCH"/data*; do as_server "$BIN/pg_ctl" -D "$data" -m immediate stop >/dev/null 2>&1 || true; done
    rm -rf "$SCRATCH"
}
trap clean_up EXIT
cd "$SCRATCH"

# start_server PORT SETTING
start_server() {
    as_server "$BIN/initdb" -N -U postgres -A trust -E UTF8 --locale=C "data$1" >/dev/null
    as_server "$BIN/pg_ctl" -D "data$1" -l "log$1" -w -o "-p $1 -k $SCRATCH -c listen_addresses= -c $2" start >/dev/null
}
