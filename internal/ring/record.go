package ring

import "encoding/binary"

// Type says what a record reports, and so which of its fields are set.
type Type uint8

// The types of record. Any of them may carry a denial, in Rule and Reason.
const (
	// Fork: Process is new, with pid Num and uid Num2, and is a copy of Parent.
	// Flags is the id of the further command that it descends from.
	Fork Type = iota + 1
	// Exec: Process replaces Parent under pid Num and uid Num2. It runs the file Path,
	// which it started by the name Op, with Args, in the folder To.
	Exec
	// Exit: Process ended with status Num.
	Exit
	// Privilege: the call Op changed credentials as To describes; the uid is now Num2.
	Privilege
	// Syscall: Process made the sensitive call Op, which To describes.
	Syscall

	// The file records give Path, To and Op as event.File does.
	FileOpen
	FileMissing
	FileCreate
	FileWrite
	FileRename
	FileDelete
	FileLoad
	// Lookup: Path was found, as the workload spelt it. It is no event, and is not repeated.
	Lookup

	// The socket records give the protocol in Op, an address in Path and its port in Num.
	Connect
	Listen
	Accept
	// Bound: Process serves that UDP port. It is no event.
	Bound
	// Socket: Process sends from local port Num2, to the address given, if any.
	// It precedes the socket's first packet on the wire.
	Socket

	// Copy: Args holds the bytes from offset Num of the program Path, whose size is Num2, unless Reason says why not.
	Copy
	// Limit: the workload ran into the limit Op, as Reason describes.
	Limit
	// Paused: the whole workload has stopped, as the warden asked.
	Paused
	// TerminalWanted: the workload waits for keys or sets terminal modes for the first time.
	TerminalWanted
)

// The bits of Record.Flags, which mean what the fields of the same names in events do.
const (
	Shared = 1 << iota
	Sensitive
	StdioSocket
	InMemory
	// NoFollow marks a Lookup that stops at a final link.
	NoFollow
)

// Unhashable is event.Unhashable.
const Unhashable = "unhashable"

// Limits on what a record holds. Longer values are cut, and end in Ellipsis.
const (
	MaxText      = 8 << 10
	MaxArgs      = 4096
	MaxArgsBytes = 64 << 10
	Ellipsis     = "…"
)

// Record is one report of the guard.
type Record struct {
	Type            Type
	Time            int64 // Unix nanoseconds
	Process, Parent uint64
	Num, Num2       uint64
	Flags           uint64
	Op, Path, To    string
	Rule, Reason    string
	SHA256          string // of Path, in Exec and FileLoad
	Remotes         string // with StdioSocket: where those sockets lead, with a space between two
	Args            []string
}

func (r *Record) appendTo(b []byte) []byte {
	b = append(b, byte(r.Type))
	b = binary.LittleEndian.AppendUint64(b, uint64(r.Time))
	for _, n := range [...]uint64{r.Process, r.Parent, r.Num, r.Num2, r.Flags} {
		b = binary.AppendUvarint(b, n)
	}
	for _, s := range [...]string{r.Op, r.Path, r.To, r.Rule, r.Reason, r.SHA256, r.Remotes} {
		b = appendText(b, s, MaxText)
	}
	room := MaxArgsBytes
	for i, arg := range r.Args {
		if i == MaxArgs || room <= 0 {
			return appendText(b, Ellipsis, MaxText)
		}
		b = appendText(b, arg, room)
		room -= len(arg)
	}
	return b
}

func appendText(b []byte, s string, limit int) []byte {
	if len(s) > limit {
		s = s[:limit] + Ellipsis
	}
	return append(binary.AppendUvarint(b, uint64(len(s))), s...)
}

// decode overwrites r, and reports whether b was a well-formed record.
func (r *Record) decode(b []byte) bool {
	if len(b) < 9 || Type(b[0]) < Fork || Type(b[0]) > TerminalWanted {
		return false
	}
	r.Type, r.Time, r.Args = Type(b[0]), int64(binary.LittleEndian.Uint64(b[1:])), nil
	b = b[9:]
	for _, field := range [...]*uint64{&r.Process, &r.Parent, &r.Num, &r.Num2, &r.Flags} {
		n, size := binary.Uvarint(b)
		if size <= 0 {
			return false
		}
		*field, b = n, b[size:]
	}
	for _, field := range [...]*string{&r.Op, &r.Path, &r.To, &r.Rule, &r.Reason, &r.SHA256, &r.Remotes} {
		text, rest, ok := cutText(b, MaxText)
		if !ok {
			return false
		}
		if *field != string(text) { // neighbours often repeat, and comparing allocates nothing
			*field = string(text)
		}
		b = rest
	}
	for len(b) > 0 {
		text, rest, ok := cutText(b, MaxArgsBytes)
		if !ok || len(r.Args) > MaxArgs {
			return false
		}
		r.Args, b = append(r.Args, string(text)), rest
	}
	return true
}

func cutText(b []byte, limit int) (text, rest []byte, ok bool) {
	n, size := binary.Uvarint(b)
	if size <= 0 || n > uint64(len(b)-size) || n > uint64(limit+len(Ellipsis)) {
		return nil, nil, false
	}
	return b[size : size+int(n)], b[size+int(n):], true
}
