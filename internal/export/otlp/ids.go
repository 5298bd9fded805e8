package otlp

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
)

// All ids follow from those in the log, so that every export of an event agrees on them.

func digest(bytes int, of string) string {
	sum := sha256.Sum256([]byte(of))
	return hex.EncodeToString(sum[:bytes])
}

// traceOf returns the event's trace id if that is one of W3C's. Otherwise it makes one.
func traceOf(e *event.Event) string {
	id, err := hex.DecodeString(e.TraceID)
	switch {
	case err == nil && len(id) == 16 && strings.Trim(e.TraceID, "0") != "":
		return hex.EncodeToString(id)
	case e.TraceID != "":
		return digest(16, "trace:"+e.TraceID)
	}
	return digest(16, "sandbox:"+e.Sandbox)
}

// What spans stand for.
const (
	ofSandbox = "sandbox"
	ofCommand = "command"
	ofProcess = "process"
	ofRequest = "request"
	ofModel   = "model"
	ofTool    = "tool"
	ofEvent   = "event" // for what has no number of its own
)

func spanID(e *event.Event, of string, n uint64) string {
	return digest(8, fmt.Sprintf("%s:%s:%d", e.Sandbox, of, n))
}

// spanOf returns the id of the innermost span that e belongs to.
func spanOf(e *event.Event) string {
	switch decided := e.Verdict != event.Ask; {
	case e.Tool != nil && e.Kind == event.ToolCall && decided:
		return spanID(e, ofTool, e.Seq)
	case e.Model != nil && decided && e.Model.Call != 0:
		return spanID(e, ofModel, e.Model.Call)
	case e.Model != nil && decided, e.Kind == event.HTTPRequest && decided && requestOf(e) == 0:
		return spanID(e, ofEvent, e.Seq)
	case e.Exec != nil:
		return spanID(e, ofCommand, e.Exec.ID)
	}
	return requestSpan(e)
}

func requestSpan(e *event.Event) string {
	if request := requestOf(e); request != 0 {
		return spanID(e, ofRequest, request)
	}
	return processSpan(e)
}

func processSpan(e *event.Event) string {
	if e.Process != nil {
		return spanID(e, ofProcess, e.Process.ID)
	}
	return spanID(e, ofSandbox, 0)
}

func requestOf(e *event.Event) uint64 {
	switch {
	case e.Tool != nil:
		return e.Tool.Request
	case e.Model != nil:
		return e.Model.Request
	case e.Secret != nil:
		return e.Secret.Request
	case e.HTTP != nil:
		return e.HTTP.ID
	}
	return 0
}
