package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"syscall"
	"unicode"
	"unicode/utf16"

	"github.com/spf13/cobra"
)

func usageError(cmd *cobra.Command, problem string) error {
	return fmt.Errorf("%s; see '%s --help'", problem, cmd.CommandPath())
}

// outputFormat is what a --format flag says.
type outputFormat string

const (
	formatText outputFormat = "text"
	formatJSON outputFormat = "json"
	formatOCSF outputFormat = "ocsf"
)

func (f outputFormat) String() string { return string(f) }

// formatFlag adds --format to cmd, for text, json and any more.
func formatFlag(cmd *cobra.Command, more ...string) *outputFormat {
	value := &formatValue{formatText, append([]string{"text", "json"}, more...)}
	cmd.Flags().Var(value, "format", "text, or "+strings.Join(value.choices[1:], " or ")+" for one object a line")
	_ = cmd.RegisterFlagCompletionFunc("format", // fails only if there is no such flag
		cobra.FixedCompletions(value.choices, cobra.ShellCompDirectiveNoFileComp))
	return &value.outputFormat
}

// formatValue implements pflag.Value.
type formatValue struct {
	outputFormat
	choices []string
}

func (f *formatValue) Set(value string) error {
	if f.outputFormat = outputFormat(value); !slices.Contains(f.choices, value) {
		return errors.New("use " + strings.Join(f.choices, " or "))
	}
	return nil
}

func (*formatValue) Type() string { return "FORMAT" }

// writeJSONLines writes each of values as a line.
func writeJSONLines[T any](w io.Writer, values []T) error {
	for _, value := range values {
		if err := writeJSON(w, value); err != nil {
			return ignoreClosedPipe(err)
		}
	}
	return nil
}

// writeJSON writes v as one line that is safe to show in a terminal. encoding/json
// leaves DEL, C1 controls and direction marks as they are, so they are escaped here.
func writeJSON(w io.Writer, v any) error {
	var buf bytes.Buffer
	encoder := json.NewEncoder(&buf)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(v); err != nil {
		return err
	}
	line := buf.Bytes()
	unsafe := func(r rune) bool { return r > '~' && !unicode.IsPrint(r) }
	if bytes.ContainsFunc(line, unsafe) {
		line = nil
		for _, r := range buf.String() {
			if !unsafe(r) {
				line = append(line, string(r)...)
				continue
			}
			for _, unit := range utf16.AppendRune(nil, r) {
				line = fmt.Appendf(line, `\u%04x`, unit)
			}
		}
	}
	_, err := w.Write(line)
	return err
}

// ignoreClosedPipe drops the error of a reader, such as head, that has seen enough.
func ignoreClosedPipe(err error) error {
	if errors.Is(err, syscall.EPIPE) {
		return nil
	}
	return err
}
