# At the given time, signals the user's processes and waits for them. Succeeds only if it came to that.
stop_at() {
    local at=$1 signal=$2 pid parent timer=$BASHPID
    local -A children
    [[ $at ]] || return
    trap '' HUP INT USR1 USR2
    while (( at > $(date +%s) )); do
        read -rt "$(( at - $(date +%s) )).1" <> <(:)
    done
    trap '' TERM
    report stopped
    echo "The time limit is near: sending SIG$signal."
    while IFS=$'/:\t ' read -r _ _ pid _ _ parent; do
        [[ $pid == "$timer" || " $relay $sampler ${copiers[*]} " == *" $pid "* ]] || children[$parent]+=" $pid"
    done < <(grep -sH '^PPid:' /proc/[0-9]*/status)
    local -a targets
    mapfile -t targets < <(listeners_below $$ "$(kill -l "$signal")")
    has_own_handler "$signal" "${targets[@]}" || mapfile -t targets < <(all_below $$)
    kill -s "$signal" "${targets[@]}" 2>/dev/null
    for pid in "${targets[@]}"; do
        is_ignoring "$pid" "$(kill -l "$signal")" && continue
        while grep -qs '^State:[[:space:]]*[^Z[:space:]]' "/proc/$pid/status"; do sleep 0.2; done
    done
    return 0
}

# A shell catches INT whether or not it was told to.
has_own_handler() {
    local pid
    for pid in "${@:2}"; do
        [[ $1 == INT ]] && is_shell "$pid" || return 0
    done
    return 1
}

# The topmost processes that handle the signal. Launchers are passed over, as torchrun would kill
# its workers while they save. So are the trainer's own helpers, and a `tee` beside it.
listeners_below() {
    local pid
    for pid in ${children[$1]}; do
        is_ray "$pid" && continue
        if has_signal SigCgt "$pid" "$2" && ! is_launcher "$pid"; then
            echo "$pid"
            is_shell "$pid" || continue
        fi
        listeners_below "$pid" "$2"
    done
}

all_below() {
    local pid
    for pid in ${children[$1]}; do
        is_ray "$pid" && continue
        echo "$pid"
        all_below "$pid"
    done
}

has_signal() {
    local mask
    mask=$(grep -s "^$1:" "/proc/$2/status") || return
    (( 16#${mask: -8} >> ($3 - 1) & 1 ))
}

is_ignoring() { has_signal SigIgn "$@"; }

is_shell() { grep -qsxE '(ba|da|z|k)?sh|.*\.sh' "/proc/$1/comm"; }

# A RayCluster must outlast its driver, which may need it to save.
is_ray() { grep -qsz '^GPUJOBS_RAY=' "/proc/$1/environ"; }

is_launcher() {
    grep -qszxE '(.*/)?(torchrun|ft_launcher|mpirun|mpiexec|prterun|hydra_pmi_proxy|nsys(-launcher)?)' "/proc/$1/cmdline" ||
        grep -qszxE 'torch\.distributed\.(run|launch)|gpujobs_ray' "/proc/$1/cmdline"
}
