package blocklist

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"time"
)

// fetchTimeout bounds one download.
const fetchTimeout = time.Minute

var listName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$`)

// CheckName refuses what cannot name a list.
func CheckName(name string) error {
	if !listName.MatchString(name) {
		return fmt.Errorf("the name %.80q of a blocklist is not 1 to 63 letters, digits and ._-", name)
	}
	return nil
}

// Source is a list that the hub's operator has set.
type Source struct {
	Name       string        `json:"name"`
	File       string        `json:"file"`
	URL        string        `json:"url"`
	Refresh    time.Duration `json:"refresh"`
	Subdomains bool          `json:"subdomains"`
	Tenants    []string      `json:"tenants"` // all, if it is empty
}

// Check refuses a source that could never be read.
func (s *Source) Check() error {
	if err := CheckName(s.Name); err != nil {
		return err
	}
	u, err := url.Parse(s.URL)
	switch {
	case (s.File == "") == (s.URL == ""):
		return fmt.Errorf("the blocklist %s needs either a file or a url", s.Name)
	case s.URL != "" && (err != nil || u.Host == "" || u.Scheme != "https" && u.Scheme != "http"):
		return fmt.Errorf("the url of the blocklist %s is not one of http or https", s.Name)
	case s.Refresh != 0 && s.Refresh < time.Second:
		return fmt.Errorf("the refresh of the blocklist %s is less than 1s", s.Name)
	}
	return nil
}

// Kind is "file" or "url".
func (s *Source) Kind() string {
	if s.File != "" {
		return "file"
	}
	return "url"
}

// Every returns the time between two reads.
func (s *Source) Every() time.Duration {
	if s.File != "" {
		return cmp.Or(s.Refresh, 10*time.Second)
	}
	return cmp.Or(s.Refresh, time.Hour)
}

// Read returns the list and a tag for this version of it. The list is nil if it still has the tag known.
// No error names the URL, which may hold a key.
func (s *Source) Read(ctx context.Context, known string) (_ *List, tag string, _ error) {
	if s.File != "" {
		return s.readFile(known)
	}
	ctx, cancel := context.WithTimeout(ctx, fetchTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, s.URL, nil)
	if err != nil {
		return nil, "", errors.New("its url is malformed")
	}
	if known != "" {
		request.Header.Set("If-None-Match", known)
	}
	client := http.Client{CheckRedirect: func(next *http.Request, via []*http.Request) error {
		if next.Header.Del("Referer"); len(via) > 5 || via[0].URL.Scheme == "https" && next.URL.Scheme != "https" {
			return errors.New("it redirects too often, or away from https")
		}
		return nil
	}}
	response, err := client.Do(request)
	if named, ok := errors.AsType[*url.Error](err); ok {
		return nil, "", named.Err
	} else if err != nil {
		return nil, "", err
	}
	defer response.Body.Close()
	switch {
	case response.StatusCode == http.StatusNotModified && known != "":
		return nil, known, nil
	case response.StatusCode != http.StatusOK:
		return nil, "", fmt.Errorf("the server answered with status %d", response.StatusCode)
	}
	list, err := Parse(response.Body, s.Subdomains)
	return list, response.Header.Get("ETag"), err
}

func (s *Source) readFile(known string) (*List, string, error) {
	version := func() (string, error) {
		info, err := os.Stat(s.File)
		if err != nil {
			return "", err
		} else if !info.Mode().IsRegular() {
			return "", fmt.Errorf("%s is not a plain file", s.File)
		}
		return fmt.Sprint(info.Size(), info.ModTime().UnixNano()), nil
	}
	tag, err := version()
	if err != nil || tag == known {
		return nil, tag, err
	}
	f, err := os.Open(s.File)
	if err != nil {
		return nil, "", err
	}
	defer f.Close()
	list, err := Parse(f, s.Subdomains)
	if after, _ := version(); after != tag { // an error leaves no tag
		return nil, "", fmt.Errorf("%s changed while it was read", s.File)
	}
	return list, tag, err
}
