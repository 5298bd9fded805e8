package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"syscall"
	"unicode"
	"unicode/utf16"

	"github.com/spf13/cobra"
)

func usageError(cmd *cobra.Command, problem string) error {
	return fmt.Errorf("%s; see '%s --help'", problem, cmd.CommandPath())
}

// outputFormat is the value of a --format flag.
type outputFormat string

const (
	formatText outputFormat = "text"
	formatJSON outputFormat = "json"
)

// formatFlag adds --format to cmd.
func formatFlag(cmd *cobra.Command) *outputFormat {
	format := formatText
	cmd.Flags().Var(&format, "format", "text, or json for one object a line")
	_ = cmd.RegisterFlagCompletionFunc("format", // fails only if there is no such flag
		cobra.FixedCompletions([]string{"text", "json"}, cobra.ShellCompDirectiveNoFileComp))
	return &format
}

// Set implements pflag.Value.
func (f *outputFormat) Set(value string) error {
	switch *f = outputFormat(value); *f {
	case formatText, formatJSON:
		return nil
	case "ocsf":
		return errors.New("ocsf is not in this version; use text or json")
	}
	return errors.New("use text or json")
}

// String implements pflag.Value.
func (f *outputFormat) String() string { return string(*f) }

// Type implements pflag.Value.
func (*outputFormat) Type() string { return "FORMAT" }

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
