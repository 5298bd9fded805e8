package plain

import "testing"

func TestUntrustedTextStaysText(t *testing.T) {
	for in, want := range map[string]string{
		"naïve 日本.txt":     "naïve 日本.txt",
		"a\x1b[2Jb\n":      `a\x1b[2Jb\n`,
		"\u202egnp.exe":    `\u202egnp.exe`,
		"\xff\u009b\ufffd": `\xff\u009b` + "\ufffd",
	} {
		if got := Text(in); got != want {
			t.Errorf("Text(%q) = %q, want %q", in, got, want)
		}
	}
	got := Command([]string{"sh", "-c", "echo 'a' $(id)", "", "a.b:443"})
	if want := `sh -c 'echo '\''a'\'' $(id)' '' a.b:443`; got != want {
		t.Errorf("Command = %s, want %s", got, want)
	}
}
