package parquet

import (
	"bytes"
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/export/exporttest"
)

// Each text of a full event is its own path, so a value in the wrong column shows.
func TestEveryValueIsInItsColumn(t *testing.T) {
	var data bytes.Buffer
	w := NewWriter(&data, "1.0")
	large := &event.Event{Reason: "\xff" + strings.Repeat(".", groupBytes)}
	origin := &event.Origin{Name: "sandbox_name", Tenant: "tenant", Labels: map[string]string{"a": "labels"}}
	if err := errors.Join(w.Write(origin, exporttest.Full()), w.Write(new(event.Origin), large), w.Write(new(event.Origin), exporttest.Hollow()), w.Close()); err != nil {
		t.Fatal(err)
	}
	file, err := parquet.OpenFile(bytes.NewReader(data.Bytes()), int64(data.Len()))
	if err != nil || file.NumRows() != 3 || len(file.RowGroups()) != 2 {
		t.Fatalf("it lacks its 3 rows in 2 groups: %v", err)
	}
	rows, columns := make([]parquet.Row, 2), file.Schema().Columns()
	if _, err := file.RowGroups()[0].Rows().ReadRows(rows); err != nil && !errors.Is(err, io.EOF) {
		t.Fatal(err)
	}
	for _, v := range rows[0] {
		column := strings.Join(columns[v.Column()], ".")
		path := strings.NewReplacer(".list.element", "", ".key_value.value", "").Replace(column)
		switch {
		case path == "time" && v.Int64() == 1_700_000_000_123_456, strings.HasSuffix(path, ".key"):
		case v.Kind() == parquet.ByteArray && v.String() == path, v.Kind() == parquet.Int64 && v.Int64() == int64(len(path)), v.Kind() == parquet.Boolean && v.Boolean():
		default:
			t.Errorf("%s holds %v", column, v)
		}
	}
	for _, v := range rows[1] {
		switch path := columns[v.Column()]; {
		case len(path) > 1 && !v.IsNull():
			t.Errorf("%s of an event with no objects holds %v", path, v)
		case path[0] == "reason" && !strings.HasPrefix(v.String(), "\uFFFD."):
			t.Errorf("the reason is %.10q", v)
		}
	}
}

func BenchmarkWrite(b *testing.B) {
	w, origin := NewWriter(io.Discard, ""), &event.Origin{Name: "box"}
	e := &event.Event{Kind: event.FileOpen, Process: &event.Process{Exe: "/bin/node", Argv: []string{"node"}}, File: &event.File{Path: "/etc/hosts"}}
	for b.Loop() {
		if e.Seq++; w.Write(origin, e) != nil {
			b.Fatal("cannot write")
		}
	}
}
