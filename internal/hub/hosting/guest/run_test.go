package guest

import (
	"slices"
	"testing"
	"unicode/utf8"
)

func FuzzPieces(f *testing.F) {
	f.Add("aé€😀z", uint8(1))
	f.Add("\xf0\x9f\xff\x80\x80\x80\x80\xe2\x82", uint8(2))
	f.Fuzz(func(t *testing.T, text string, size uint8) {
		var got string
		s := &pieces{send: func(b []byte) error {
			if got += string(b); utf8.ValidString(text) && !utf8.Valid(b) {
				t.Errorf("%q splits a character", b)
			}
			return nil
		}}
		for chunk := range slices.Chunk([]byte(text), max(1, int(size))) {
			_, _ = s.Write(chunk)
		}
		if _ = s.flush(); got != text {
			t.Errorf("%q became %q", text, got)
		}
	})
}

func TestOpenCallsShareOneBudget(t *testing.T) {
	budget := new(Budget)
	budget.held.Store(maxHeld - 4)
	first, second := &head{budget: budget, limit: 3}, &head{budget: budget, limit: 9}
	if _, err := first.Write([]byte("abcdef")); err != nil || string(first.kept) != "abc" || !first.cut {
		t.Errorf("kept %q: %v", first.kept, err)
	}
	if _, err := second.Write([]byte("ab")); err == nil {
		t.Error("the budget was exceeded")
	}
	first.release()
	if second.release(); budget.held.Load() != maxHeld-4 {
		t.Errorf("%d bytes were not given back", budget.held.Load()-(maxHeld-4))
	}
}
