// Package db keeps a hub's state: tables of JSON or protobuf values, in one bbolt file.
package db

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"google.golang.org/protobuf/proto"
)

// Version is that of the hub's stored state.
const Version = 1

// DB is the open file. Update has reached the disk when it returns. Batch lets concurrent writers
// share that wait, and may call its function more than once.
type DB = bbolt.DB

// Tx is a transaction.
type Tx = bbolt.Tx

// Stop ends a scan without an error.
var Stop = errors.New("the scan has found enough") //nolint:revive,staticcheck // like fs.SkipAll, it is no error

var format = NewTable[int]("format")

// Open opens the file, or makes it. Only one process can have it.
func Open(path string) (*DB, error) {
	d, err := bbolt.Open(path, 0o600, &bbolt.Options{Timeout: 2 * time.Second, FreelistType: bbolt.FreelistMapType, NoFreelistSync: true})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, fmt.Errorf("another hub is using %s", path)
	} else if err != nil {
		return nil, fmt.Errorf("opening %s: %w", path, err)
	}
	d.MaxBatchDelay = time.Millisecond
	err = d.Update(func(tx *Tx) error {
		switch version, err := format.Get(tx, "version"); {
		case err != nil:
			return err
		case version != nil && *version != Version:
			return fmt.Errorf("%s has format version %d, and this release reads version %d", path, *version, Version)
		}
		return format.Put(tx, "version", new(Version))
	})
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// Key joins parts, of which only the last may hold a NUL. Each is closed, so that a key of fewer
// parts is the prefix of exactly those that start with the same ones.
func Key(parts ...string) string { return strings.Join(parts, "\x00") + "\x00" }

// Number is a last part that sorts as n does.
func Number(n uint64) string { return string(binary.BigEndian.AppendUint64(nil, n)) }

// Table holds values of one type by key: as protobuf if *T is a message, and otherwise as JSON.
type Table[T any] struct{ name []byte }

// NewTable names a table, which exists from its first Put.
func NewTable[T any](name string) Table[T] { return Table[T]{[]byte(name)} }

func (t Table[T]) decode(data []byte) (value *T, err error) {
	value = new(T)
	if message, ok := any(value).(proto.Message); ok {
		err = proto.Unmarshal(data, message)
	} else {
		err = json.Unmarshal(data, value)
	}
	if err != nil {
		return nil, fmt.Errorf("the hub's table %s is damaged: %w", t.name, err)
	}
	return value, nil
}

// Get returns nil if the key has no value.
func (t Table[T]) Get(tx *Tx, key string) (*T, error) {
	if bucket := tx.Bucket(t.name); bucket != nil {
		if data := bucket.Get([]byte(key)); data != nil {
			return t.decode(data)
		}
	}
	return nil, nil
}

// Put sets a key's value.
func (t Table[T]) Put(tx *Tx, key string, value *T) (err error) {
	data := []byte{}
	if message, ok := any(value).(proto.Message); ok {
		data, err = proto.MarshalOptions{}.MarshalAppend(data, message)
	} else {
		data, err = json.Marshal(value)
	}
	if err != nil {
		return err
	}
	bucket, err := tx.CreateBucketIfNotExists(t.name)
	if err != nil {
		return err
	}
	return bucket.Put([]byte(key), data)
}

// Delete removes a key, if it is there. It must not be called from a scan of the same table.
func (t Table[T]) Delete(tx *Tx, key string) error {
	if bucket := tx.Bucket(t.name); bucket != nil {
		return bucket.Delete([]byte(key))
	}
	return nil
}

// Scan visits the keys that start with prefix, in order, until visit returns an error or Stop.
func (t Table[T]) Scan(tx *Tx, prefix string, visit func(key string, value *T) error) error {
	return t.scan(tx, prefix, visit, func(c *bbolt.Cursor) (k, v []byte) { return c.Seek([]byte(prefix)) }, (*bbolt.Cursor).Next)
}

// ScanBack is Scan from the last key to the first. If before is not empty, it begins below that key.
func (t Table[T]) ScanBack(tx *Tx, prefix, before string, visit func(key string, value *T) error) error {
	// No key has this many 0xff bytes after its prefix: a Number has eight.
	if end := prefix + strings.Repeat("\xff", 16); before == "" || before > end {
		before = end
	}
	return t.scan(tx, prefix, visit, func(c *bbolt.Cursor) (k, v []byte) {
		if k, _ := c.Seek([]byte(before)); k == nil {
			return c.Last()
		}
		return c.Prev()
	}, (*bbolt.Cursor).Prev)
}

func (t Table[T]) scan(tx *Tx, prefix string, visit func(string, *T) error, first, next func(*bbolt.Cursor) (k, v []byte)) error {
	bucket := tx.Bucket(t.name)
	if bucket == nil {
		return nil
	}
	c := bucket.Cursor()
	for key, data := first(c); key != nil && bytes.HasPrefix(key, []byte(prefix)); key, data = next(c) {
		value, err := t.decode(data)
		if err == nil {
			err = visit(string(key), value)
		}
		if errors.Is(err, Stop) {
			break
		} else if err != nil {
			return err
		}
	}
	return nil
}
