package plan

import "time"

// Further orders that the paused kernel answers with a stream.
const (
	// Processes is one Process a line, in JSON.
	Processes = 'P'
	// Cores is a tar of ELF cores, each named by its pid, the smallest first. One that would take them past MaxCores is left out.
	Cores = 'C'
	// Changes is Files with no name that is special: a character device stands for a name that is removed, and a block
	// device for a folder that hides what lay in it. A file that MaxChanges has no room for is empty, and has an OmittedSize.
	Changes = 'U'
)

// OmittedSize is the key of a PAX record.
const OmittedSize = "ZARIBA.size"

// Limits on evidence.
const (
	MaxCores     = 16 << 30
	MaxChanges   = 16 << 30
	MaxOpenFiles = 4096      // listed for one process
	MaxCopy      = 256 << 20 // of one executed file
)

// Process is a process of a paused sandbox.
type Process struct {
	PID       int32      `json:"pid"`
	Parent    int32      `json:"ppid"`
	UID       uint32     `json:"uid"`
	GID       uint32     `json:"gid"`
	Name      string     `json:"name"`
	Exe       string     `json:"exe,omitempty"`
	Argv      []string   `json:"argv,omitempty"`
	Env       []string   `json:"env,omitempty"`
	Cwd       string     `json:"cwd,omitempty"`
	Started   time.Time  `json:"started"`
	Threads   []int32    `json:"threads,omitempty"` // none once it has ended and waits to be reaped
	Files     []OpenFile `json:"files,omitempty"`
	MoreFiles int        `json:"more_files,omitempty"` // past MaxOpenFiles
}

// OpenFile is a descriptor.
type OpenFile struct {
	FD     int32   `json:"fd"`
	Path   string  `json:"path"` // as in /proc/PID/fd
	Mode   string  `json:"mode"` // r, w or rw
	Socket *Socket `json:"socket,omitempty"`
}

// Socket has its addresses as the sandbox sees them.
type Socket struct {
	Protocol string `json:"protocol"`
	Local    string `json:"local,omitempty"`
	Remote   string `json:"remote,omitempty"`
	State    string `json:"state,omitempty"` // of TCP
}
