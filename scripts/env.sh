# Sourced by the other scripts. Each function installs what is missing, and does nothing otherwise.
shopt -s inherit_errexit
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PATH="$HOME/.cargo/bin:$PATH"
TARGET=${CARGO_TARGET_DIR:-$PWD/target}
# Outside the checkout, since servers that root starts run as postgres, who may not be able to enter it.
CACHE=${PG_RECEIVER_CACHE:-/var/tmp/pg_receiver-$(id -u)}
DEBIAN_PG_CONFIG=/usr/lib/postgresql/15/bin/pg_config

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

need_packages() {
    local missing=()
    command -v dpkg-query >/dev/null || return 0
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} = 0 ] && return
    as_root apt-get update -qq >&2
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

need_toolchain() {
    need_packages build-essential libclang-dev libpq-dev pkg-config ca-certificates curl
    command -v cargo >/dev/null || curl -sSf https://sh.rustup.rs | sh -s -- -y --no-modify-path --default-toolchain 1.95.0 >&2
}

# Builds PostgreSQL 15 with assertions into $1. The source is that of Debian's main suite, which is always there.
build_with_assertions() (
    need_packages bison flex libicu-dev liblz4-dev libssl-dev libxml2-dev zlib1g-dev
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    mkdir -p lists/partial
    suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
    as_root apt-get update -qq
    mirror=$(apt-get indextargets --format '$(REPO_URI)' "Release: $suite" 'Component: main' 'Identifier: Packages' | sed -n 1p)
    echo "deb-src $mirror $suite main" > source.list
    options=(-qq -o Dir::Etc::SourceList="$work/source.list" -o Dir::Etc::SourceParts=- -o Dir::State::Lists="$work/lists"
             -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=)
    apt-get "${options[@]}" update
    apt-get "${options[@]}" source --download-only postgresql-15
    mkdir source && tar -xf postgresql-15_*.orig.tar.* -C source --strip-components 1 && cd source
    ./configure -q --prefix="$1" --enable-cassert --enable-debug --without-readline --with-{icu,libxml,lz4,openssl} CFLAGS=-Og
    # PostgreSQL makes its generated headers only in a make that no other has called.
    env -u MAKELEVEL -u MAKEFLAGS make -s -j "$(nproc)" install-world-bin
    touch "$1/done"
)

# The pg_config of a major version: Debian's for 15, conda-forge's for the others. "cassert" is 15 with assertions.
pg_config_of() {
    if [ "$1" = cassert ]; then
        [ -e "$CACHE/cassert/done" ] || build_with_assertions "$CACHE/cassert" >&2
        echo "$CACHE/cassert/bin/pg_config"
        return
    fi
    if [ "$1" = 15 ]; then
        need_packages postgresql-15 postgresql-server-dev-15
        echo "$DEBIAN_PG_CONFIG"
        return
    fi
    if [ ! -x "$CACHE/pg$1/bin/pg_config" ]; then
        command -v micromamba >/dev/null || { echo "PostgreSQL $1 is installed with micromamba, which is not on the PATH" >&2; return 1; }
        micromamba create -q -y -p "$CACHE/pg$1" -c conda-forge "postgresql=$1" >&2
    fi
    echo "$CACHE/pg$1/bin/pg_config"
}

major_of() { "$1" --version | sed -E 's/^PostgreSQL ([0-9]+).*/\1/'; }

# cargo_for PG_CONFIG FEATURES COMMAND [ARGUMENT...]: a cargo command on the extension. UNOPTIMIZED makes a build quicker.
cargo_for() {
    local pg_config features=$2 command=$3 major
    pg_config=$("$1" --bindir)/pg_config
    major=$(major_of "$pg_config")
    [ "$major" -ge 14 ] && [ "$major" -le 18 ] || { echo "pg_receiver needs PostgreSQL 14 to 18, not $major" >&2; return 1; }
    shift 3
    # Servers built against an old glibc ask for a header that has since been merged into locale.h.
    mkdir -p "$TARGET/compat"
    [ -e "$TARGET/compat/xlocale.h" ] || echo '#include <locale.h>' > "$TARGET/compat/xlocale.h"
    CPATH=$TARGET/compat PGRX_PG_CONFIG_PATH=$pg_config \
        cargo "$command" --release --locked -p pg_receiver --no-default-features --features "pg$major $features" \
        ${UNOPTIMIZED:+--config profile.release.package.pg_receiver.opt-level=0} "$@"
}

# put_files LIBRARY_DIR EXTENSION_DIR: what the last build made.
put_files() {
    local version
    version=$(sed -nE "s/^default_version = '(.*)'/\1/p" pg_receiver.control)
    install -d "$1" "$2"
    install -m 755 -s "$TARGET/release/libpg_receiver.so" "$1/pg_receiver.so"
    install -m 644 pg_receiver.control "$2"
    cat sql/install/*.sql > "$2/pg_receiver--$version.sql"
    chmod 644 "$2/pg_receiver--$version.sql"
    find sql -maxdepth 1 -name 'pg_receiver--*.sql' -exec install -m 644 {} "$2" \;
}

# The command, built for no one version of the server. Prints its path. UNOPTIMIZED makes the build quicker.
built_command() {
    if [ -n "${UNOPTIMIZED:-}" ]; then
        cargo build --locked -p command >&2
        echo "$TARGET/debug/pg_receiver"
    else
        cargo build --locked -p command --release >&2
        echo "$TARGET/release/pg_receiver"
    fi
}

# put_command BIN_DIR [MAN_DIR COMPLETIONS_DIR]
put_command() {
    local command shell
    command=$(built_command)
    install -D -m 755 -s "$command" "$1/pg_receiver"
    [ $# = 1 ] && return
    install -d "$2/man1" "$3"
    "$command" manual "$2/man1"
    for shell in bash zsh fish; do
        "$command" completions "$shell" > "$3/$shell"
    done
    chmod 644 "$2"/man1/* "$3"/*
}

# sandbox MAJOR FEATURES [NAME]: builds the extension into a private copy of that PostgreSQL, and prints its bin directory.
# Tests and benchmarks thus never replace a library that a real server has loaded.
sandbox() {
    local pg_config root=""
    need_toolchain
    pg_config=$(pg_config_of "$1")
    cargo_for "$pg_config" "$2" build >&2
    if [ "$1" = 15 ]; then
        root=$CACHE/${3:-debian}
        for directory in /usr/lib/postgresql /usr/share/postgresql; do
            install -d -m 755 "$CACHE" "$root$directory"
            # Dictionaries are links that may dangle, and no test needs them.
            cp -auL "$directory/15" "$root$directory" 2>/dev/null || [ -d "$root$directory/15" ]
        done
    fi
    put_files "$root$("$pg_config" --pkglibdir)" "$root$("$pg_config" --sharedir)/extension"
    echo "$root$("$pg_config" --bindir)"
}

# The commit of each release, by its version.
declare -A RELEASES=([0.1.0]=53247d1ac1f8cd212b953e8fb0c5765a907b1ba4 [0.2.0]=6bd01f81f34fbc60a8cc43d72e22f5e53f547811)

# put_released_scripts BIN_DIR: lets that sandbox create the extension as any release did.
put_released_scripts() {
    local version file
    for version in "${!RELEASES[@]}"; do
        for file in $(git ls-tree --name-only "${RELEASES[$version]}" sql/install/); do
            git show "${RELEASES[$version]}:$file"
        done > "$("$1/pg_config" --sharedir)/extension/pg_receiver--$version.sql"
    done
}

# released VERSION: as sandbox 15, for the extension as it was released. It shares our build of the dependencies.
released() {
    local name=released-${RELEASES[$1]} source
    if [ ! -e "$CACHE/$name/done" ]; then
        source=$(mktemp -d)
        git archive "${RELEASES[$1]}" | tar -x -m -C "$source"
        (cd "$source" && CARGO_TARGET_DIR=$TARGET sandbox 15 "" "$name" >/dev/null)
        rm -rf "$source"
        touch "$CACHE/$name/done"
    fi
    echo "$CACHE/$name$("$DEBIAN_PG_CONFIG" --bindir)"
}
