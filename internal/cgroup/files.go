package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// write sets a control file. It never creates one, so that a missing control is an error.
func write(dir, file, value string) error {
	f, err := os.OpenFile(filepath.Join(dir, file), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}

// words returns the content of a control file, split at white space.
func words(dir, file string) ([]string, error) {
	data, err := os.ReadFile(filepath.Join(dir, file))
	return strings.Fields(string(data)), err
}

// number returns the first word of a control file, and false if that is no positive
// number, as with "max" and -1.
func number(dir, file string) (int64, bool) {
	w, err := words(dir, file)
	if err != nil || len(w) == 0 {
		return 0, false
	}
	n, err := strconv.ParseInt(w[0], 10, 64)
	return n, err == nil && n > 0
}

// counter returns the value of key in a file of "key value" lines.
func counter(dir, file, key string) (int64, error) {
	w, err := words(dir, file)
	if err != nil {
		return 0, err
	}
	for i := 0; i+1 < len(w); i += 2 {
		if w[i] == key {
			return strconv.ParseInt(w[i+1], 10, 64)
		}
	}
	return 0, fmt.Errorf("%s has no %s", filepath.Join(dir, file), key)
}
