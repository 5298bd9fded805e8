package slim

import "testing"

func TestLoginsAreToldFromOtherSettings(t *testing.T) {
	for want, texts := range map[bool][]string{
		true: {
			`//r.test/:_authToken=dummy`, `//r.test/:_authToken="dummy"`, "[client]\r\npassword = dummy\r\n", `{"a": 1, "token": "dummy"}`,
			"api_key: 'a dummy'", "client_secret=dummy # ours", "url = https://me:dummy@r.test/", "url = redis://:dummy@r.test",
			"index-url = https://dummy-dummy-dummy-dummy@r.test/", "ask_password: no\ntoken: dummy", "-----BEGIN PRIVATE KEY-----",
		},
		false: {
			"_authToken=${TOKEN}", `token: "$TOKEN"`, `password = ""`, "password =\nuser=me", "# password = example", "use_token: false", "passwd: files",
			"password required pam_unix.so", "challengePassword = A challenge password", "secret = pass:insta", "url = https://me@r.test/a.git",
		},
	} {
		for _, text := range texts {
			if showsLogin([]byte(text)) != want {
				t.Errorf("%q shows a login: %v", text, !want)
			}
		}
	}
}
