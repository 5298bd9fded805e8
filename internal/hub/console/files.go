package console

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"fmt"
	"net/http"
	"path"
	"strings"
	"time"
)

const (
	filePrefix = "/console/"
	// publicFolder has what the sign-in form needs.
	publicFolder = "public/"
)

//go:embed web
var web embed.FS

// The host's own table of types may be wrong, and a browser runs no module that has the wrong one.
var contentTypes = map[string]string{
	".html": "text/html; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".css": "text/css; charset=utf-8", ".svg": "image/svg+xml",
}

// serveFile serves the page, which is the sign-in form until a script finds a session, or a file that it loads.
func serveFile(w http.ResponseWriter, r *http.Request, signedIn bool) {
	name, isPage := strings.TrimPrefix(r.URL.Path, filePrefix), r.URL.Path == "/"
	if isPage {
		name = "index.html"
	}
	content, err := web.ReadFile("web/" + name) // it refuses a path with ".."
	reads, public := r.Method == http.MethodGet || r.Method == http.MethodHead, isPage || err == nil && strings.HasPrefix(name, publicFolder)
	switch {
	case !signedIn && (!public || !reads):
		w.Header().Set("WWW-Authenticate", "Bearer")
		http.Error(w, errNoSession.Error(), http.StatusUnauthorized)
	case !reads:
		w.Header().Set("Allow", "GET, HEAD")
		http.Error(w, "this can only be read", http.StatusMethodNotAllowed)
	case err != nil:
		http.NotFound(w, r)
	case isPage:
		if w.Header().Set("Content-Type", contentTypes[".html"]); !signedIn {
			w.Header().Set("WWW-Authenticate", "Bearer")
			w.WriteHeader(http.StatusUnauthorized)
		}
		_, _ = w.Write(content) // the browser has gone
	default:
		w.Header().Set("Content-Type", contentTypes[path.Ext(name)])
		w.Header().Set("Cache-Control", "private, no-cache")
		w.Header().Set("ETag", fmt.Sprintf(`"%.12x"`, sha256.Sum256(content)))
		http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(content))
	}
}
