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
    put_command "$stage/$name/bin" "$stage/$name/man" "$stage/$name/completions"
    cp -r README.md CHANGELOG.md LICENSE docs "$stage/$name"
    install -m 755 scripts/install-tarball.sh "$stage/$name/install.sh"
    tar -C "$stage" --owner=0 --group=0 -czf "$DIST/$name.tar.gz" "$name"

    package=postgresql-$major-pg-receiver
    put_files "$stage/deb/usr/lib/postgresql/$major/lib" "$stage/deb/usr/share/postgresql/$major/extension"
    put_command "$stage/deb/usr/lib/postgresql/$major/bin" "$stage/deb/usr/share/postgresql/$major/man" "$stage/deb/usr/share/postgresql/$major/completions/pg_receiver"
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
    # Several versions may be installed side by side. The latest has the command on the PATH, with its manual and completions.
    share=/usr/share/postgresql/$major
    cat > "$stage/deb/DEBIAN/postinst" <<SCRIPT
#!/bin/sh -e
mkdir -p "\$DPKG_ROOT/usr/share/bash-completion/completions" "\$DPKG_ROOT/usr/share/zsh/vendor-completions" \\
    "\$DPKG_ROOT/usr/share/fish/vendor_completions.d" "\$DPKG_ROOT/usr/share/man/man1"
update-alternatives --install /usr/bin/pg_receiver pg_receiver /usr/lib/postgresql/$major/bin/pg_receiver $major \\
$(for page in "$stage/$name"/man/man1/*; do page=${page##*/}; echo "    --slave /usr/share/man/man1/$page $page $share/man/man1/$page \\"; done)
    --slave /usr/share/bash-completion/completions/pg_receiver pg_receiver.bash $share/completions/pg_receiver/bash \\
    --slave /usr/share/zsh/vendor-completions/_pg_receiver pg_receiver.zsh $share/completions/pg_receiver/zsh \\
    --slave /usr/share/fish/vendor_completions.d/pg_receiver.fish pg_receiver.fish $share/completions/pg_receiver/fish
SCRIPT
    cat > "$stage/deb/DEBIAN/prerm" <<SCRIPT
#!/bin/sh -e
[ "\$1" = upgrade ] || update-alternatives --remove pg_receiver /usr/lib/postgresql/$major/bin/pg_receiver
SCRIPT
    chmod 755 "$stage"/deb/DEBIAN/p*
    dpkg-deb --root-owner-group --build "$stage/deb" "$DIST/${package}_${version}_$architecture.deb"
done
