# Each line of a secret, longest first. In a secret of many lines, one as short as a brace gives nothing away.
secret_lines() (
    source "$GPUJOBS_SECRETS" 2>/dev/null
    for gpujobs_name; do
        mapfile -t gpujobs_lines < <(tr '\r' '\n' <<<"${!gpujobs_name}" | sed 's/^\s*//; s/\s*$//; /^$/d')
        for gpujobs_line in "${gpujobs_lines[@]}"; do
            (( ${#gpujobs_lines[@]} == 1 || ${#gpujobs_line} >= 4 )) && echo "${#gpujobs_line} $gpujobs_line"
        done
    done | LC_ALL=C sort -rn | cut -d' ' -f2-
)

# Copies its input with the named secrets replaced. It works on chunks, to keep progress bars live.
mask_secrets() {
    trap '' TERM HUP INT USR1 USR2
    local LC_ALL=C chunk text='' secret longest=0 held starts=''
    local -a masks
    mapfile -t masks < <(secret_lines "$@")
    for secret in "${masks[@]}"; do
        (( ${#secret} > longest )) && longest=${#secret}
        starts+=$'\n'$secret
    done
    stdbuf -o0 tr -d '\0' | while chunk=$(dd bs=65536 count=1 2>/dev/null; echo .); do
        text+=${chunk%.}
        for secret in "${masks[@]}"; do
            [[ $text == *"$secret"* ]] && text=${text//"$secret"/***}
        done
        if [[ $chunk == . ]]; then
            printf %s "$text"
            break
        fi
        # The end of an unfinished line may be the start of a secret.
        held=${text:$(( ${#text} > longest ? ${#text} - longest : 0 ))}
        held=${held##*[$'\r\n']}
        while [[ $held && $starts != *$'\n'"$held"* ]]; do held=${held:1}; done
        printf %s "${text:0:${#text}-${#held}}"
        text=$held
        (( ${#chunk} >= 4096 )) || sleep 0.05
    done
}
