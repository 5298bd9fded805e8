package exports

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"

	"github.com/zariba-sandbox/zariba/internal/export/otlp"
)

// collector sends one signal over OTLP/HTTP.
type collector struct {
	*endpoint
	signal, release string
}

func (collector) prepare(string) error { return nil }

func (c collector) begin() batch { return otlpBatch{c, otlp.NewRequest(c.release)} }

type otlpBatch struct {
	collector
	request *otlp.Request
}

func (b otlpBatch) add(it item, c *cursor) (int, error) {
	before := b.request.Records()
	if b.signal == "logs" {
		b.request.AddLog(it.origin, it.event)
	} else {
		if c.Tracer == nil {
			c.Tracer = new(otlp.Tracer)
		}
		b.request.AddSpans(it.origin, c.Tracer.Add(it.event))
	}
	return b.request.Records() - before, nil
}

func (b otlpBatch) full() bool { return b.request.Full() }

func (otlpBatch) close() {}

func (b otlpBatch) send(ctx context.Context, _ func(string) error) (refused uint64, _ error) {
	var body bytes.Buffer
	packer, _ := gzip.NewWriterLevel(&body, gzip.BestSpeed) // the level is valid
	if err := errors.Join(json.NewEncoder(packer).Encode(b.request), packer.Close()); err != nil {
		return 0, err
	}
	answer, err := b.post(ctx, b.url.JoinPath("v1", b.signal), http.Header{"Content-Encoding": {"gzip"}}, body.Bytes())
	// OTLP forbids sending again what a partial success has rejected.
	var told struct {
		PartialSuccess struct{ RejectedLogRecords, RejectedSpans json.Number }
	}
	_ = json.Unmarshal(answer, &told) // an answer need not have a body
	refused, _ = strconv.ParseUint(string(told.PartialSuccess.RejectedLogRecords+told.PartialSuccess.RejectedSpans), 10, 32)
	return min(refused, uint64(b.request.Records())), err
}
