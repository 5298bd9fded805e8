package guard

import (
	"fmt"
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/errors/linuxerr"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/ring"
)

const copyChunk = 32 << 10

// copier sends the warden one file at a time.
type copier struct {
	mu   sync.Mutex
	sent map[version]bool // only a cache: the warden keeps equal contents once
}

// keepCopy sends the warden a program that is new since the sandbox started, before it runs and can remove itself.
func (c call) keepCopy(file *program) error {
	since := c.plan.Guard.CopySince
	changed := file.stat.Ctime.ToTime()
	own := file.kind == virtual || file.kind == overlay && file.stat.DevMinor == c.tree.overlayDevice // perhaps from before a snapshot
	if since.IsZero() || file.kind == hostReadOnly || !own && changed.Before(since) {
		return nil
	}
	c.copies.mu.Lock()
	defer c.copies.mu.Unlock()
	key := versionOf(&file.stat)
	if c.copies.sent[key] {
		return nil
	}
	// A write in the same tick as the last one would leave the version as it is.
	settled := time.Since(changed) > clockSlack
	r := &ring.Record{Type: ring.Copy, Path: file.path, Num2: file.stat.Size}
	if r.Num2 > plan.MaxCopy {
		r.Reason = fmt.Sprintf("it is larger than %d MiB", plan.MaxCopy>>20)
		c.report(r, nil)
	}
	for buffer := make([]byte, copyChunk); r.Reason == "" && r.Num < r.Num2; r.Num += copyChunk {
		if c.t.Kernel().IsPaused() { // which must not wait for a long file
			return linuxerr.ERESTARTNOINTR
		}
		chunk := buffer[:min(copyChunk, r.Num2-r.Num)]
		if n, err := (fileReader{c.t, file.FileDescription}).ReadAt(chunk, int64(r.Num)); n < len(chunk) {
			r.Reason, settled = fmt.Sprint("it could not be read: ", err), false
		}
		r.Args = []string{string(chunk)}
		c.report(r, nil)
	}
	if c.copies.sent == nil || len(c.copies.sent) >= maxHashes {
		c.copies.sent = map[version]bool{}
	}
	c.copies.sent[key] = settled
	return nil
}
