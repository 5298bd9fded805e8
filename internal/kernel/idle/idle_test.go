package idle

import (
	"reflect"
	"runtime"
	"strings"
	"testing"
	"time"
)

func TestTheTuningRestsOnlyWhileNothingRuns(t *testing.T) {
	if state.backOffs != [2]int{2, 2} || state.round == nil ||
		!strings.HasSuffix(runtime.FuncForPC(reflect.ValueOf(state.round).Pointer()).Name(), "systrap.sentryOffStubOff") {
		t.Fatal("systrap's state has another layout in this version of gVisor")
	}
	naps := 0
	wrap(func(time.Duration) { naps++ })
	for range 200 {
		latencies[0][3].Add(10)
		latencies[1][3].Add(10)
		state.round(&state)
	}
	if naps != 0 || recorded() > 100 {
		t.Fatalf("while busy: %d naps, and systrap has left %d latencies unread", naps, recorded())
	}
	for range quietRounds + 5 {
		state.round(&state)
	}
	if naps != 5 {
		t.Fatalf("while idle: %d naps", naps)
	}
}
