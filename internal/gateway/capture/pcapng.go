package capture

import (
	"encoding/binary"
	"io"
	"math"
)

// pcapng's block types, and the options and values that we use. gopacket's writer is
// not used because it links gopacket/layers, whose tables every run would initialise.
const (
	blockSection   = 0x0a0d0d0a
	blockInterface = 1
	blockPacket    = 6
	blockSecrets   = 10

	optionComment     = 1
	optionName        = 2 // of an interface
	optionFlags       = 2 // of a packet
	optionApplication = 4
	optionResolution  = 9

	byteOrderMagic = 0x1a2b3c4d
	linkTypeRaw    = 101 // IPv4 or IPv6, with no link layer
	secretsTLS     = 0x544c534b
	flagInbound    = 1
	flagOutbound   = 2
)

// pcapng writes one block at a time.
type pcapng struct {
	w     io.Writer
	block []byte
}

func (p *pcapng) begin(kind uint32, words ...uint32) {
	p.block = p.block[:0]
	p.words(kind, 0)
	p.words(words...)
}

func (p *pcapng) words(words ...uint32) {
	for _, word := range words {
		p.block = binary.LittleEndian.AppendUint32(p.block, word)
	}
}

func (p *pcapng) padded(data []byte) {
	p.block = append(append(p.block, data...), make([]byte, -len(data)&3)...)
}

func (p *pcapng) option(code uint32, value string) {
	value = value[:min(len(value), math.MaxUint16)]
	p.words(code | uint32(len(value))<<16)
	p.padded([]byte(value))
}

func (p *pcapng) finish() error {
	p.words(0) // the end of the options
	size := uint32(len(p.block) + 4)
	p.words(size)
	binary.LittleEndian.PutUint32(p.block[4:], size)
	_, err := p.w.Write(p.block)
	return err
}

// start writes the section's header and its one interface.
func (p *pcapng) start(comments []string) error {
	p.begin(blockSection, byteOrderMagic, 1, math.MaxUint32, math.MaxUint32) // version 1.0, length unknown
	for _, comment := range comments {
		p.option(optionComment, comment)
	}
	p.option(optionApplication, "Zariba")
	if err := p.finish(); err != nil {
		return err
	}
	p.begin(blockInterface, linkTypeRaw, maxData)
	p.option(optionName, "sandbox")
	p.option(optionResolution, "\x09") // nanoseconds
	return p.finish()
}

func (p *pcapng) secrets(keyLog []byte) error {
	p.begin(blockSecrets, secretsTLS, uint32(len(keyLog)))
	p.padded(keyLog)
	return p.finish()
}

func (p *pcapng) packet(h head, data []byte, comment string) error {
	p.begin(blockPacket, 0, uint32(h.time>>32), uint32(h.time), uint32(len(data)), h.size)
	p.padded(data)
	p.option(optionComment, comment)
	if h.fromGuest {
		p.words(optionFlags|4<<16, flagOutbound)
	} else {
		p.words(optionFlags|4<<16, flagInbound)
	}
	return p.finish()
}
