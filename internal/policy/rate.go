package policy

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

const maxRateCount = 1_000_000

// Rate bounds how often a rule is used: Count requests or flows at once, and as many
// again over each Per. The zero value sets no bound.
type Rate struct {
	Count int
	Per   time.Duration
}

// String writes the rate as a policy does.
func (r Rate) String() string {
	unit := r.Per.String()
	switch r.Per {
	case time.Second:
		unit = "s"
	case time.Minute:
		unit = "m"
	case time.Hour:
		unit = "h"
	}
	return fmt.Sprintf("%d/%s", r.Count, unit)
}

func (r Rate) tighterThan(other Rate) bool {
	return r.Count > 0 && (other.Count == 0 || time.Duration(r.Count)*other.Per < time.Duration(other.Count)*r.Per)
}

func (r *netRule) readRate(f field) {
	const hint = "write it like 10/s, 100/m or 1000/h"
	if f.kind != kindNumber && !f.is(kindText, hint) {
		return
	}
	digits, unit, _ := strings.Cut(f.text, "/")
	count, err := strconv.ParseUint(digits, 10, 63)
	per := map[string]time.Duration{"s": time.Second, "m": time.Minute, "h": time.Hour}[unit]
	switch {
	case err != nil || per == 0 || count > 0 && digits[0] == '0':
		f.failf(hint, "%q is not a rate", f.text)
	case count == 0 || count > maxRateCount:
		f.failf(fmt.Sprintf("give a count from 1 to %d; to allow nothing, remove the rule", maxRateCount), "%s is out of range", f.text)
	default:
		r.rate = Rate{int(count), per}
	}
}
