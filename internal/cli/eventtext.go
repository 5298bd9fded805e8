package cli

import (
	"cmp"
	"fmt"
	"net"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/event"
	"github.com/zariba-sandbox/zariba/internal/plain"
)

// eventText returns e as one line of inert text. What the workload chose is quoted
// where it has spaces, so that it cannot pass for another column.
func eventText(e *event.Event) string {
	words := eventDetails(e)
	if p := e.Process; p != nil {
		words = slices.Insert(words, 0, fmt.Sprintf("%s[%d]", word(cmp.Or(p.Name, path.Base(p.Exe))), p.PID))
	}
	words = append(words, labelled("rule", e.Rule), labelled("task", e.Task))
	if e.Reason != "" {
		words = append(words, "("+e.Reason+")")
	}
	words = slices.DeleteFunc(words, func(w string) bool { return w == "" })
	return plain.Text(strings.TrimRight(fmt.Sprintf("%5d %s %-17s %-5s %s",
		e.Seq, e.Time.Local().Format("15:04:05.000"), e.Kind, e.Verdict, strings.Join(words, " ")), " "))
}

// eventDetails returns the words that describe e's object. Some may be empty.
func eventDetails(e *event.Event) []string {
	switch {
	case e.File != nil:
		return []string{word(e.File.Op), word(e.File.Path), labelled("to", e.File.To)}
	case e.DNS != nil:
		return []string{word(e.DNS.Type), word(e.DNS.Name), labelled("answer", e.DNS.Answer)}
	case e.HTTP != nil:
		h := e.HTTP
		return []string{word(h.Method), word(h.Scheme + "://" + address(h.Host, h.Port) + h.Path), labelled("upgrade", h.Upgrade), counted("status", h.Status), marked("replayed", h.Replayed)}
	case e.Net != nil:
		n := e.Net
		return []string{word(n.Protocol), word(address(cmp.Or(n.Host, n.Addr), n.Port)), labelled("carries", n.Application), labelled("from", n.Peer),
			counted("sent", n.Sent), counted("received", n.Received)}
	case e.Secret != nil:
		return []string{word(e.Secret.Name), labelled("host", e.Secret.Host), labelled("in", e.Secret.Where)}
	case e.Policy != nil:
		return []string{labelled("allow", e.Policy.Allow), labelled("file", e.Policy.File), labelled("by", e.Policy.By)}
	case e.Gap != nil:
		return []string{labelled("source", e.Gap.Source), counted("lost", e.Gap.Lost)}
	case e.Run != nil:
		r := e.Run
		return []string{labelled("name", r.Name), plain.Command(r.Command), word(string(r.End)), labelled("limit", r.Limit), statusText(r.Status)}
	case e.Process == nil:
		return nil
	case e.Kind == event.ProcessExec:
		return []string{plain.Command(e.Process.Argv), labelled("exe", e.Process.Exe)}
	}
	return []string{word(e.Process.Syscall), word(e.Process.Detail), statusText(e.Process.Status)}
}

func word(s string) string {
	if s == "" {
		return ""
	}
	return plain.Word(s)
}

func labelled(label, value string) string {
	if value == "" {
		return ""
	}
	return label + "=" + plain.Word(value)
}

func marked(label string, set bool) string {
	if !set {
		return ""
	}
	return label
}

func counted[N int | uint64](label string, n N) string {
	if n == 0 {
		return ""
	}
	return fmt.Sprintf("%s=%d", label, n)
}

func statusText(status *int) string {
	if status == nil {
		return ""
	}
	return "status=" + strconv.Itoa(*status)
}

func address(host string, port uint16) string {
	if port == 0 {
		return host
	}
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}
