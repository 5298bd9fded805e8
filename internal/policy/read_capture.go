package policy

// CaptureMode says how much of the sandbox's traffic is kept.
type CaptureMode string

// The capture modes.
const (
	CaptureRing CaptureMode = "ring" // the latest packets
	CaptureFull CaptureMode = "full"
	CaptureOff  CaptureMode = "off"
)

// Capture says what is kept of the sandbox's packets.
type Capture struct {
	Mode CaptureMode
	// Size bounds the ring or the full capture, in bytes. Zero means that the policy sets no size.
	Size int64
	// Opaque keeps the payload of flows that cannot be decrypted, not just their headers.
	Opaque bool
}

// readCapture replaces a parent's setting as a whole.
func (l *loader) readCapture(f field) {
	c := Capture{Mode: CaptureRing}
	mode := func(f field) {
		if f.kind == kindBoolean {
			f.failf("write ring, full or off", "expected text, found %s", f.kind)
		} else if s, ok := f.choice([]string{string(CaptureRing), string(CaptureFull), string(CaptureOff)}); ok {
			c.Mode = CaptureMode(s)
		}
	}
	if f.kind != kindMap {
		mode(f)
	} else {
		f.object(readers{
			"mode":   mode,
			"size":   func(f field) { c.Size, _ = f.bytes(minSize) },
			"opaque": func(f field) { c.Opaque = f.boolean() },
		})
	}
	if c.Mode == CaptureOff && (c.Size != 0 || c.Opaque) {
		f.failf("remove size and opaque, or use the mode ring or full", "nothing is kept when the mode is off")
	}
	l.policy.Capture, l.policy.origins[f.name] = c, f.ruleID()
}
