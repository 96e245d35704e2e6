#!/usr/bin/env bash
# test.sh test|matrix|cassert|soak|fuzz [FILTER...]
set -euo pipefail
. "$(dirname "$0")/env.sh"
what=$1
shift

lint() {
    cargo fmt --all --check
    # Clippy is the compiler's type check as well.
    cargo_for "$(pg_config_of 15)" "" clippy -- -D warnings
    cargo_for "$(pg_config_of 15)" failpoints clippy -- -D warnings
    for major in 14 18; do
        cargo_for "$(pg_config_of "$major")" "" clippy -- -D warnings
    done
    cargo clippy --locked --workspace --exclude pg_receiver --all-targets -- -D warnings
}

# on_servers MAJOR [ARGUMENT...]: the tests that drive real servers, with a subscriber of that version.
on_servers() {
    need_packages prometheus openssl pgbouncer python3-venv
    export ALEMBIC_PYTHON=$CACHE/alembic/bin/python PG_BIN OLDEST_PG_BIN NEWEST_PG_BIN RELEASE_0_1_PG_BIN RELEASE_0_2_PG_BIN
    "$ALEMBIC_PYTHON" -c 'import alembic, psycopg' 2>/dev/null ||
        { python3 -m venv "$CACHE/alembic" && "$ALEMBIC_PYTHON" -m pip install -q 'alembic<2' 'psycopg<4'; }
    NEWEST_PG_BIN=$(UNOPTIMIZED=1 sandbox 18 "")
    OLDEST_PG_BIN=$(dirname "$(pg_config_of 14)")
    local major=$1
    shift
    if [ "$major" = 15 ]; then
        need_packages postgresql-15 postgresql-15-postgis-3 postgresql-15-postgis-3-scripts postgresql-15-cron
        export HAS_DEBIAN_EXTENSIONS=1
        RELEASE_0_1_PG_BIN=$(UNOPTIMIZED=1 released 0.1.0)
        RELEASE_0_2_PG_BIN=$(UNOPTIMIZED=1 released 0.2.0)
        if [[ $# = 0 || $* = "${ALL_VARIANTS[*]}" || $* = *packages* ]]; then
            export PACKAGES=$SCRATCH/dist
            UNOPTIMIZED=1 MAJORS=15 DIST=$PACKAGES scripts/package.sh >&2
        fi
    else
        set -- --skip of_the_first_release --skip of_the_second_release "$@"
    fi
    PG_BIN=$(sandbox "$major" failpoints)
    put_released_scripts "$PG_BIN"
    UNOPTIMIZED=1 put_command "$PG_BIN"
    # The tests mostly wait for servers, so more of them run than there are cores.
    TEMPLATES=$(mktemp -d -p "$SCRATCH") RUST_TEST_THREADS=${RUST_TEST_THREADS:-$(($(nproc) + 1))} cargo test --locked -p tests -- "$@"
}

ALL_VARIANTS=(--include-ignored --skip the_long_run)
SCRATCH=$(mktemp -d)
chmod 755 "$SCRATCH"
trap 'rm -rf "$SCRATCH"' EXIT
need_toolchain
case $what in
test)
    if [ $# = 0 ]; then
        lint
        cargo test --locked -p stream -p description -p dump -p plan --tests
    fi
    # A filter also finds the slow variants that a plain run leaves to the matrix.
    UNOPTIMIZED=1 on_servers "${PG:-15}" ${1:+"${ALL_VARIANTS[@]}"} "$@"
    ;;
matrix)
    for major in ${MAJORS:-14 15 16 17 18}; do
        echo "PostgreSQL $major"
        # In a shell of its own, so that what one version has, such as PostGIS, is not expected of the next.
        (UNOPTIMIZED=1 on_servers "$major" "${ALL_VARIANTS[@]}" "$@")
    done
    ;;
cassert)
    # Its bindings would otherwise displace those of Debian's 15 at every change-over.
    export CARGO_TARGET_DIR=$TARGET/cassert
    TARGET=$CARGO_TARGET_DIR
    UNOPTIMIZED=1 on_servers cassert "$@"
    ;;
soak) MEGABYTES=2000 TRANSACTIONS=1000000 on_servers "${PG:-15}" --include-ignored --nocapture the_long_run memory_is_bounded ;;
fuzz) PROPTEST_CASES=${CASES:-1000000} PROPTEST_RNG_SEED=${SEED:-$RANDOM} cargo test --locked -p stream --test properties fuzz ;;
esac
