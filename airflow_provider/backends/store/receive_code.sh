# shellcheck shell=bash

# Enters ROOT's store, which the functions below work in.
enter_store() {
    set +eu -o pipefail
    unset TAR_OPTIONS GZIP CDPATH
    export LC_ALL=C
    cd -- "$1/store" 2>/dev/null || return
}

# Reads object names and prints those that the store lacks. Scratch file systems purge by age, so it
# also renews the old ones that it finds.
missing_objects() {
    local names
    names=$(sort -u) || return
    [[ -n $names ]] || return 0
    {
        printf '%s\n' "$names"
        # shellcheck disable=SC2016
        cd objects && printf '%s\n' "$names" |
            xargs bash -c 'find "$@" -maxdepth 0 -size +0 -print -mtime +0 -exec touch -c {} +' find
        true
    } 2>/dev/null | sort | uniq -u
}

# Succeeds if DIGEST's three files are sound, and marks it as in use.
use_snapshot() {
    gzip -t "snapshots/$1"/{manifest,skeleton.tar,links.tar}.gz 2>/dev/null || return
    touch -c "snapshots/$1" "snapshots/$1"/* 2>/dev/null || true
}

# Reads a gzipped manifest and prints the names of its objects. Empty files have none.
manifest_objects() {
    local empty=e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855
    # The two bytes after a hash, "  " or " *", become the suffix: none or ".x".
    gzip -dc | tr -d '\134' | cut -b 1-66 | tr ' *' '.x' | xargs -r basename -s .. | sort -u |
        comm -23 - <(printf '%s\n' "$empty" "$empty.x")
}

# has_code ROOT DIGEST: prints "whole" if a checkout would succeed.
has_code() (
    enter_store "$1" && use_snapshot "$2" || exit 0
    missing=$(manifest_objects <"snapshots/$2/manifest.gz" | missing_objects) || exit
    [[ -n $missing ]] || echo whole
)

# missing_code ROOT DIGEST: reads gzipped object names. Prints the missing ones, and "snapshot" if that is.
missing_code() (
    if enter_store "$1"; then
        use_snapshot "$2" || echo snapshot
        gzip -dc | missing_objects
    else
        echo snapshot
        gzip -dc
    fi
)

# receive_code ROOT DIGEST: reads a tar.gz of objects/ and snapshot/, and publishes it once all is here.
receive_code() (
    mkdir -p -- "$1"/store/{objects,snapshots,incoming} && enter_store "$1" || exit
    find incoming -mindepth 1 -maxdepth 1 -mtime +0 -exec rm -rf {} + 2>/dev/null
    upload=$(mktemp -d incoming/upload.XXXXXXXX) || exit
    trap 'rm -rf "$upload"' EXIT
    mkdir "$upload/objects" || exit
    tar -xzmf - -C "$upload" --no-same-owner --no-same-permissions 2>&1 | head -n 5 >&2 || exit

    # Another upload may have brought some of them meanwhile, and jobs may be reading those.
    find "$upload/objects" -type f -printf '%f\n' | missing_objects |
        (cd "$upload/objects" && xargs -r mv -f -t ../../../objects) || exit
    use_snapshot "$2" || { mkdir -p "snapshots/$2" && mv -f -t "snapshots/$2" "$upload"/snapshot/*; }
)
