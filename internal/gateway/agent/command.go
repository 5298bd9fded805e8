package agent

import (
	"encoding/json"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// maxCommand bounds the command in an event.
const maxCommand = 64 << 10

// editors have an argument named command, which is a verb of their own.
var editors = []string{"str_replace_based_edit_tool", "str_replace_editor", "memory"}

// commandOf returns the shell command or script among a tool's arguments. Several are joined by line ends.
func commandOf(tool string, arguments any) string {
	switch arguments := arguments.(type) {
	case string:
		if strings.HasPrefix(strings.TrimSpace(arguments), "*** Begin Patch") { // it holds files' text, and is no script
			return ""
		}
		if strings.Contains(arguments, "exec_command") || strings.Contains(arguments, "shell_command") {
			return commandsInScript(arguments)
		}
		if slices.Contains([]string{"shell", "bash", "sh", "terminal"}, strings.ToLower(tool)) {
			return arguments
		}
	case map[string]any:
		if slices.Contains(editors, tool) {
			return ""
		}
		for _, name := range []string{"command", "cmd", "commands", "script", "argv"} {
			switch v := arguments[name].(type) {
			case string:
				if rest, ok := arguments["args"].([]any); ok && len(rest) > 0 {
					return commandLine(append([]string{v}, stringsIn(rest)...))
				}
				return v
			case []any:
				if name == "commands" {
					return strings.Join(stringsIn(v), "\n")
				}
				return commandLine(stringsIn(v))
			}
		}
	}
	return ""
}

func stringsIn(list []any) (all []string) {
	for _, item := range list {
		if s, ok := item.(string); ok {
			all = append(all, s)
		}
	}
	return all
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// commandLine returns the script that argv gives a shell, or else argv as a shell would take it.
func commandLine(argv []string) string {
	if len(argv) == 3 && strings.HasSuffix(path.Base(argv[0]), "sh") && strings.HasPrefix(argv[1], "-") && strings.HasSuffix(argv[1], "c") {
		return argv[2]
	}
	for i, word := range argv {
		if !plainWord.MatchString(word) {
			argv[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(argv, " ")
}

var (
	scriptCall    = regexp.MustCompile(`\b(?:exec|shell)_command\b`)
	scriptCommand = regexp.MustCompile(`(?s)\b(?:cmd|command)["']?\s*:\s*("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|` + "`(?:[^`\\\\$]|\\\\.|\\$[^{`])*`" + `)\s*[,}]`)
	scriptEscape  = regexp.MustCompile(`(?s)\\(?:u[0-9a-fA-F]{4}(?:\\u[dD][c-fC-F][0-9a-fA-F]{2})?|x[0-9a-fA-F]{2}|.)`)
)

// commandsInScript returns the commands in the JavaScript that Codex's exec tool takes. If one of
// them is computed, it returns the script.
func commandsInScript(script string) string {
	var commands []string
	for _, match := range scriptCommand.FindAllStringSubmatch(script, maxCalls) {
		commands = append(commands, scriptEscape.ReplaceAllStringFunc(match[1][1:len(match[1])-1], unescapeScript))
	}
	if len(commands) < len(scriptCall.FindAllStringIndex(script, maxCalls+1)) {
		return script
	}
	return strings.Join(commands, "\n")
}

func unescapeScript(escape string) (text string) {
	if code, err := strconv.ParseUint(escape[2:], 16, 8); err == nil && escape[1] == 'x' {
		return string(rune(code))
	}
	if escape[1] == '\n' || json.Unmarshal([]byte(`"`+escape+`"`), &text) == nil {
		return text
	}
	return escape[1:]
}
