// Package parquet writes events as a Parquet file, in columns that have the names which filters use.
package parquet

import (
	"cmp"
	"io"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/parquet-go/parquet-go"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/export"
)

const (
	// version is that of the columns. Adding one does not change it.
	version = "1"
	// A row group is held in memory until it has this many rows, or this much text.
	groupRows  = 64 << 10
	groupBytes = 32 << 20
	// batchRows go to the library at once: it visits every column for each call.
	batchRows = 128
)

// group is a parquet.Group whose fields keep their order.
type group struct {
	parquet.Group
	order []string
}

func (g *group) add(name string, node parquet.Node) {
	g.Group[name], g.order = parquet.Optional(node), append(g.order, name)
}

// Fields implements parquet.Node.
func (g *group) Fields() []parquet.Field {
	fields := g.Group.Fields()
	slices.SortFunc(fields, func(a, b parquet.Field) int { return slices.Index(g.order, a.Name()) - slices.Index(g.order, b.Name()) })
	return fields
}

func groupOf(fields []export.Field) *group {
	g := &group{Group: parquet.Group{}}
	for _, f := range fields {
		g.add(f.Name, nodeOf(f))
	}
	return g
}

func nodeOf(f export.Field) parquet.Node {
	switch f.Type {
	case export.Int:
		return parquet.Int(64)
	case export.Bool:
		return parquet.Leaf(parquet.BooleanType)
	case export.Time:
		return parquet.Timestamp(parquet.Microsecond) // Spark and Athena read no finer one
	case export.List:
		return parquet.List(nodeOf(export.Field{Type: f.Item}))
	case export.Map:
		return parquet.Map(parquet.String(), parquet.String())
	case export.Object:
		return groupOf(f.Fields)
	}
	return parquet.Encoded(parquet.String(), &parquet.RLEDictionary)
}

// Writer writes one file.
type Writer struct {
	file        *parquet.GenericWriter[any]
	batch       []parquet.Row // its rows are used again
	row         parquet.Row
	column      int // that the next value of row is for
	rows, bytes int // in the row group
}

// NewWriter starts a file, which needs no seeking.
func NewWriter(w io.Writer, release string) *Writer {
	root := groupOf(export.Fields())
	root.add("sandbox_name", nodeOf(export.Field{Type: export.Text}))
	root.add("tenant", nodeOf(export.Field{Type: export.Text}))
	root.add("labels", nodeOf(export.Field{Type: export.Map}))
	return &Writer{file: parquet.NewGenericWriter[any](w, parquet.NewSchema("event", root), parquet.Compression(&parquet.Zstd),
		parquet.KeyValueMetadata("zariba.schema", version), parquet.KeyValueMetadata("zariba.release", release))}
}

// Write adds e as a row. What JSON leaves out is null.
func (w *Writer) Write(o *event.Origin, e *event.Event) error {
	w.batch = slices.Grow(w.batch, 1)[:len(w.batch)+1]
	w.row, w.column = w.batch[len(w.batch)-1][:0], 0
	w.object(export.Fields(), reflect.ValueOf(e).Elem(), 0)
	for _, text := range []string{o.Name, o.Tenant} {
		if text == "" {
			w.nulls(1, 0)
		} else {
			w.put(w.text(text), 0, 1)
			w.column++
		}
	}
	if len(o.Labels) == 0 {
		w.nulls(2, 0)
	} else {
		w.pairs(o.Labels, 1)
	}
	w.batch[len(w.batch)-1] = w.row
	switch w.rows++; {
	case w.rows >= groupRows || w.bytes >= groupBytes:
		w.rows, w.bytes = 0, 0
		return cmp.Or(w.writeBatch(), w.file.Flush())
	case len(w.batch) == batchRows:
		return w.writeBatch()
	}
	return nil
}

func (w *Writer) writeBatch() error {
	_, err := w.file.WriteRows(w.batch)
	w.batch = w.batch[:0]
	return err
}

// Close ends the file, which cannot be read before that.
func (w *Writer) Close() error { return cmp.Or(w.writeBatch(), w.file.Close()) }

// object adds the fields of a struct that lies depth levels deep, which is Parquet's definition level.
func (w *Writer) object(fields []export.Field, object reflect.Value, depth int) {
	for i := range fields {
		f := &fields[i]
		switch v, present := f.In(object); {
		case !present && f.Type != export.Bool: // so that "not file.shared" holds in SQL
			w.nulls(columns(f), depth)
		case f.Type == export.Object:
			w.object(f.Fields, v, depth+1)
		case f.Type == export.Map:
			w.pairs(v.Interface().(map[string]string), depth+1)
		case f.Type == export.List:
			for i := range v.Len() {
				w.put(w.value(f.Item, v.Index(i)), min(i, 1), depth+2)
			}
			w.column++
		default:
			w.put(w.value(f.Type, v), 0, depth+1)
			w.column++
		}
	}
}

func columns(f *export.Field) (n int) {
	switch f.Type {
	case export.Map:
		return 2
	case export.Object:
		for i := range f.Fields {
			n += columns(&f.Fields[i])
		}
		return n
	}
	return 1
}

func (w *Writer) put(v parquet.Value, repetition, definition int) {
	w.row = append(w.row, v.Level(repetition, definition, w.column))
}

func (w *Writer) nulls(columns, depth int) {
	for range columns {
		w.put(parquet.NullValue(), 0, depth)
		w.column++
	}
}

func (w *Writer) pairs(pairs map[string]string, depth int) {
	keys := slices.Sorted(maps.Keys(pairs))
	for i, key := range keys {
		w.put(w.text(key), min(i, 1), depth+1)
	}
	w.column++
	for i, key := range keys {
		w.put(w.text(pairs[key]), min(i, 1), depth+1)
	}
	w.column++
}

func (w *Writer) value(t export.Type, v reflect.Value) parquet.Value {
	switch t {
	case export.Int:
		w.bytes += 8
		return parquet.Int64Value(export.Number(v))
	case export.Bool:
		return parquet.BooleanValue(v.Bool())
	case export.Time:
		return parquet.Int64Value(v.Interface().(time.Time).UnixMicro())
	}
	return w.text(v.String())
}

// text must be UTF-8, or an engine refuses the whole file.
func (w *Writer) text(s string) parquet.Value {
	w.bytes += len(s)
	return parquet.ByteArrayValue([]byte(strings.ToValidUTF8(s, "\uFFFD")))
}
