package oauth

import "testing"

func TestNamesThatDifferInPunctuationAreDuplicates(t *testing.T) {
	for other, want := range map[string]int{"refresh.token": -1, "refresh_token[]": -1, "scope": 0} {
		m := &Message{Fields: []Field{{Name: "refresh_token"}, {Name: other}}}
		if got := m.Only("refresh_token"); got != want {
			t.Errorf("beside %s: got %d", other, got)
		}
	}
}
