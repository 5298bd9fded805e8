package link

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	zaribav1 "github.com/zariba-sandbox/zariba/api/zariba/v1"
	"github.com/zariba-sandbox/zariba/internal/evidence"
)

const receiptDomain = "zariba hub receipt v1\x00"

func receiptMessage(r *zaribav1.Receipt) []byte {
	b := []byte(receiptDomain + r.GetSandbox() + "\x00")
	b = binary.LittleEndian.AppendUint64(b, r.GetSize())
	b = binary.LittleEndian.AppendUint64(b, r.GetEvents())
	if b = append(b, r.GetChain()...); r.GetComplete() {
		return append(b, 1)
	}
	return append(b, 0)
}

// SignReceipt countersigns a place in the log of the sandbox id.
func SignReceipt(key ed25519.PrivateKey, id string, p evidence.Position) *zaribav1.Receipt {
	r := &zaribav1.Receipt{
		Sandbox: id, Size: uint64(p.Size), Events: p.Events, Chain: p.Chain, Complete: p.Complete(), HubKey: key.Public().(ed25519.PublicKey),
	}
	r.Signature = ed25519.Sign(key, receiptMessage(r))
	return r
}

// CheckReceipt reports whether the hub with that key has signed r for the sandbox id.
func CheckReceipt(hubKey ed25519.PublicKey, id string, r *zaribav1.Receipt) error {
	if len(hubKey) != ed25519.PublicKeySize || r.GetSandbox() != id || len(r.GetChain()) != sha256.Size ||
		!ed25519.Verify(hubKey, receiptMessage(r), r.GetSignature()) {
		return fmt.Errorf("the receipt for sandbox %s does not bear the hub's signature", id)
	}
	return nil
}

// CheckLog reports whether log, which key has signed, holds all that the receipt covers.
// It returns an *evidence.Damage if the log has been cut short or differs.
func CheckLog(key ed25519.PublicKey, log io.ReaderAt, r *zaribav1.Receipt) error {
	reader, err := evidence.Resume(r.GetSandbox(), key, io.NewSectionReader(log, 0, int64(r.GetSize())), evidence.Position{})
	for err == nil {
		_, err = reader.Next()
	}
	if !errors.Is(err, io.EOF) && !errors.Is(err, evidence.ErrUnfinished) {
		return err
	}
	var at evidence.Position
	if reader != nil {
		at = reader.Position()
	}
	if string(at.Chain) == string(r.GetChain()) {
		return nil
	}
	return &evidence.Damage{Offset: at.Size, Events: at.Events, Problem: fmt.Sprintf(
		"the log is cut short or was rewritten: the hub has countersigned %d events in %d bytes", r.GetEvents(), r.GetSize())}
}
