package story

import (
	"crypto/ed25519"

	"github.com/zariba-sandbox/zariba/internal/evidence"
)

// IntegrityOf describes a log that key has signed, and that r has read to its end or to damage.
func IntegrityOf(r *evidence.Reader, key ed25519.PublicKey, running bool, damage error) Integrity {
	i := Integrity{State: Intact, Detail: "every signature holds", Chain: r.Chain(), Key: evidence.Fingerprint(key)}
	switch {
	case damage != nil:
		i.State, i.Detail = Damaged, damage.Error()
	case running:
		i.State, i.Detail = Running, "every signature holds so far"
	case r.Ending() == evidence.Sealed:
		i.State, i.Detail = Incomplete, "every signature holds, but the log was sealed after its warden died"
	case r.Ending() == evidence.WriteFailed:
		i.State, i.Detail = Incomplete, "every signature holds, but the warden could not write every event"
	}
	return i
}
