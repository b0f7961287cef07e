"""The shell text of each call to Slurm."""

import shlex
from collections.abc import Collection

from airflow_provider.backends.slurm.rows import ACCOUNTING_FORMAT, QUEUE_FORMAT, SEPARATOR
from airflow_provider.backends.slurm.settings import SlurmSettings

NOT_INSTALLED = 127

_FUNCTIONS = r"""
# Takes on a login shell's environment. Start-up files may print, exit or exec, so a subshell reads them.
log_in() {
    local settings
    # It ends in NUL, since an agent that the files start would keep the pipe open.
    IFS= read -rd '' settings < <(
        exec 5>&1 </dev/null >/dev/null 2>&1
        hand_over() {
            unset PWD OLDPWD
            (set +e -o posix; export -p; set +o posix; declare -f module ml _module_raw; printf '\0') >&5
            builtin exit
        }
        exit() { hand_over; }
        exec() { (( $# == 0 )) || hand_over; }
        IFS=: read -ra given <<<"$PATH"
        source /etc/profile
        # Debian's profile drops the PATH that it was given.
        for (( i = ${#given[@]} - 1; i >= 0; i-- )); do
            [[ :$PATH: == *":${given[i]}:"* ]] || PATH=${given[i]}:$PATH
        done
        for file in ~/.bash_profile ~/.bash_login ~/.profile; do
            [[ -r $file ]] && { source "$file"; break; }
        done
        hand_over
    )
    eval "$settings" 2>/dev/null
}

# A user's own defaults would filter the answers, and an allocation around Airflow would leak into the job.
forget_settings() {
    unset "${!SQUEUE_@}" "${!SACCT_@}" "${!SCANCEL_@}" SLURM_TIME_FORMAT
    [[ $SLURM_JOB_ID ]] || return 0
    for name in "${!SLURM_@}"; do
        [[ $name =~ ^SLURM_(CONF|CONF_SERVER|JWT|CLUSTERS)$ ]] || unset "$name"
    done
}
"""


class Commands:
    def __init__(self, settings: SlurmSettings) -> None:
        self._login_setup = settings.login_setup
        self.clusters = f" --clusters={shlex.quote(settings.clusters)}" if settings.clusters else ""

    def version(self) -> str:
        return f"{self._find_slurm()}\nsinfo --version && {self._squeue('--noheader')} >/dev/null"

    def log_in(self) -> str:
        """Takes on the environment that a job inherits."""
        return self._find_slurm(always_log_in=True)

    def queue(self, other_ids: Collection[str], only_live: bool = False) -> str:
        """All of this user's jobs in one call. Jobs of other users need a second."""
        states = "" if only_live else " --states=all"
        options = f"--all --array --noheader{states} --Format={shlex.quote(QUEUE_FORMAT)}"
        script = f"{self._find_slurm()}\n{self._squeue(options)} || exit\n"
        if other_ids:
            # squeue fails for one unknown id, and not for a list that holds one.
            ids = shlex.quote(",".join([*other_ids, *other_ids]))
            script += f"timeout 60 squeue{self.clusters} {options} --jobs={ids} || exit\n"
        return script

    def accounting(self, ids: Collection[str]) -> str:
        """Accounting may be absent, down or slow. Each of those gives no rows."""
        sacct = (
            f"timeout 30 sacct{self.clusters} --duplicates --noheader --parsable2 "
            f"--delimiter={SEPARATOR} --format={ACCOUNTING_FORMAT} --jobs={shlex.quote(','.join(ids))}"
        )
        # Accounting gives the number of whoever cancelled a job.
        return f"""{self._find_slurm()}
            {sacct} 2>/dev/null | while IFS= read -r row; do
                if [[ $row =~ CANCELLED\\ by\\ ([0-9]+) ]] && user=$(id -un "${{BASH_REMATCH[1]}}"); then
                    row=${{row/"${{BASH_REMATCH[0]}}"/CANCELLED by $user}}
                fi
                printf '%s\\n' "$row"
            done
            exit 0
        """

    def cancel(self, ids: Collection[str]) -> str:
        return f"{self._find_slurm()}\ntimeout 60 scancel{self.clusters} --quiet {shlex.join(ids)}"

    def start_job(self, unset: Collection[str]) -> str:
        """The job inherits the environment of a login shell, as if the user had typed `sbatch`."""
        return f"""
start_job() {{
    local answer directory=$PWD
    {self.log_in()}
    unset {" ".join(unset)}
    cd "$directory" || return
    # sbatch would obey the #PBS and #BSUB lines of a host_setup that was pasted from an old script.
    answer=$(timeout --verbose 300 sbatch{self.clusters} --parsable --ignore-pbs job.sh </dev/null) || return
    # The answer is "id" or "id;cluster". A site's wrapper may print more.
    [[ $'\\n'$answer$'\\n' =~ .*$'\\n'(Submitted\\ batch\\ job\\ )?([0-9]+)[\\;$'\\n'] ]] || return
    echo "${{BASH_REMATCH[2]}}"
}}"""

    def _squeue(self, options: str) -> str:
        return f'timeout 60 squeue{self.clusters} --user="$(id -un)" {options}'

    def _find_slurm(self, always_log_in: bool = False) -> str:
        log_in = "log_in" if always_log_in or self._login_setup else "type squeue &>/dev/null || log_in"
        return f"""{_FUNCTIONS}
{log_in}
eval {shlex.quote(self._login_setup or ":")} </dev/null >&2
set +eu
type squeue &>/dev/null || {{
    echo "Slurm's commands are not on PATH. Set the connection's login_setup, as in: module load slurm" >&2
    exit {NOT_INSTALLED}
}}
forget_settings"""
