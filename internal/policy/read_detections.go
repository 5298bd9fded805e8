package policy

// Detections holds the policy's files of detection rules.
type Detections struct{}

func (l *loader) readDetections(f field) { f.fail(notEnforced("detections")) }

func (d *description) detections() {}

// Digest is the same for two sets of rules that say the same.
func (d Detections) Digest() string { return "" }
