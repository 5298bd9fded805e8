package leak

import "bytes"

// shape is the look of one kind of credential.
type shape struct {
	name    string
	anchors []string
	// A token goes on with at least so many bytes for which rest holds. For a private key rest is nil.
	rest  func(byte) bool
	least int
}

var shapes = []shape{
	{"aws-key", []string{"AKIA", "ASIA"}, isUpperOrDigit, 16},
	{"github-token", []string{"ghp_", "gho_", "ghu_", "ghs_", "ghr_"}, isAlphanumeric, 36},
	{"github-token", []string{"github_pat_"}, isTokenByte, 59},
	{"gitlab-token", []string{"glpat-"}, isTokenByte, 20},
	{"anthropic-key", []string{"sk-ant-"}, isTokenByte, 32},
	{"openai-key", []string{"sk-proj-", "sk-svcacct-", "sk-admin-"}, isTokenByte, 32},
	{"openai-key", []string{"sk-"}, isAlphanumeric, 48},
	{"slack-token", []string{"xoxb-", "xoxp-", "xoxa-", "xoxs-"}, isTokenByte, 24},
	{"stripe-key", []string{"sk_live_", "rk_live_"}, isAlphanumeric, 24},
	{"google-key", []string{"AIza"}, isTokenByte, 35},
	{"npm-token", []string{"npm_"}, isAlphanumeric, 36},
	{"pypi-token", []string{"pypi-AgE"}, isTokenByte, 50},
	{"huggingface-token", []string{"hf_"}, isAlphanumeric, 34},
	{"private-key", []string{"-----BEGIN"}, nil, 0},
}

func isUpperOrDigit(c byte) bool { return 'A' <= c && c <= 'Z' || '0' <= c && c <= '9' }
func isAlphanumeric(c byte) bool { return isUpperOrDigit(c) || 'a' <= c && c <= 'z' }
func isTokenByte(c byte) bool    { return isAlphanumeric(c) || c == '-' || c == '_' }

// maxKeyLabel is longer than any of PEM's, such as " ENCRYPTED PRIVATE KEY".
const maxKeyLabel = 40

// match returns the size of the credential that text starts with, or 0. Open says that the text ended first.
func (s *shape) match(text []byte, anchor int) (size int, open bool) {
	if s.rest == nil {
		label, _, ended := bytes.Cut(text[anchor:min(len(text), anchor+maxKeyLabel)], []byte("-"))
		if bytes.Contains(label, []byte("PRIVATE")) {
			return anchor + len(label), false
		}
		return 0, !ended && len(label) < maxKeyLabel
	}
	for size = anchor; size < len(text) && s.rest(text[size]); {
		size++
	}
	if size-anchor < s.least {
		return 0, size == len(text)
	}
	return size, false
}
