package cli

import (
	"fmt"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
	"github.com/zariba-sandbox/zariba/internal/story"
)

// eventText returns e as one line of inert text.
func eventText(e *event.Event) string {
	return strings.TrimRight(fmt.Sprintf("%5d %s %-17s %-5s %s",
		e.Seq, e.Time.Local().Format("15:04:05.000"), plain.Text(string(e.Kind)), plain.Text(string(e.Verdict)), story.Describe(e)), " ")
}
