package forensics

import (
	"bufio"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// Limits on the kernel's list of processes.
const (
	maxProcesses    = 1 << 16
	maxProcessBytes = 8 << 20
	maxProcessList  = 128 << 20
	maxIndent       = 32
)

var errTooManyProcesses = fmt.Errorf("the kernel names more than %d processes", maxProcesses)

// readProcesses returns those that it has read, also with an error. It passes over one that is too long.
func readProcesses(r io.Reader) (all []plan.Process, _ error) {
	var failed tally
	lines, entries := bufio.NewReaderSize(r, maxProcessBytes), 0
	for range maxProcesses {
		line, err := lines.ReadSlice('\n')
		for errors.Is(err, bufio.ErrBufferFull) {
			line = nil
			_, err = lines.ReadSlice('\n')
		}
		if errors.Is(err, io.EOF) && len(line) == 0 {
			return all, failed.err()
		} else if err != nil {
			return all, err
		}
		// A few bytes make an entry, which takes up many more in memory.
		if entries += strings.Count(string(line), ","); entries > maxProcessList/16 {
			return all, errors.New("the list of processes is too long")
		}
		var p plan.Process
		if json.Unmarshal(line, &p) == nil {
			all = append(all, p)
		} else {
			failed.add(errors.New("a process's description is too long or malformed"))
		}
	}
	return all, errTooManyProcesses
}

func (c *collector) addProcesses(folder string, k *Kernel) (all []plan.Process, _ error) {
	var failed tally
	err := k.read(plan.Processes, maxProcessList, func(r io.Reader) (err error) {
		all, err = readProcesses(r)
		return err
	})
	if failed.add(err); len(all) == 0 {
		return nil, err
	}
	failed.add(c.Add(folder+"processes.jsonl", func(w io.Writer) (err error) {
		encoder := json.NewEncoder(c.bulk(w))
		for i := 0; i < len(all) && err == nil; i++ {
			err = encoder.Encode(&all[i])
		}
		return err
	}))
	failed.add(c.Add(folder+"processes.txt", func(w io.Writer) error { return writeTree(c.bulk(w), all) }))
	return all, failed.err()
}

// writeTree shows each process once, whatever the kernel says of its parent.
func writeTree(to io.Writer, all []plan.Process) error {
	w, shown, children := bufio.NewWriter(to), make([]bool, len(all)), map[int32][]int{}
	for i, p := range all {
		children[p.Parent] = append(children[p.Parent], i)
	}
	var show func(i, depth int)
	show = func(i, depth int) {
		if shown[i] {
			return
		}
		shown[i] = true
		writeProcess(w, strings.Repeat("  ", min(depth, maxIndent)), &all[i])
		below := children[all[i].PID]
		delete(children, all[i].PID)
		for _, child := range below {
			show(child, depth+1)
		}
	}
	for i := range all {
		show(i, 0)
	}
	return w.Flush()
}

func writeProcess(w io.Writer, indent string, p *plan.Process) {
	if len(p.Threads) == 0 {
		fmt.Fprintf(w, "%s%d %s (ended)\n", indent, p.PID, plain.Word(p.Name))
		return
	}
	fmt.Fprintf(w, "%s%d %s\n", indent, p.PID, cmp.Or(plain.Command(p.Argv), plain.Word(p.Name)))
	fmt.Fprintf(w, "%s| exe %s, cwd %s, uid %d, threads %d\n", indent, plain.Word(p.Exe), plain.Word(p.Cwd), p.UID, len(p.Threads))
	for _, f := range p.Files {
		what := f.Path
		if s := f.Socket; s != nil {
			if what = s.Protocol + " " + s.Local; s.Remote != "" {
				what += " -> " + s.Remote
			}
			what += " " + s.State
		}
		fmt.Fprintf(w, "%s| fd %d %s\n", indent, f.FD, plain.Text(f.Mode+" "+strings.TrimSpace(what)))
	}
	if p.MoreFiles > 0 {
		fmt.Fprintf(w, "%s| and %d more descriptors\n", indent, p.MoreFiles)
	}
}
