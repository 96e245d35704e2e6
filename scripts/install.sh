#!/usr/bin/env bash
# Installs a release build into the PostgreSQL of $PG_CONFIG: by default that on the PATH, or else Debian's 15.
set -euo pipefail
. "$(dirname "$0")/env.sh"
need_toolchain
pg_config=${PG_CONFIG:-$(command -v pg_config)}
if [ -z "${PG_CONFIG:-}" ] && [ ! -x "$("$pg_config" --bindir)/postgres" ]; then pg_config=$(pg_config_of 15); fi
[ -e "$("$pg_config" --includedir-server)/postgres.h" ] || need_packages "postgresql-server-dev-$(major_of "$pg_config")"
cargo_for "$pg_config" "" build
rm -rf "$TARGET/stage"
put_files "$TARGET/stage/lib" "$TARGET/stage/extension"
put_command "$TARGET/stage/bin" "$TARGET/stage/man" "$TARGET/stage/completions"
library_dir=${DESTDIR:-}$("$pg_config" --pkglibdir) extension_dir=${DESTDIR:-}$("$pg_config" --sharedir)/extension
run=as_root
if mkdir -p "$library_dir" 2>/dev/null && [ -w "$library_dir" ]; then run=command; fi
$run install -D -m 755 -t "$library_dir" "$TARGET"/stage/lib/*
$run install -D -m 644 -t "$extension_dir" "$TARGET"/stage/extension/*
$run install -D -m 755 -t "${DESTDIR:-}$("$pg_config" --bindir)" "$TARGET"/stage/bin/*
$run install -D -m 644 -t "${DESTDIR:-}$("$pg_config" --mandir)/man1" "$TARGET"/stage/man/man1/*
echo "Installed for $("$pg_config" --version). Add pg_receiver to shared_preload_libraries and restart the server."
