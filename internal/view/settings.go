package view

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/zariba-sandbox/zariba/internal/kernel/plan"
)

const (
	caPath        = plan.OwnDir + "/ca.pem"
	gitConfigPath = plan.OwnDir + "/gitconfig"
	defaultPath   = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// passedVars, and those that start with LC_, are all that comes from the host unasked.
var passedVars = []string{"PATH", "TERM", "COLORTERM", "NO_COLOR", "LANG", "LANGUAGE", "TZ"}

// trustVars point clients that bring their own roots at the gateway's.
var trustVars = []string{
	"SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS",
	"DENO_CERT", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "NIX_SSL_CERT_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
}

// trustBundles are where distributions keep their roots.
var trustBundles = []string{
	"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/pki/tls/cert.pem", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem",
}

// gitConfig makes git go by size and date. Inode numbers differ inside, so git would
// otherwise read every file again, and take a denied one for changed.
const gitConfig = `[include]
	path = /etc/gitconfig
[core]
	checkStat = minimal
	trustCtime = false
`

func (b *builder) baseEnv() {
	b.env["PATH"] = defaultPath
	for _, variable := range b.Environ {
		if name, value, _ := strings.Cut(variable, "="); slices.Contains(passedVars, name) || strings.HasPrefix(name, "LC_") {
			b.env[name] = value
		}
	}
	for _, name := range trustVars {
		b.env[name] = caPath
	}
	b.env["GIT_CONFIG_SYSTEM"] = gitConfigPath
	b.addAccount()
}

func (b *builder) policyEnv() {
	for _, v := range b.Policy.Env {
		if !v.FromHost {
			b.env[v.Name] = v.Value
		} else if value, ok := b.getenv(v.Name); ok {
			b.env[v.Name] = value
		}
	}
	maps.Copy(b.env, b.Placeholders)
}

// addAccount names the user. One who comes from a directory service is added to /etc/passwd.
func (b *builder) addAccount() {
	passwd, _ := os.ReadFile("/etc/passwd") // without one, the user is its only line
	name := ""
	for line := range strings.Lines(string(passwd)) {
		if fields := strings.Split(line, ":"); name == "" && len(fields) > 2 && fields[2] == strconv.Itoa(os.Geteuid()) {
			name = fields[0]
		}
	}
	if name == "" {
		name = "sandbox"
		account := fmt.Sprintf("%s:x:%d:%d::%s:/bin/sh\n", name, os.Geteuid(), os.Getegid(), strings.NewReplacer(":", "", "\n", "").Replace(b.env["HOME"]))
		b.addFile("/etc/passwd", account+string(passwd))
	}
	b.env["USER"], b.env["LOGNAME"] = name, name
}

func (b *builder) addFile(p, text string) {
	b.Generated = append(b.Generated, plan.File{Path: p, Data: []byte(text)})
}

func (b *builder) generate() {
	b.addFile("/etc/resolv.conf", "nameserver "+b.Resolver.String()+"\n")
	b.addFile("/etc/hostname", b.Hostname+"\n")
	b.addFile("/etc/hosts", "127.0.0.1\tlocalhost "+b.Hostname+"\n::1\tlocalhost\n")
	b.addFile("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")
	b.addFile(gitConfigPath, gitConfig)
	b.addFile(caPath, string(b.CA))
	for _, bundle := range trustBundles {
		if _, err := os.Stat(bundle); err == nil {
			b.addFile(bundle, string(b.CA))
		}
	}
}
