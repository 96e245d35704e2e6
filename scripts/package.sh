#!/usr/bin/env bash
# A .deb and a tarball under $DIST, for each major version in $MAJORS.
set -euo pipefail
. "$(dirname "$0")/env.sh"
need_toolchain
version=$(sed -nE "s/^default_version = '(.*)'/\1/p" pg_receiver.control)
architecture=$(dpkg --print-architecture)
DIST=${DIST:-dist}
mkdir -p "$DIST"
for major in ${MAJORS:-14 15 16 17 18}; do
    cargo_for "$(pg_config_of "$major")" "" build
    stage=$TARGET/package name=pg_receiver-$version-pg$major-$architecture
    rm -rf "$stage"

    put_files "$stage/$name/lib" "$stage/$name/extension"
    cp -r README.md CHANGELOG.md LICENSE docs "$stage/$name"
    install -m 755 scripts/install-tarball.sh "$stage/$name/install.sh"
    tar -C "$stage" --owner=0 --group=0 -czf "$DIST/$name.tar.gz" "$name"

    package=postgresql-$major-pg-receiver
    put_files "$stage/deb/usr/lib/postgresql/$major/lib" "$stage/deb/usr/share/postgresql/$major/extension"
    install -D -m 644 LICENSE "$stage/deb/usr/share/doc/$package/copyright"
    cp -r README.md CHANGELOG.md docs "$stage/deb/usr/share/doc/$package"
    install -d -m 755 "$stage/deb/DEBIAN"
    cat > "$stage/deb/DEBIAN/control" <<CONTROL
Package: $package
Version: $version
Architecture: $architecture
Maintainer: The pg_receiver maintainers
Section: database
Priority: optional
Depends: postgresql-$major, libpq5 (>= 14), libgcc-s1, libc6 (>= $(getconf GNU_LIBC_VERSION | cut -d' ' -f2))
Description: keeps a PostgreSQL database a live copy of another
CONTROL
    dpkg-deb --root-owner-group --build "$stage/deb" "$DIST/${package}_${version}_$architecture.deb"
done
