package capture

import (
	"fmt"
	"os"
	"time"
)

const (
	journalBuffer = 256 << 10
	journalDelay  = 200 * time.Millisecond // the longest that a record waits in memory
	journalSlack  = 512                    // of the limit, kept for the preamble and the last notices
)

type loss struct {
	reason  string
	packets uint64
}

// journal is the file of a full capture, guarded by Capture.mu. A slow disk slows the
// wire; only the size limit or a failed write loses packets, and then all later ones.
type journal struct {
	path        string
	limit, room int64
	wake        func() // calls flush

	file   *os.File
	buffer []byte
	queued uint64 // packets in buffer
	timer  *time.Timer

	stopped  string // why, once it takes no more
	broken   bool   // the file takes no more either
	reported bool
	lost     uint64 // packets since it stopped
	lacking  uint64 // packets of readable flows that have no payload, not yet reported
}

func (j *journal) write(h head, parts ...[]byte) {
	if j.stopped == "" {
		j.schedule()
		if j.room -= headSize + int64(h.length); j.room < journalSlack {
			j.stopped = fmt.Sprintf("the capture reached its limit of %d bytes, so later packets are missing", j.limit)
			j.buffer = appendNotice(j.buffer, j.stopped)
		}
	}
	if j.stopped != "" {
		if h.kind == kindPacket {
			j.lost++
		}
		return
	}
	if j.buffer = appendRecord(j.buffer, h, parts...); h.kind == kindPacket {
		j.queued++
	}
	if len(j.buffer) >= journalBuffer {
		j.drain()
	}
}

// lack notes packets whose payload was given up before it proved to be wanted.
func (j *journal) lack(packets uint64) {
	if packets > 0 {
		const notice = "the first packets of a readable flow have only their headers"
		j.write(head{kind: kindNotice, length: uint32(len(notice))}, []byte(notice))
		j.lacking += packets
	}
}

func (j *journal) schedule() {
	if j.timer == nil {
		j.timer = time.AfterFunc(journalDelay, j.wake)
	}
}

func (j *journal) drain() {
	if len(j.buffer) == 0 || j.broken {
		return
	}
	var err error
	if j.file == nil {
		if j.file, err = os.OpenFile(j.path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			_, err = j.file.Write(preamble(modeFull))
		}
	}
	if err == nil {
		_, err = j.file.Write(j.buffer)
	}
	j.fail(err)
	j.buffer, j.queued = j.buffer[:0], 0
}

func (j *journal) fail(err error) {
	if err != nil && !j.broken {
		j.stopped, j.broken, j.reported = "the capture cannot be written, so packets are missing: "+err.Error(), true, false
		j.lost += j.queued
	}
}

// flush writes what is buffered and returns what is to be reported: a stop when it
// happens, and at the end how many packets it cost.
func (j *journal) flush(last bool) (losses []loss) {
	if j.timer != nil {
		j.timer.Stop()
		j.timer = nil
	}
	if j.drain(); last && j.file != nil {
		j.buffer = appendRecord(j.buffer, head{kind: kindEnd})
		j.drain()
		j.fail(j.file.Close())
	}
	if j.lacking > 0 {
		losses = append(losses, loss{"the capture has only the headers of some packets: too much came before their flows were known to be readable", j.lacking})
		j.lacking = 0
	}
	switch {
	case j.stopped == "":
	case last:
		losses = append(losses, loss{j.stopped, j.lost})
	case !j.reported:
		losses, j.reported = append(losses, loss{j.stopped, 0}), true
	}
	return losses
}
