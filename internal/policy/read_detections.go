package policy

// Detections holds the policy's files of detection rules.
type Detections struct{}

func (l *loader) readDetections(f field) { f.fail(notEnforced("detections")) }

func (d *description) detections() {}
