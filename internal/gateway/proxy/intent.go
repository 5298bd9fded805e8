package proxy

import "github.com/zariba-sandbox/zariba/internal/gateway/review"

// readIntent works out what an allowed request means, for its events and for the reviewer.
func (x *exchange) readIntent(*review.Action) *refusal { return nil }
