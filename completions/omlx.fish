function _omlx_completion
    set -l line (commandline -cp)
    set -l word (commandline -ct)
    set -l flag (string match -r -- '^--[^=]*=' "$word")
    for offer in (env COMP_WORDS="$line" COMP_CWORD="$word" _OMLX_COMPLETE=fish_complete omlx 2>/dev/null)
        set -l parts (string split -m 1 , -- $offer)
        switch $parts[1]
            case plain
                printf '%s\n' "$flag"$parts[2]
            case dir
                printf '%s\n' "$flag"(__fish_complete_directories $parts[2])
            case file
                printf '%s\n' "$flag"(__fish_complete_path $parts[2])
        end
    end
end

complete --command omlx --no-files --arguments '(_omlx_completion)'
