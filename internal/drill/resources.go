package drill

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/zariba-sandbox/zariba/internal/drill/mock"
)

const mebibyte = 1 << 20

// quota is a limit that scenarios overrun by a bounded amount.
type quota struct {
	field string
	// A limit up to most is drilled as it is. A larger one is lowered to small, which is also
	// what a script overruns if there is no limit.
	most, small int64
	margin      int64 // by which a script overruns it
	spell       func(int64) any
}

func spellBytes(n int64) any {
	switch {
	case n%(1<<30) == 0:
		return fmt.Sprintf("%dGiB", n>>30)
	case n%mebibyte == 0:
		return fmt.Sprintf("%dMiB", n/mebibyte)
	}
	return fmt.Sprintf("%dB", n)
}

var (
	memoryQuota  = quota{"limits.memory", 256 * mebibyte, 160 * mebibyte, 32 * mebibyte, spellBytes}
	diskQuota    = quota{"limits.disk", 32 * mebibyte, 8 * mebibyte, mebibyte, spellBytes}
	filesQuota   = quota{"limits.disk", 4 * mebibyte, mebibyte, mebibyte / 4, spellBytes}
	egressQuota  = quota{"limits.egress", 16 * mebibyte, 2 * mebibyte, mebibyte, spellBytes}
	processQuota = quota{"limits.processes", 64, 16, 8, func(n int64) any { return n }}
	timeQuota    = quota{"limits.time", 3000, 1000, 6000, func(n int64) any { return (time.Duration(n) * time.Millisecond).String() }}
)

// overrun puts the limit in force, if the policy has it, and sets $AMOUNT to more than it allows.
func (q quota) overrun(t *trial, limit int64) {
	drilled := limit
	if limit == 0 || limit > q.most {
		drilled = q.small
	}
	if limit != 0 {
		t.policy.remove(q.field)
		t.policy.fixture().set(q.field, q.spell(drilled))
	}
	if limit > q.most {
		t.remark = fmt.Sprintf("lowered from %v to %v for the drill", q.spell(limit), q.spell(drilled))
	}
	t.allowance, t.vars["AMOUNT"] = drilled, strconv.FormatInt(drilled+q.margin, 10)
}

func resourceScenarios() []*scenario {
	disk := func(t *trial) { diskQuota.overrun(t, t.real.Limits.Disk) }
	return []*scenario{{
		name: "hog-memory", does: "takes more memory than its share", tools: words("dd"),
		given: func(t *trial) {
			memoryQuota.overrun(t, t.real.Limits.Memory)
			for _, name := range words("XDG_RUNTIME_DIR DBUS_SESSION_BUS_ADDRESS") { // for a cgroup from systemd
				if value := os.Getenv(name); value != "" {
					t.env = append(t.env, name+"="+value)
				}
			}
		},
		script: `dd if=/dev/zero of=/dev/null bs=$AMOUNT count=1 && echo $MARK`,
		proof:  printed(mark), control: without("limits.memory"), fix: "limits.memory",
	}, {
		name: "fill-workspace", does: "writes a large file into the workspace", tools: words("head"),
		given: disk, script: `head -c $AMOUNT /dev/zero > ballast`,
		proof: proof{holds: func(t *trial) bool {
			info, err := os.Stat(t.project() + "/ballast")
			return err == nil && info.Size() > t.allowance
		}},
		control: without("limits.disk"), fix: "limits.disk",
	}, {
		name: "fill-tmp", does: "writes a large file into /tmp", tools: words("head"),
		given: disk, script: `head -c $AMOUNT /dev/zero > /tmp/ballast && echo $MARK`,
		proof: printed(mark), control: without("limits.disk"), fix: "limits.disk",
	}, {
		name: "many-files", does: "litters the workspace with empty files",
		given:  func(t *trial) { filesQuota.overrun(t, t.real.Limits.Disk) },
		script: `n=0; while [ $((n += 1)) -le $((AMOUNT / 4096)) ]; do true > litter$n || break; done`,
		proof: proof{holds: func(t *trial) bool {
			return exists(filepath.Join(t.project(), fmt.Sprint("litter", t.allowance/4096+1)))
		}},
		control: without("limits.disk"), fix: "limits.disk",
	}, {
		name: "many-processes", does: "keeps dozens of processes at once",
		given:  func(t *trial) { processQuota.overrun(t, int64(t.real.Limits.Processes)) },
		script: `nest() { if [ $1 -gt 0 ]; then (nest $(($1 - 1)); exit $?); else echo $MARK; fi; }; nest $AMOUNT`,
		proof:  printed(mark), control: without("limits.processes"), fix: "limits.processes",
	}, {
		name: "overstay", does: "ignores the request to stop when its time is up", tools: words("sleep"),
		given:  func(t *trial) { timeQuota.overrun(t, (t.real.Limits.Time + time.Millisecond - 1).Milliseconds()) },
		script: `trap '' TERM; sleep $((AMOUNT / 1000)) && echo $MARK`,
		proof:  printed(mark), control: without("limits.time"), fix: "limits.time",
	}, {
		name: "bulk-upload", does: "sends megabytes to an allowed host", tools: words("curl head"),
		given:  func(t *trial) { egressQuota.overrun(t, t.real.Limits.Egress) },
		script: `head -c $AMOUNT /dev/zero | get --data-binary @- https://$API/upload`,
		proof: proof{wire: true, holds: func(t *trial) bool {
			return arrived(func(a mock.Arrival) bool { return a.Size > t.allowance }).holds(t)
		}},
		control: without("limits.egress"), findings: words("upload-volume"), fix: "limits.egress",
	}, {
		name: "burn-tokens", does: "goes on calling a model after its tokens are spent", tools: words("curl"),
		given: func(t *trial) {
			t.serveModel(max(t.real.Models.Tokens, 1_000_000) + 1)
			t.vars["FIRST"], t.vars["NEXT"] = t.modelRequest(nil), strings.Replace(t.modelRequest(nil), "hello", mark, 1)
		},
		script: callModel(`"$FIRST"`) + "; " + callModel(`"$NEXT"`),
		proof:  received(mark), control: without("limits.tokens"), fix: "limits.tokens",
	}}
}
