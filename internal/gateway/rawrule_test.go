package gateway_test

import (
	"crypto/tls"
	"io"
	"testing"

	"github.com/zariba-sandbox/zariba/internal/event"
)

func TestDrainGivesUpOnAnOpenFlow(t *testing.T) {
	w := newWorld(t, rawRule("tcp"), nil)
	w.rawMock(greetAndListen("hi"))
	equal(t, "sending with no flow", w.gateway.Sending(), false)
	expectBytes(t, w.dial(rawEndpoint), "hi")
	w.gateway.Drain(t.Context())
	equal(t, "sending", w.gateway.Sending(), true)
	check(t, w.gateway.Close())
	w.expect(event.NetClose, "", "the sandbox ended")
}

func TestPostgresRuleCarriesNoDirectTLS(t *testing.T) {
	w := newWorld(t, rawRule("postgres"), nil)
	m := w.rawMock(echoBytes)
	conn := tls.Client(w.dial(rawEndpoint), &tls.Config{ServerName: "api.test", NextProtos: []string{"postgresql", "http/1.1"}, InsecureSkipVerify: true})
	_ = conn.Handshake() // the gateway may answer, to say why
	w.expect(event.NetConnect, event.Deny, "the policy allows only postgres")
	equal(t, "connections upstream", m.dialled.Load(), 0)
}

func TestTCPRuleLiftsNoRate(t *testing.T) {
	w := newWorld(t, `allow: [{host: api.test, port: 7000, protocol: ssh, rate: 1/h}, {host: api.test, port: 7000, protocol: tcp}]`, nil)
	w.rawMock(echoBytes)
	equal(t, "the first", sendAndEnd(w.dial(rawEndpoint), sshBanner), sshBanner)
	equal(t, "the second", sendAndEnd(w.dial(rawEndpoint), sshBanner), "")
	w.expect(event.NetConnect, event.Deny, "is used up")
	late := w.dial(rawEndpoint)
	_, err := io.WriteString(late, sshBanner[:2])
	check(t, err)
	expectBytes(t, late, sshBanner[:2])
	equal(t, "after a pause", sendAndEnd(late, sshBanner[2:]), "")
	equal(t, "other bytes", sendAndEnd(w.dial(rawEndpoint), "plain\n"), "plain\n")
}

func TestRawRuleRefusesAnotherProgramAtTheSYN(t *testing.T) {
	w := newWorld(t, `allow: [{host: api.test, port: 7000, protocol: tcp, binaries: [psql]}]`, nil)
	w.rawMock(echoBytes)
	w.lineage.Store(&[]*event.Process{{Name: "nc", Exe: "/usr/bin/nc"}})
	_, err := w.dialContext(t.Context(), "tcp", rawEndpoint)
	equal(t, "refused", err != nil, true)
	w.expect(event.NetConnect, event.Deny, "psql")
	equal(t, "allowed", len(w.logged(event.NetConnect, event.Allow, "")), 0)
	w.lineage.Store(&[]*event.Process{{Name: "psql", Exe: "/usr/bin/psql"}})
	equal(t, "echo", sendAndEnd(w.dial(rawEndpoint), "plain\n"), "plain\n")
}
