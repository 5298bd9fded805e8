package output

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestOnlyTheEndOfALongOutputTakesUpRoom(t *testing.T) {
	dir := t.TempDir()
	k, err := Keep(dir)
	if err != nil {
		t.Fatal(err)
	}
	const extra = 3 * slack
	_, errOut := k.Stdio[1].Write(bytes.Repeat([]byte("x"), Kept+extra))
	_, errErr := io.WriteString(k.Stdio[2], "short")
	readers, errOpen := Open(dir)
	if err := errors.Join(errOut, errErr, errOpen, k.Close()); err != nil {
		t.Fatal(err)
	}
	info, err := os.Stat(filepath.Join(dir, "stdout"))
	if err != nil || info.Sys().(*syscall.Stat_t).Blocks*512 > Kept+2*slack {
		t.Errorf("%+v, %v", info, err)
	}
	for i, want := range []struct {
		text    string
		skipped int64
	}{{strings.Repeat("x", Kept), extra}, {"short", 0}} {
		var got strings.Builder
		skipped, err := readers[i].CopyNew(&got)
		again, _ := readers[i].CopyNew(&got)
		if readers[i].Close(); err != nil || got.String() != want.text || skipped != want.skipped || again != 0 {
			t.Errorf("%s: %d bytes, %d skipped, %v", names[i], got.Len(), skipped, err)
		}
	}
}
