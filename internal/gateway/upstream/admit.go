package upstream

import (
	"cmp"
	"fmt"
	"maps"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/zariba-sandbox/zariba/internal/gateway/record"
	"github.com/zariba-sandbox/zariba/internal/policy"
)

// maxBuckets is twice the rules that a policy can hold. Only live changes can fill the table.
const maxBuckets = 8192

// buckets holds a token bucket for each rule with a rate that has been used.
type buckets struct {
	mu     sync.Mutex
	byRule map[string]*rate.Limiter
}

// ShareRates has c count against the rates of other. Call it before the first Admit.
func (c *Client) ShareRates(other *Client) { c.buckets = other.buckets }

// Admit counts one request or raw flow against the rate of the rule that allowed it.
// A refusal is not counted, and says in RetryAfter when there will be room.
func (c *Client) Admit(d policy.Decision) *Error {
	if d.Rate.Count == 0 {
		return nil
	}
	b := c.buckets
	b.mu.Lock()
	defer b.mu.Unlock()
	now, key := c.config.Now(), cmp.Or(d.Bucket, d.Rule)
	perSecond := rate.Limit(float64(d.Rate.Count) / d.Rate.Per.Seconds())
	bucket := b.byRule[key]
	switch {
	case bucket == nil:
		if len(b.byRule) >= maxBuckets { // a full bucket is as good as a new one
			maps.DeleteFunc(b.byRule, func(_ string, l *rate.Limiter) bool { return l.TokensAt(now) >= float64(l.Burst()) })
		}
		if len(b.byRule) >= maxBuckets {
			return &Error{Rule: record.RuleLimit, Reason: fmt.Sprintf("%d rates are in use", maxBuckets), Denied: true}
		}
		bucket = rate.NewLimiter(perSecond, d.Rate.Count)
		b.byRule[key] = bucket
	case bucket.Limit() != perSecond || bucket.Burst() != d.Rate.Count:
		bucket.SetLimitAt(now, perSecond)
		bucket.SetBurstAt(now, d.Rate.Count)
	}
	if bucket.AllowN(now, 1) {
		return nil
	}
	wait := time.Duration((1 - bucket.TokensAt(now)) / float64(perSecond) * float64(time.Second))
	return &Error{
		Rule: d.Rule, Reason: fmt.Sprintf("the rule's rate of %s is used up", d.Rate), Denied: true,
		RetryAfter: max(time.Second, (wait + time.Second - time.Microsecond).Truncate(time.Second)),
	}
}
