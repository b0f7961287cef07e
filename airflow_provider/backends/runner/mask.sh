# Copies its input with each secret replaced. It works on chunks, so progress bars stay live.
mask_secrets() {
    trap '' TERM HUP INT USR1 USR2
    source "$JOB_RUN_DIR/secrets.sh" 2>/dev/null
    local LC_ALL=C chunk text='' secret longest=0 held starts=''
    for secret in "${gpujobs_masks[@]}"; do
        (( ${#secret} > longest )) && longest=${#secret}
        starts+=$'\n'$secret
    done
    stdbuf -o0 tr -d '\0' | while chunk=$(dd bs=65536 count=1 2>/dev/null; echo .); do
        text+=${chunk%.}
        for secret in "${gpujobs_masks[@]}"; do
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
