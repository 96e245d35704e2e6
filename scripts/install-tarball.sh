#!/bin/sh
# Installs the files beside this script into the PostgreSQL of $PG_CONFIG, or of the pg_config on the PATH.
set -eu
cd "$(dirname "$0")"
pg_config=${PG_CONFIG:-pg_config}
install -m 755 lib/* "$("$pg_config" --pkglibdir)"
install -m 644 extension/* "$("$pg_config" --sharedir)/extension"
install -m 755 bin/* "$("$pg_config" --bindir)"
install -D -m 644 -t "$("$pg_config" --mandir)/man1" man/man1/*
echo "Installed for $("$pg_config" --version). Add pg_receiver to shared_preload_libraries and restart the server."
