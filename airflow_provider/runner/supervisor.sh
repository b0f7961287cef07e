# shellcheck shell=bash
# Runs the user's command. Each signal reaches it once, and nothing that it started outlives it.
#
# Most schedulers signal only this shell, but Slurm with proctrack/linuxproc or SignalChildrenProcesses
# signals every process. An idle child, the signal detector, shows which of the two has happened.
#
# The caller defines `handle_signal SIGNAL`, which succeeds if the signal asks the job to stop, and
# `handle_stop_time`, which runs when GPUJOBS_STOP_AT has come.
source "${BASH_SOURCE[0]%/*}/basics.sh"
source "${BASH_SOURCE[0]%/*}/processes.sh"

# How long processes that the command left behind get to end by themselves, and then to obey TERM.
LEFTOVER_SECONDS=1
LEFTOVER_TERM_SECONDS=5

pending_signals=() cleaner=''
# The signals that the scheduler is known to send to every process.
sent_to_all=' '
# Until this value of SECONDS, the detector may have missed a signal.
new_detector_until=-1
# The processes that were asked to stop. They get the whole grace, even if the shell above them has ended.
stopping_pids=()
# The start time of each helper process that does not end by itself, by its id.
helpers=()

# start_command PROGRAM...: its output goes to descriptor 5, and its errors to 6.
start_command() {
    task_mark=GPUJOBS_TASK=$$:$JOB_RUN_DIR
    # Job control gives each of the two a process group of its own, in which INT and QUIT are not ignored.
    exec {questions}<> <(:) {answers}<> <(:)
    set -m
    start_signal_detector
    (
        exec >&5 2>&6 </dev/null {idle}<&- {questions}<&- {answers}<&-
        close_task_files
        drop_port_marks
        export "${task_mark?}"
        exec "$@"
    ) &
    command_pid=$! command_group=$!
    set +m
    start_cleaner
}

# Waits for the command itself, and sets `code`.
await_command() {
    next_signal=0 is_rest_due='' stop_at=${SPEC_STOP_SIGNAL:+$GPUJOBS_STOP_AT}
    while is_alive "$command_pid"; do
        pass_signals_on
        # A short command ends promptly, and a long one is seldom disturbed.
        nap "0.$(( SECONDS < 10 ? 1 : 3 ))"
        forget_ended_processes
        terminate_the_rest
    done
    # A signal ends a `wait` early.
    while kill -0 "$command_pid"; do nap 0.01; done
    wait "$command_pid"
    code=$? command_pid=''
    # A signal to every process reaches this shell last.
    (( code <= 128 )) || nap 0.2
    pass_signals_on
}

# Ends all that is left of the command, and the helpers.
finish_command() {
    await_stopping_processes
    end_leftovers
    kill_helpers
    (echo end >&"$cleaner") 2>/dev/null
}

# Passes on each signal that only this shell got, and sends the stop signal when its time has come.
pass_signals_on() {
    local signal is_stop now
    [[ ${SPEC_IS_BATCH_SCRIPT-} ]] && { pass_signals_to_script; return; }
    while [[ ${pending_signals[next_signal]} ]]; do
        signal=${pending_signals[next_signal++]} is_stop=''
        handle_signal "$signal" && is_stop=1
        if ! has_signal_reached_all "$signal"; then
            deliver_signal "$signal" "$is_stop" "$([[ $signal == TERM ]] && echo 1)"
        elif [[ $is_stop ]]; then
            add_handlers_as_stopping "$signal"
        fi
    done
    [[ $stop_at ]] || return 0
    printf -v now '%(%s)T' -1
    if (( now >= stop_at )) && is_alive "$command_pid"; then
        stop_at=''
        handle_stop_time
        deliver_signal "$SPEC_STOP_SIGNAL" 1
    fi
}

# Queues each signal in `pending_signals`.
catch_job_signals() {
    local signal
    for signal in "${JOB_SIGNALS[@]}"; do
        # shellcheck disable=SC2064 # The name is needed now.
        trap "pending_signals+=($signal)" "$signal"
    done
}

close_task_files() { exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&-; }

# Remembers a helper with its start time, since its id may be another process's by the time that it is killed.
add_helper() { helpers[$1]=$(start_time_of "$1"); }

kill_helpers() {
    local pid
    for pid in "${!helpers[@]}"; do
        [[ ${helpers[pid]} && $(start_time_of "$pid") == "${helpers[pid]}" ]] && kill -KILL "$pid" 2>/dev/null
    done
}

# Starts the detector, which answers each question until it gets a signal.
start_signal_detector() {
    (
        close_task_files
        trap 'exit' "${JOB_SIGNALS[@]}"
        trap '' PIPE
        # A later detector tells the cleaner of itself, since this shell may be killed before it could do so.
        [[ $cleaner ]] && { echo "$BASHPID" >&"$cleaner"; exec {cleaner}>&-; }
        while read -ru "$questions"; do echo >&"$answers"; done
    ) &>/dev/null &
    detector=$!
    add_helper "$detector"
    disown
}

detector_still_answers() {
    is_alive "$detector" || return
    # A scheduler that signals every process may not have come to the detector yet.
    nap 0.2
    echo >&"$questions"
    until read -rt 0 -u "$answers"; do
        is_alive "$detector" || return
        nap 0.02
    done
    read -ru "$answers"
}

# Whether every process got this signal. The answer is kept for each kind of signal, since a container's runtime may
# repeat one that it got too.
has_signal_reached_all() {
    # Slurm lists the processes before it signals them, and so misses a detector that has started meanwhile.
    [[ $SLURM_JOB_ID ]] && (( SECONDS <= new_detector_until )) && sent_to_all+="$1 "
    [[ $sent_to_all == *" $1 "* ]] && is_alive "$detector" && return
    detector_still_answers && return 1
    sent_to_all+="$1 ${pending_signals[*]:next_signal} "
    while read -rt 0 -u "$questions"; do read -ru "$questions"; done
    set -m
    start_signal_detector
    set +m
    new_detector_until=$(( SECONDS + 2 ))
    return 0
}

# If this shell is killed, the cleaner kills the command's processes. It is no descendant of this shell, so it
# survives the KILL of proctrack/linuxproc, which misses every process whose parent has ended.
start_cleaner() {
    exec {cleaner}> >(
        ignore_job_signals
        close_task_files
        set -m
        {
            while read -r word; do
                [[ $word == end ]] && exit
                add_helper "$word"
            done
            kill_helpers
            kill_processes "$task_mark" "$command_group"
        } <&0 &>/dev/null &
    )
}

# Process ids are reused, so none is kept once its process has ended.
forget_ended_processes() {
    local pid
    for pid in "${stopping_pids[@]}"; do
        is_alive "$pid" || unset "stopping_pids[pid]"
    done
    [[ $detector ]] && ! is_alive "$detector" && detector=''
    # The id of a process group is free again only when the group is empty.
    [[ $command_pid ]] || { [[ $command_group ]] && ! kill -0 -- "-$command_group" 2>/dev/null && command_group=''; }
}

# add_stopping SIGNAL PID...: adds those that do not ignore the signal to `stopping_pids`.
add_stopping() {
    local pid
    for pid in "${@:2}"; do
        ignores "$pid" "$1" || stopping_pids[pid]=$pid
    done
}

# deliver_signal SIGNAL [IS_STOP [IS_FINAL]]: sends it to the processes that handle it.
# After the final signal, nothing new may start. So the shells above the handlers are suspended, which unlike
# their death leaves a launcher and the rest of a pipeline alone while the trainer saves.
deliver_signal() {
    if is_alive "$command_pid"; then
        choose_targets "$1" "$command_pid"
    else
        targets=("${stopping_pids[@]}") indirect=() shells_above=()
    fi
    [[ $2 ]] && add_stopping "$1" "${targets[@]}" "${indirect[@]}"
    [[ $3 ]] && kill -STOP "${shells_above[@]}" 2>/dev/null
    [[ $3 ]] && is_rest_due=1
    kill -s "$1" "${targets[@]}" 2>/dev/null
}

# Once the handlers of the final signal have ended, all other processes get it.
terminate_the_rest() {
    local pid
    [[ $is_rest_due ]] && (( ${#stopping_pids[@]} == 0 )) || return 0
    is_rest_due=''
    await_processes "$LEFTOVER_SECONDS" "$command_pid" && return
    targets=()
    read_process_tree
    collect_all "$command_pid"
    for pid in "${targets[@]}"; do
        only_waits "$pid" || { kill -TERM "$pid" && kill -CONT "$pid"; } 2>/dev/null
    done
}

# After a signal to every process, those that handle it may be saving.
add_handlers_as_stopping() {
    local pid
    find_processes "$task_mark" "$command_group"
    for pid in "${found[@]}"; do
        catches "$pid" "$1" && ! is_ray "$pid" && stopping_pids[pid]=$pid
    done
}

await_stopping_processes() {
    forget_ended_processes
    while (( ${#stopping_pids[@]} )); do
        pass_signals_on
        nap 0.1
        forget_ended_processes
    done
}

# await_processes SECONDS PID...: fails if one of them still lives after that time.
await_processes() {
    local pid rounds=$(( $1 * 50 ))
    for pid in "${@:2}"; do
        while is_alive "$pid"; do
            (( rounds-- > 0 )) || return 1
            nap 0.02
        done
    done
}

# Ends the processes that the command left running: first with TERM, and then with KILL.
end_leftovers() {
    find_processes "$task_mark" "$command_group"
    (( ${#found[@]} )) || return 0
    # For example, the `tee` of `program > >(tee file)` may have its last lines to write.
    await_processes "$LEFTOVER_SECONDS" "${found[@]}"
    find_processes "$task_mark" "$command_group"
    (( ${#found[@]} )) || return 0
    echo "Ending what the command left running: $(process_names "${found[@]}")." >&4
    kill -TERM "${found[@]}" 2>/dev/null
    await_processes "$LEFTOVER_TERM_SECONDS" "${found[@]}"
    kill_processes "$task_mark" "$command_group"
}

# Only names are shown, since a command line may hold a secret.
process_names() {
    local pid
    for pid; do cat "/proc/$pid/comm"; done 2>/dev/null | sort -u | head -n 10 | tr '\n' , | sed 's/,$//; s/,/, /g'
}
