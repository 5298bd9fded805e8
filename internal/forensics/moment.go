package forensics

import (
	"archive/tar"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

// Kernel is a paused kernel. All that it answers is hostile.
type Kernel struct {
	Ask       func(order byte, to io.Writer) error
	Version   any // says, in JSON, what can load its memory
	Generated []plan.File
}

// addMoment adds under folder what only a paused kernel can tell.
func (c *collector) addMoment(folder string, k *Kernel) {
	processes, err := c.addProcesses(folder, k)
	c.note(folder+"processes", err)
	c.note(folder+"cores", c.addCores(folder+"cores/", k, processes))
	c.addShared(folder + sharedList)
	l := &fileList{collector: c}
	l.finish(folder+"changed-root.jsonl", k.read(plan.Changes, plan.MaxChanges+4<<30, func(r io.Reader) error { return l.readLayer(r, k.Generated) }))
	// It comes last, since a workload can make it stall or end the kernel, which then answers nothing more.
	c.note(folder+"snapshot", c.addSnapshot(folder+"snapshot/", k))
}

// read hands parse an answer of up to limit bytes. The kernel's own error comes before the parser's.
func (k *Kernel) read(order byte, limit int64, parse func(io.Reader) error) error {
	r, w := io.Pipe()
	asked := make(chan error)
	go func() {
		err := k.Ask(order, w)
		w.CloseWithError(err)
		asked <- err
	}()
	answer := &io.LimitedReader{R: r, N: limit}
	err := parse(answer)
	if err == nil {
		_, err = io.Copy(io.Discard, answer)
	}
	if answer.N == 0 {
		err = fmt.Errorf("the kernel's answer is cut off at %d MiB", limit>>20)
	}
	r.CloseWithError(err)
	if failed := <-asked; failed != nil {
		return failed
	}
	return err
}

func (c *collector) addCores(folder string, k *Kernel, processes []plan.Process) error {
	wanted := map[int64]bool{}
	for _, p := range processes {
		wanted[int64(p.PID)] = p.PID != 1 && len(p.Threads) > 0
	}
	var failed tally
	failed.add(k.read(plan.Cores, plan.MaxCores+maxProcesses<<12, func(r io.Reader) error {
		cores := tar.NewReader(r)
		for range maxProcesses {
			h, err := cores.Next()
			if errors.Is(err, io.EOF) {
				return nil
			} else if err != nil {
				return err
			}
			pid, err := strconv.ParseInt(h.Name, 10, 32)
			// A sparse entry could be far longer than the answer.
			if err != nil || pid < 1 || h.Typeflag != tar.TypeReg || len(h.PAXRecords) > 1 || h.Size > plan.MaxCores {
				return errors.New("the kernel sent something that is no core")
			}
			if err := c.Add(fmt.Sprintf("%score.%d", folder, pid), c.copying(cores)); err != nil {
				failed.add(fmt.Errorf("process %d: %w", pid, err))
			}
			delete(wanted, pid)
		}
		return errTooManyProcesses
	}))
	for _, p := range processes {
		if wanted[int64(p.PID)] {
			failed.add(fmt.Errorf("process %d: its memory could not be read, or would take the cores past %d GiB", p.PID, plan.MaxCores>>30))
		}
	}
	return failed.err()
}

// maxMemory bounds a memory snapshot, which also holds the files of the root overlay.
const maxMemory = 32 << 30

func (c *collector) addSnapshot(folder string, k *Kernel) error {
	err := c.Add(folder+"memory", func(w io.Writer) error {
		return k.read(plan.Memory, maxMemory, func(r io.Reader) error { return c.copying(r)(w) })
	})
	if err != nil {
		return err
	}
	return c.Add(folder+"kernel.json", func(w io.Writer) error { return json.NewEncoder(w).Encode(k.Version) })
}
