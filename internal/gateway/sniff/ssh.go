package sniff

import (
	"bytes"
	"encoding/binary"
	"errors"

	"golang.org/x/crypto/cryptobyte"
)

// From RFC 4253, sections 4.2, 6 and 7.1.
const (
	maxIdentification = 255
	messageKexInit    = 20
	kexInitLists      = 10
	requiredLists     = 4 // key exchange, host key and a cipher each way
)

func unprintable(r rune) bool { return r < ' ' || r > '~' }

// SSHClient returns the size of the identification line that data starts with.
func SSHClient(data []byte) (int, error) {
	line, _, whole := bytes.Cut(data[:min(len(data), maxIdentification)], []byte("\n"))
	if !whole && len(data) < maxIdentification {
		return 0, ErrShort
	}
	if !whole || !bytes.HasPrefix(line, []byte("SSH-2.0-")) && !bytes.HasPrefix(line, []byte("SSH-1.99-")) ||
		bytes.ContainsFunc(bytes.TrimSuffix(line, []byte("\r")), unprintable) {
		return 0, errors.New("the bytes are not an SSH 2 identification")
	}
	return len(line) + 1, nil
}

// SSHServer is SSHClient for a server, which may send other lines first.
func SSHServer(data []byte) (int, error) {
	skipped := 0
	for line := range bytes.Lines(data) {
		if bytes.HasPrefix(line, []byte("SSH-")) {
			size, err := SSHClient(line)
			return skipped + size, err
		}
		skipped += len(line)
	}
	return 0, ErrShort
}

// SSHKexInit returns the size of the KEXINIT packet that data starts with.
func SSHKexInit(data []byte) (int, error) {
	if len(data) < 6 {
		return 0, ErrShort
	}
	malformed := errors.New("the bytes are not an SSH key exchange")
	size, padding := 4+int64(binary.BigEndian.Uint32(data)), int64(data[4])
	if size > MaxOpening || size%8 != 0 || padding < 4 || size < 6+padding || data[5] != messageKexInit {
		return 0, malformed
	}
	if int64(len(data)) < size {
		return 0, ErrShort
	}
	s := cryptobyte.String(data[6 : size-padding])
	ok := s.Skip(16) // the cookie
	for i := 0; ok && i < kexInitLists; i++ {
		var length uint32
		var names []byte
		ok = s.ReadUint32(&length) && length <= MaxOpening && s.ReadBytes(&names, int(length)) &&
			!bytes.ContainsFunc(names, unprintable) && (length > 0 || i >= requiredLists)
	}
	if !ok || len(s) != 1+4 { // a flag and a reserved word
		return 0, malformed
	}
	return int(size), nil
}
