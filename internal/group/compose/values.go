package compose

import (
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/mattn/go-shellwords"
)

const nameHint = "use up to 63 letters, digits, '.', '_' and '-', starting with a letter or digit"

func text(n node) (string, bool) {
	s, ok := n.Text()
	if ok && strings.Contains(s, "\x00") {
		n.Failf("remove it", "the text holds a NUL byte")
		return "", false
	}
	return s, ok
}

func texts(n node) []string {
	all := []string{}
	n.Each(func(n node) {
		s, _ := text(n)
		all = append(all, s)
	})
	return all
}

// command returns nil for null. Text is split into words as Compose does it, without a shell.
func command(n node) []string {
	if n.IsNull() {
		return nil
	} else if n.IsList() {
		return texts(n)
	}
	const hint = `no shell reads a command; write a list, or one like sh -c "first && second"`
	line, _ := text(n)
	parser := &shellwords.Parser{}
	words, err := parser.Parse(line)
	if err != nil {
		n.Failf(hint, "the command has a quote, a backslash or a bracket that is not closed or not in quotes")
	} else if parser.Position >= 0 { // Compose would drop the rest without a word
		n.Failf(hint, "the command has one of ; & | < > outside quotes")
	}
	return append([]string{}, words...)
}

func boolean(n node) bool {
	word, ok := text(n)
	switch strings.ToLower(word) {
	case "true", "yes", "y", "on":
		return true
	case "false", "no", "n", "off":
	default:
		if ok {
			n.Failf("write true or false", "%.80q is neither true nor false", word)
		}
	}
	return false
}

func integer(n node, least, most int) int {
	word, ok := text(n)
	number, err := strconv.Atoi(word)
	if ok && (err != nil || number < least || number > most || word != strconv.Itoa(number)) {
		n.Failf("write a plain whole number from "+strconv.Itoa(least)+" to "+strconv.Itoa(most), "%.80q is not a number in range", word)
		return 0
	}
	return number
}

// decimal reads digits with a point at most, and returns NaN for all else.
func decimal(word string) float64 {
	number, err := strconv.ParseFloat(word, 64)
	if err != nil || strings.Trim(word, "0123456789.") != "" || strings.ContainsAny(word, "eEpP_") {
		return math.NaN()
	}
	return number
}

func cores(n node) float64 {
	word, ok := text(n)
	if number := decimal(word); number == 0 || number >= 0.01 && number <= 4096 {
		return number
	} else if ok {
		n.Failf("write a number of cores from 0.01 to 4096, as in 0.5", "%.80q is not a number of cores", word)
	}
	return 0
}

// size reads bytes as Docker does, for which each unit is a power of 1024.
func size(n node) int64 {
	word, ok := text(n)
	digits := strings.TrimRight(word, " bBiIkKmMgGtT")
	scale := map[string]float64{"": 1, "b": 1}
	for i, unit := range []string{"k", "m", "g", "t"} {
		power := float64(int64(1) << (10 * (i + 1)))
		scale[unit], scale[unit+"b"], scale[unit+"ib"] = power, power, power
	}
	number, unit := decimal(digits), scale[strings.ToLower(strings.TrimPrefix(word[len(digits):], " "))]
	if bytes := number * unit; unit > 0 && (number == 0 || bytes >= 1<<20 && bytes <= 1<<50) {
		return int64(bytes)
	} else if ok {
		n.Failf("write a size of 1m or more, like 512m or 2g", "%.80q is not an amount of memory", word)
	}
	return 0
}

func duration(n node) time.Duration {
	const most = 24 * time.Hour
	word, ok := text(n)
	d, err := time.ParseDuration(word)
	if ok && (err != nil || d < 0 || d > most || d > 0 && d < time.Millisecond) {
		n.Failf("write a time from 1ms to 24h, like 500ms, 10s or 1m30s", "%.80q is not a length of time with its unit", word)
		return 0
	}
	return d
}
