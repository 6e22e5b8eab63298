_omlx_completion() {
    local line=${COMP_LINE:0:COMP_POINT} index=-1 kind value
    # bash replaces only what follows a colon.
    local word=${line##*[ =]} kept=
    [[ $word == *:* && $2 != *:* ]] && kept=${word%:*}:
    [[ $line == *[!\\]" " ]] && index=9999
    COMPREPLY=()
    compopt +o default 2>/dev/null
    while IFS=, read -r kind value; do
        case $kind in
            plain) printf -v value %q "${value#"$kept"}" && COMPREPLY+=("$value") ;;
            dir) compopt -o dirnames 2>/dev/null ;;
            file) compopt -o default 2>/dev/null ;;
        esac
    done <<<"$(env COMP_WORDS="$line" COMP_CWORD=$index _OMLX_COMPLETE=bash_complete omlx 2>/dev/null)"
}

complete -o default -F _omlx_completion omlx
