//go:build unsafe_nobarrier

package warden

// barrier does nothing in this build, which exists only to show that the test of the barrier can fail.
func (w *warden) barrier() error { return nil }
