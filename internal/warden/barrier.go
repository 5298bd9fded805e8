//go:build !unsafe_nobarrier

package warden

// barrier is what the gateway calls before anything leaves.
func (w *warden) barrier() error { return w.barriers() }
