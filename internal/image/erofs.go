package image

import (
	"bytes"
	"fmt"
	"io"
	"maps"
	"math/bits"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/erofs"
	"gvisor.dev/gvisor/pkg/marshal"
)

// slotsPerInode is how many of EROFS's inode numbers an extended inode takes up.
const slotsPerInode = erofs.InodeExtendedSize >> erofs.InodeSlotBits

// maxGap is the padding that fits between a block's entries and its names.
const maxGap = erofs.DirentSize - 1

var direntTypes = map[uint16]uint8{unix.S_IFREG: 1, unix.S_IFDIR: 2, unix.S_IFCHR: 3, unix.S_IFLNK: 7}

// volume writes an uncompressed EROFS file system in one pass: the contents as they come,
// then the folders and the inodes. Each content starts a block, so that gVisor can map it.
type volume struct {
	out       io.WriterAt
	limits    limits
	blockSize int64
	blocks    int64
	buffer    []byte
}

func newVolume(out io.WriterAt, l limits) *volume {
	return &volume{out: out, limits: l, blockSize: int64(os.Getpagesize()), blocks: 1, buffer: make([]byte, 256<<10)}
}

func (v *volume) tooLarge() error {
	return fmt.Errorf("the image unpacks to more than %s", Size(v.limits.bytes))
}

// store makes size bytes the content of n.
func (v *volume) store(n *node, content io.Reader, size int64) error {
	if size > v.limits.bytes-v.blocks*v.blockSize {
		return v.tooLarge()
	}
	if size == 0 {
		return nil
	}
	n.size, n.block = size, uint32(v.blocks)
	to := io.NewOffsetWriter(v.out, v.blocks*v.blockSize)
	v.blocks += (size + v.blockSize - 1) / v.blockSize
	_, err := io.CopyBuffer(to, io.LimitReader(content, size), v.buffer)
	return err
}

// seal writes all that is not content.
func (v *volume) seal(root *node) error {
	// Inode number 0 means "no file" to some programs, so it goes to the whiteout of nextBlock.
	nodes := []*node{root}
	root.number, root.links = slotsPerInode, 1
	for i := 0; i < len(nodes); i++ {
		dir := nodes[i]
		if !dir.is(unix.S_IFDIR) {
			continue
		}
		dir.links++
		dir.children["."], dir.children[".."] = child{node: dir}, child{node: dir.parent}
		names := slices.Sorted(maps.Keys(dir.children))
		for _, name := range names {
			n := dir.children[name].node
			if name == "." || name == ".." {
				continue
			}
			if n.links++; n.number == 0 {
				nodes = append(nodes, n)
				n.number = uint64(len(nodes)) * slotsPerInode
			}
			if n.is(unix.S_IFDIR) {
				dir.links++
			}
		}
		listing, err := v.listing(dir, names)
		if err == nil {
			err = v.store(dir, bytes.NewReader(listing), int64(len(listing)))
		}
		if err != nil {
			return err
		}
	}
	table := marshal.Marshal(&erofs.InodeExtended{Format: erofs.InodeLayoutExtended, Mode: unix.S_IFCHR, Nlink: 1})
	for _, n := range nodes {
		table = append(table, marshal.Marshal(&erofs.InodeExtended{
			Format: erofs.InodeLayoutExtended, Mode: n.mode, Size: uint64(n.size), RawBlockAddr: n.block, Ino: uint32(n.number),
			UID: n.uid, GID: n.gid, Mtime: uint64(max(0, n.modified.Unix())), MtimeNsec: uint32(n.modified.Nanosecond()), Nlink: n.links,
		})...)
	}
	table = append(table, make([]byte, -int64(len(table))&(v.blockSize-1))...)
	var inodes node
	if err := v.store(&inodes, bytes.NewReader(table), int64(len(table))); err != nil {
		return err
	}
	_, err := v.out.WriteAt(marshal.Marshal(&erofs.SuperBlock{
		Magic: erofs.SuperBlockMagicV1, BlockSizeBits: uint8(bits.TrailingZeros64(uint64(v.blockSize))),
		RootNid: slotsPerInode, Inodes: uint64(len(nodes)), Blocks: uint32(v.blocks), MetaBlockAddr: inodes.block,
	}), erofs.SuperBlockOffset)
	return err
}

// listing encodes a folder: blocks that each hold entries, and then their names.
func (v *volume) listing(dir *node, names []string) (out []byte, err error) {
	for len(names) > 0 {
		block, taken, room := v.nextBlock(names)
		if taken == 0 {
			return nil, fmt.Errorf("gVisor cannot list a folder with so many names as long as %q", names[0])
		}
		names = names[taken:]
		gap := min(room, maxGap)
		offset := len(block)*erofs.DirentSize + gap
		for i, name := range block {
			entry := erofs.Dirent{NameOff: uint16(offset), FileType: direntTypes[unix.S_IFCHR]}
			if c := dir.children[name]; i < taken {
				entry.NidLow, entry.FileType = uint32(c.number), direntTypes[c.mode&unix.S_IFMT]
			}
			out = append(out, marshal.Marshal(&entry)...)
			offset += len(name)
		}
		out = append(out, make([]byte, gap)...)
		out = append(out, strings.Join(block, "")...)
		out = append(out, make([]byte, room-gap)...)
	}
	return out, nil
}

// nextBlock takes as many names as it can for one block, and returns them with the room left.
//
// gVisor counts a block's padding as part of its last name, and refuses a name that is then
// too long. Where that would happen, whiteouts that sort next fill the block; the overlay hides them.
func (v *volume) nextBlock(names []string) (block []string, taken, room int) {
	for room = int(v.blockSize); taken < len(names) && room >= erofs.DirentSize+len(names[taken]); taken++ {
		room -= erofs.DirentSize + len(names[taken])
	}
	if taken == len(names) {
		return names, taken, 0 // the last block is cut short
	}
	const widest = erofs.DirentSize + erofs.MaxNameLen
	for ; taken > 0; taken-- {
		last := names[taken-1]
		if block = names[:taken:taken]; len(last)+room-maxGap <= erofs.MaxNameLen {
			return block, taken, room
		}
		count := (room - maxGap + widest - 1) / widest
		length := min(room/count-erofs.DirentSize, erofs.MaxNameLen)
		filler, left := last+strings.Repeat("\x01", max(0, length-len(last))), room-count*(erofs.DirentSize+length)
		if last < filler && filler < names[taken] && length+left-maxGap <= erofs.MaxNameLen {
			return append(block, slices.Repeat([]string{filler}, count)...), taken, left
		}
		room += erofs.DirentSize + len(last)
	}
	return nil, 0, 0
}
